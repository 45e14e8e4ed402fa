"""Compare the tensors of a transformers model with its config, as far as that is possible without transformers."""

import re
from collections import defaultdict
from collections.abc import Iterator

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MismatchError, UnsupportedError, listing
from compat.checkpoint.models.any_transformers.outlines import OUTLINES, Outline
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import misfit
from compat.checkpoint.transforms import naming

_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")
_ADAPTER = re.compile(r"\.lora_[AB]\.")
# The tensors outside the base model, in the heads of all the outlined architectures.
_HEADS = re.compile(
    r"(lm_head|embed_out|cls|score|classifier|classification_head|multiple_choice_head|qa_outputs)\.|final_logits_bias$"
)
# Buffers that the releases of fairscale's time saved, and that later ones compute.
_OLD_BUFFERS = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.(masked_)?bias|embeddings\.position_ids|rotary_emb\.inv_freq"
    r"|embed_positions\.weights|(en|de)coder\.version)$"
)
_OLD_NAMES = {r"(.+LayerNorm)\.gamma$": r"\1.weight", r"(.+LayerNorm)\.beta$": r"\1.bias"}  # in the first BERTs
_MOST_LAYERS = 10_000
_CHECK_THE_CONFIG = "Check that the config is this model's."


def outline_for(config: Config) -> Outline | None:
    """None also for a model with code of its own or with quantised weights, whatever its `model_type`."""
    return None if config["auto_map"] or config["quantization_config"] else OUTLINES.get(config["model_type"])


def prefix_in(checkpoint: Checkpoint, outline: Outline) -> str:
    return outline.prefix if any(name.startswith(outline.prefix) for name in checkpoint.weights) else ""


def checked(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Refuse what does not fit the config. The result lacks what transformers no longer stores."""
    _refuse_adapters(checkpoint)
    _require_stated_sizes(checkpoint, config)
    kind, outline = config["model_type"], outline_for(config)
    if outline is None:
        _require_stated_depth(checkpoint, config)
        checkpoint.findings.assume(
            f"The names are those of transformers' {kind}. Only the sizes in the config were compared."
        )
        return checkpoint
    computed = set(filter(_OLD_BUFFERS.search, checkpoint.weights))
    checkpoint = naming.without(checkpoint, computed, "the model computes it for itself")
    checkpoint = naming.renamed(checkpoint, lambda name: naming.new_name(name, _OLD_NAMES))
    if problems := list(_problems(checkpoint, config, outline)):
        raise misfit(f"a model of type {kind}", problems)
    return checkpoint


def _refuse_adapters(checkpoint: Checkpoint) -> None:
    if adapters := list(filter(_ADAPTER.search, checkpoint.weights)):
        raise UnsupportedError(
            f"has LoRA adapters, such as {adapters[0]}, which from_pretrained would ignore",
            advice="Convert to safetensors, load that into the PEFT model, and merge the adapters there.",
        )


def _require_stated_sizes(checkpoint: Checkpoint, config: Config) -> None:
    sizes = {size for shape in checkpoint.shapes.values() for size in shape}
    has_tokens = any(re.search(r"embed_tokens|embed_in|word_embeddings|wte|shared\.", n) for n in checkpoint.weights)
    for key in (*_WIDTH_KEYS, "vocab_size") if has_tokens else _WIDTH_KEYS:
        if type(config[key]) is int and config[key] not in sizes:
            raise MismatchError(f"has no tensor with the config's {key} of {config[key]}", advice=_CHECK_THE_CONFIG)


def _require_stated_depth(checkpoint: Checkpoint, config: Config) -> None:
    depth = next((config[key] for key in _DEPTH_KEYS if type(config[key]) is int), None)
    stacks = {(name[: match.start()], int(match[1])) for name in checkpoint.weights if (match := _LAYER.search(name))}
    has_two_sides = config["is_encoder_decoder"] or config["decoder_layers"]
    if depth is not None and len({stack for stack, _ in stacks}) == 1 and not has_two_sides and len(stacks) != depth:
        raise MismatchError(f"has {len(stacks)} layers, and its config says {depth}", advice=_CHECK_THE_CONFIG)


def _problems(checkpoint: Checkpoint, config: Config, outline: Outline) -> Iterator[str]:
    prefix, names = prefix_in(checkpoint, outline), checkpoint.weights
    required = [prefix + module for module in _required(checkpoint, config, outline, prefix)]
    known = {*required, *(prefix + module for module in outline.embeddings.split())}

    def is_explained(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        is_optional = outline.optional and re.fullmatch(f"{re.escape(prefix)}({outline.optional})", module)
        return bool(_HEADS.match(name) or (leaf in ("weight", "bias") and (module in known or is_optional)))

    if unexplained := [name for name in names if not is_explained(name)]:
        yield f"the architecture does not explain {listing(unexplained, 8)}"
    lacking = [f"{module}.weight" for module in required if f"{module}.weight" not in names]
    if lacking := list(dict.fromkeys([*lacking, *_lacking_in_some_layers(checkpoint, outline, prefix)])):
        yield f"it lacks {listing(lacking, 8)}"


def _required(checkpoint: Checkpoint, config: Config, outline: Outline, prefix: str) -> list[str]:
    modules = outline.outer.split()
    for stack in outline.stacks:
        start = f"{prefix}{stack.path}."
        held = {name.removeprefix(start).partition(".")[0] for name in checkpoint.weights if name.startswith(start)}
        is_aliased = stack is outline.stacks[0] and config[stack.depth] is None and config["num_hidden_layers"]
        key = "num_hidden_layers" if is_aliased else stack.depth
        if config[key] is None and held:
            config.derive(**{key: len(held)})  # or else transformers would build its default number of layers
        depth = 1 if config[key] is None else config.size(key, _MOST_LAYERS)
        modules += [f"{stack.path}.{number}.{own}" for number in range(depth) for own in stack.modules.split()]
    classes = str(config["architectures"])
    is_one_sided = len(outline.stacks) > 1 and ("Encoder" in classes or "ForCausalLM" in classes)
    unused = ("decoder." if "Encoder" in classes else "encoder.") if is_one_sided else ()
    return [module for module in modules if not module.startswith(unused)]


def _lacking_in_some_layers(checkpoint: Checkpoint, outline: Outline, prefix: str) -> Iterator[str]:
    """Settings decide whether there are biases and optional modules, and decide it for all layers."""
    for start in (f"{prefix}{stack.path}." for stack in outline.stacks):
        layers = defaultdict(set)
        for name in (name for name in checkpoint.weights if name.startswith(start)):
            number, _, own = name.removeprefix(start).partition(".")
            if "relative_attention_bias" not in own:  # which T5 has only in its first layer
                layers[number].add(own)
        in_any = set().union(*layers.values())
        for number, held in layers.items():
            yield from (f"{start}{number}.{own}" for own in sorted(in_any - held) if own.endswith((".weight", ".bias")))
