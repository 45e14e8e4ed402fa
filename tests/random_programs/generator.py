"""Drawing a program from a seed. The rules here keep out only what no judge can decide, or what no library allows."""

import random

from tests.random_programs.interludes import INTERLUDES
from tests.random_programs.models import LAYERS, LAYERS_WITH_STATE, OPTIMIZERS
from tests.random_programs.passes import PASSES
from tests.random_programs.program import Block, Program, Step

_KINDS = {"fsdp": 52, "sdp": 26, "oss": 5, "pipe": 7, "experts": 2, "adascale": 5, "tensor_parallel": 3}
_EXTRA_ODDS = {
    "tie": 0.1,
    "scheduler": 0.3,
    "groups": 0.3,
    "compile": 0.01,
    "scaler": 0.1,
    "bare_root": 0.1,
    "input_needs_gradient": 0.25,
    "boxed_input": 0.15,
    "hooks": 0.08,
    "offload_activations": 0.1,
}
_UNEVEN = ["uneven_micro_batches", "uneven_rollout", "uneven_evaluation"]

# Mixed precision has only fairscale as judge, so its programs keep to what fairscale gets right.
_FOR_MIXED_PRECISION = ["simple", "no_sync", "accumulate", "late_zero", "scaled_micro_batch", *_UNEVEN[:1]]
_LAYERS_FOR_MIXED_PRECISION = ["linear", "layernorm", "scalar", "embedding", "tied"]
# What torch's DistributedDataParallel allows.
_FOR_DDP = ["simple", "no_sync", "accumulate", "late_zero", "kept_gradient", "scaled_micro_batch", "peek_before_step"]
_FOR_DDP += ["evaluate", "write", "reload", "moving_average", "switch_mode"]
# torch's own checkpoint does not run a block again as it first ran it.
_NOT_FOR_TORCHS_CHECKPOINT = ["frozen_second_forward", "frozen_first_forward", "freeze_before_backward"]
_NOT_FOR_TORCHS_CHECKPOINT += ["eval_before_backward"]
_NOT_FOR_REENTRANT_CHECKPOINT = ["gradient_penalty", "adversarial_input", "backward_with_inputs", *_UNEVEN[:2]]


def generate(seed):
    draw = random.Random(seed)
    kind = draw.choices(list(_KINDS), list(_KINDS.values()))[0]
    program = Program(kind, draw.choice([1, 2, 2, 2, 2, 3, 3]), seed, draw.choice(list(OPTIMIZERS)))
    _DRAWERS.get(kind, _draw_training)(draw, program)
    return program


def _some_of(draw, odds):
    """A dict with each `name: (value, probability)` of `odds` at its probability."""
    return {name: value for name, (value, probability) in odds.items() if draw.random() < probability}


def _draw_training(draw, program):
    is_uneven = program.kind != "oss" and draw.random() < 0.3
    program.options = _draw_fsdp_options(draw) if program.kind == "fsdp" else {}
    program.extras = [name for name, odds in _EXTRA_ODDS.items() if draw.random() < odds]
    program.output = draw.choice(["tensor", "tensor", "dict", "dataclass", "tuple"])
    program.blocks = [_draw_block(draw, program.kind) for _ in range(draw.randint(1, 3))]
    if all(block.layer == "no_parameters" or block.frozen for block in program.blocks):
        program.extras = _without(program.extras, ["bare_root"])
    if program.kind == "sdp":
        odds = {"reduce_buffer_size": (draw.choice([0, 20]), 0.6), "shard_gradients": (True, 0.55)}
        program.options = _some_of(draw, {**odds, "broadcast_buffers": (False, 1 if is_uneven else 0.2)})
    elif program.kind == "fsdp":
        _draw_fsdp_features(draw, program, is_uneven)

    names = _allowed_steps(program, is_uneven)
    passes, interludes = [name for name in names if name in PASSES], [name for name in names if name in INTERLUDES]
    for _ in range(draw.randint(2, 4)):
        while interludes and draw.random() < 0.45:
            program.steps.append(Step(draw.choice(interludes), variant=draw.randrange(6)))
        program.steps.append(_draw_pass(draw, program, draw.choice(passes)))
    if draw.random() < 0.2:
        _draw_move(draw, program)


def _draw_fsdp_options(draw):
    odds = {"flatten_parameters": (False, 0.45), "reshard_after_forward": (False, 0.3)}
    return _some_of(draw, {**odds, "disable_reshard_on_root": (False, 0.15), "bucket_cap_mb": (0, 0.2)})


def _draw_block(draw, kind):
    block = Block(draw.choice(LAYERS), frozen=draw.random() < 0.12)
    block.recompute = draw.choice([None] * 5 + ["inside", "inside", "outside", "reentrant", "non_reentrant"])
    if block.recompute in ("reentrant", "non_reentrant") and block.layer in (*LAYERS_WITH_STATE, "side_loss"):
        block.recompute = "inside"  # torch's own would count twice, or lose the loss
    elif block.recompute == "reentrant" and kind == "oss":
        block.recompute = "non_reentrant"  # as DistributedDataParallel needs to find unused parameters
    if kind == "fsdp" and draw.random() < 0.65:
        block.wrap = _draw_fsdp_options(draw)
    elif kind == "sdp" and draw.random() < 0.1 and block.layer != "no_parameters":
        block.wrap = {}
    containers = ["tensor", "tensor", "tuple"]
    block.output = draw.choice(containers if block.recompute == "reentrant" else [*containers, "dict", "dataclass"])
    return block


def _draw_fsdp_features(draw, program, is_uneven):
    if is_uneven:  # which needs every wrapper to stay gathered
        program.options.pop("disable_reshard_on_root", None)
        for block in program.blocks:
            if block.wrap is not None:
                block.wrap["reshard_after_forward"] = False
    feature = draw.random()
    if feature < 0.1:
        program.options["move_params_to_cpu"] = True
    elif feature < 0.16 and program.ranks > 1:
        program.extras.append("hybrid")
    elif feature < 0.28 and program.ranks > 1:  # on one rank, fairscale frees what it needs under no_sync()
        odds = {"compute_dtype": ("float32", 0.4), "fp32_reduce_scatter": (True, 0.4)}
        program.options.update(mixed_precision=True, **_some_of(draw, odds))
        program.extras = [name for name in program.extras if name in ("tie", "scheduler", "groups", "boxed_input")]
        program.output = "tensor"
        for block in program.blocks:
            block.layer, block.output, block.recompute = draw.choice(_LAYERS_FOR_MIXED_PRECISION), "tensor", None
            block.frozen = False
    wrappings = [program.options, *(block.wrap for block in program.blocks if block.wrap is not None)]
    if all(options.get("flatten_parameters", True) for options in wrappings) and draw.random() < 0.5:
        program.extras = [name for name in program.extras if name not in ("groups", "hybrid")] + ["gathered_optimizer"]


def _allowed_steps(program, is_uneven):
    names = [*PASSES, *INTERLUDES, "simple", "no_sync", "evaluate", "write", "freeze_or_unfreeze"]
    names = [*names, *_UNEVEN * 3] if is_uneven else _without(names, _UNEVEN)
    if program.kind != "fsdp" and any(block.layer == "batchnorm" for block in program.blocks):
        names = _without(names, ["switch_mode"])  # every rank would train with the first one's statistics
    if program.kind == "oss":
        return [name for name in names if name in _FOR_DDP]
    if program.options.get("mixed_precision"):
        return [name for name in names if name in _FOR_MIXED_PRECISION]
    recomputations = {block.recompute for block in program.blocks}
    if recomputations & {"reentrant", "non_reentrant"}:
        names = _without(names, _NOT_FOR_TORCHS_CHECKPOINT)
    if "reentrant" in recomputations:
        names = _without(names, _NOT_FOR_REENTRANT_CHECKPOINT)
    if "bare_root" in program.extras:
        names = _without(names, ["weight_used_outside", "write_on_one_rank", "freeze_or_unfreeze"])
    # Hooks would see a shard's gradient apart from the whole's. The old weight norm keeps a graph of the whole's shape.
    if "hooks" in program.extras or any(block.layer == "old_weight_norm" for block in program.blocks):
        names = _without(names, ["penalty_on_parameters", "penalty_in_its_own_pass"])
    if program.kind == "sdp":
        names = _without(names, ["write_on_one_rank"])
        if any(block.wrap is not None for block in program.blocks):  # only a FlattenParamsWrapper itself can load it
            names = _without(names, ["reload", "moving_average"])
        if any(block.layer in LAYERS_WITH_STATE for block in program.blocks):  # the ranks' buffers would part
            names = _without(names, ["saliency_on_one_rank"])
        return names
    names = _without(names, ["gradient_penalty", "saliency_on_one_rank"])
    if not program.options.get("flatten_parameters", True) or not program.options.get("disable_reshard_on_root", True):
        names = _without(names, ["weight_used_outside"])  # outside its wrapper, the weight is a shard
    if program.blocks[0].wrap is None:
        names = _without(names, ["block_called_directly"])
    if "hybrid" in program.extras:
        names = _without(names, ["write_on_one_rank"])
    if "gathered_optimizer" in program.extras:
        names = _without(names, ["add_group"])
    return names


def _draw_pass(draw, program, name):
    step = Step(name, variant=draw.randrange(6), clip=draw.choice([None, None, None, "2", "1", "inf"]))
    step.zero = draw.choice(["none", "none", "zeros", "model", "by_hand"])
    routes = ["all"] * 6 + ["twice", "by_pass"]
    if program.kind != "fsdp" and not any(block.layer in LAYERS_WITH_STATE for block in program.blocks):
        routes.append("by_rank")
    if name not in _UNEVEN and not program.options.get("mixed_precision") and "bare_root" not in program.extras:
        step.route = draw.choice(routes)
    return step


def _draw_move(draw, program):
    layers = {block.layer for block in program.blocks}
    targets = ["plain", "fully_shard", "zero", "fsdp", "sdp"]
    if layers & {"scalar", "conv"}:  # torch shards no 0-dim or channels_last parameter
        targets.remove("fully_shard")
    is_flattened = program.kind == "sdp" and any(block.wrap is not None for block in program.blocks)
    # A checkpoint has one rank's buffers, no hooks, and none of the zeros that a flat gradient has for unused parts.
    differs = layers & {*LAYERS_WITH_STATE, "half_unused"} or {"hooks", "hybrid"} & set(program.extras)
    if not (differs or is_flattened or program.options.get("mixed_precision")):
        program.move = draw.choice(["dcp", "dcp", "pt", "pt", "fairscale", "converted"]), draw.choice(targets)


def _draw_pipe(draw, program):
    program.ranks = 1
    # fairscale counts other buffers in its second run, and compat in the first, as plain torch does.
    layers = [*_without(LAYERS, [*LAYERS_WITH_STATE, "side_loss"]), "batchnorm", "batchnorm", "batchnorm"]
    program.blocks = [Block(draw.choice(layers), frozen=draw.random() < 0.2) for _ in range(draw.randint(1, 3))]
    program.options = {
        "cuts": draw.sample(range(1, 9), draw.randint(0, 3)),
        "chunks": draw.randint(1, 3),
        "checkpoint": draw.choice(["always", "except_last", "never"]),
        **_some_of(draw, {"deferred_batch_norm": (True, 0.4), "skips": (draw.randint(1, 2), 0.6), "rows": (12, 0.5)}),
    }


def _draw_experts(draw, program):
    program.options = _some_of(draw, {"local_experts": (2, 0.5), "recompute": (True, 0.3), "balancing": (0.5, 0.5)})


def _draw_adascale(draw, program):
    program.blocks = [Block(draw.choice(["linear", "tied", "scalar", "conv", "gru"])) for _ in range(2)]
    program.extras = [name for name in ("groups", "no_sync") if draw.random() < 0.5]
    odds = {"smoothing": (draw.choice([0.0, 0.5]), 0.6), "scale": (4, 0.5), "new_scale": (draw.choice([1, 3]), 0.5)}
    program.options = {
        "wrapper": draw.choice(["ddp", "oss", "sdp", "fsdp"]),
        "passes": draw.randint(2 if program.ranks == 1 else 1, 3),
        **_some_of(draw, {**odds, "is_scaled_loss": (False, 0.3), "debias_ewma": (False, 0.3)}),
    }


def _draw_tensor_parallel(draw, program):
    odds = {"embedding": ("ParallelEmbedding", 0.5), "gather_output": (True, 0.4), "bias": (False, 0.3)}
    program.options = _some_of(draw, {**odds, "stride": (2, 0.4), "recompute": (True, 0.3)})


def _without(names, unwanted):
    return [name for name in names if name not in unwanted]


_DRAWERS = {
    "pipe": _draw_pipe,
    "experts": _draw_experts,
    "adascale": _draw_adascale,
    "tensor_parallel": _draw_tensor_parallel,
}
