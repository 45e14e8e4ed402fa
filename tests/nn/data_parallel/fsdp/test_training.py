"""Training against one plain process, in the cases where fairscale or a bare `fully_shard` goes wrong."""

import contextlib
import copy
import dataclasses
import functools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import auto_wrap, checkpoint_wrapper, default_auto_wrap_policy, enable_wrap
from tests.nn.data_parallel.fsdp.harness import (
    CLOSE,
    WORLD,
    Model,
    adam,
    assert_same_weights,
    library,
    loss,
    mean_loss,
    no_warnings,
    on_ranks,
    train,
    trained_plainly,
    wrapped,
)

BOTH_LAYOUTS = ({}, {"flatten_parameters": False})


def assert_trains_like_plain(build, wrap=wrapped, layouts=BOTH_LAYOUTS, forwards=1):
    def ours(model, step):
        return sum(loss(model, 10 * step + index, dist.get_rank()) for index in range(forwards))

    def theirs(model, step):
        return sum(mean_loss(model, 10 * step + index) for index in range(forwards))

    plain = build()
    train(plain, adam(plain.parameters()), range(2), theirs)
    for options in layouts:
        with no_warnings():
            model = wrap(FSDP, build(), **options)
            train(model, adam(model.parameters()), range(2), ours)
        assert_same_weights(model, plain)


@pytest.mark.parametrize("layout", [{}, pytest.param({"flatten_parameters": False}, marks=pytest.mark.slow)], ids=str)
def test_wrappings(layout):
    def automatic(fsdp, model, **options):
        policy = functools.partial(default_auto_wrap_policy, min_num_params=150, skip_params_check_for_root=True)
        with enable_wrap(wrapper_cls=fsdp, **options):
            result = auto_wrap(model, lambda module, **question: module is model or policy(module, **question))
        assert isinstance(result.blocks[0], FSDP)
        return result

    def scenario(rank):
        assert_trains_like_plain(Model, automatic, [layout])
        assert_trains_like_plain(Model, lambda fsdp, model, **options: fsdp(model, **options), [layout])
        assert_trains_like_plain(Model, lambda fsdp, model, **options: fsdp(wrapped(fsdp, model, **options)), [layout])
        assert_trains_like_plain(Model, layouts=[{**layout, "move_params_to_cpu": True}])
        assert_trains_like_plain(Model, layouts=[{**layout, "process_group_reduce_scatter": dist.new_group()}])

    on_ranks(scenario)


def test_a_tie_between_unflattened_wrappers_holds():
    def build():
        model = Model()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        return model

    def wrap(fsdp, model, **options):
        model.embed = fsdp(model.embed, flatten_parameters=False)
        result = wrapped(fsdp, model, inner={"flatten_parameters": False}, **options)
        result.blocks[2].append_shared_param(result.blocks[0].module.up.weight)
        result.load_state_dict(build().state_dict())
        return result

    def scenario(rank):
        assert_trains_like_plain(build, wrap)
        with pytest.warns(UserWarning, match="up.weight: tied to a parameter that another wrapper has flattened"):
            wrapped(FSDP, build())

    on_ranks(scenario)


class Recomputed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(lambda x: self.inner(x).sin(), x, use_reentrant=self.reentrant)


@pytest.mark.slow
def test_activation_checkpointing_on_either_side_of_a_wrapper():
    def build(reentrant):
        model = Model()
        model.blocks = nn.Sequential(*(Recomputed(block, reentrant) for block in model.blocks))
        return model

    def wrap_inside(fsdp, model, **options):
        for block in model.blocks:
            block.inner = fsdp(block.inner, **options)
        return fsdp(model, **options)

    def wrap_then_checkpoint(fsdp, model, **options):
        result = wrapped(fsdp, model, **options)
        for block in model.blocks:
            checkpoint_wrapper(block)
        return result

    def scenario(rank):
        for forwards in (1, 2):
            assert_trains_like_plain(Model, wrap_then_checkpoint, forwards=forwards)
            for reentrant in (False, True):
                for wrap in (wrapped, wrap_inside):
                    assert_trains_like_plain(functools.partial(build, reentrant), wrap, forwards=forwards)

    on_ranks(scenario)


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


class Awkward(Model):
    """Calls its blocks in ways that `fully_shard` alone refuses or gets wrong."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([InPlace(), Caching(), Positions(), Opaque()])

    def forward(self, tokens):
        x = self.embed(tokens) * 2
        x = self.blocks[0](x).relu_() + x  # the block changes x, and its result is a view that is changed here
        cache = {"x": x}
        x = self.blocks[1](cache).value + cache["extra"] + cache["x"]
        x = x * self.blocks[2]() * self.scale
        return self.head(self.blocks[3](x).value)


class InPlace(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ReLU(inplace=True), nn.Linear(7, 7))


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(7, 7)

    def forward(self, cache):
        cache["extra"] = cache["x"].cos()
        return Boxed(super().forward(cache["x"]) * sum(p.sum() for p in (self.weight, self.bias)))


class Positions(nn.Embedding):
    def __init__(self):
        super().__init__(8, 7)

    def forward(self):
        return self.weight[:5]


class Opaque(nn.Linear):
    def __init__(self):
        super().__init__(7, 7)

    def forward(self, x):
        return types.SimpleNamespace(value=super().forward(x))


def test_awkward_inputs_and_outputs():
    on_ranks(lambda rank: assert_trains_like_plain(Awkward))


def test_recurrent_layers_and_repeated_calls():
    class Recurrent(Model):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.GRU(7, 7, batch_first=True), self.blocks[0], nn.Linear(2, 2)])

        def forward(self, tokens):
            return self.head(self.blocks[1](self.blocks[1](self.blocks[0](self.embed(tokens))[0])))

    def scenario(rank):
        assert_trains_like_plain(Recurrent, forwards=2, layouts=BOTH_LAYOUTS[1:])
        model, plain = wrapped(FSDP, Recurrent()), Recurrent()
        torch.testing.assert_close(loss(model, 0, rank), loss(plain, 0, rank), **CLOSE)

    on_ranks(scenario)


def test_freezing_and_unfreezing_between_steps():
    def run(model, compute):
        optimizer = adam(model.parameters())
        for step in range(4):
            model.blocks[step % 2].requires_grad_(False)
            model.blocks[1 - step % 2].requires_grad_(True)
            train(model, optimizer, [step], compute)
        return model

    def scenario(rank):
        for options in BOTH_LAYOUTS:
            assert_same_weights(run(wrapped(FSDP, **options), None), run(Model(), mean_loss))

    on_ranks(scenario)


@pytest.mark.parametrize(
    "layouts",
    [[{}], pytest.param([{"flatten_parameters": False}, {"reshard_after_forward": False}], marks=pytest.mark.slow)],
    ids=["usual", "others"],
)
def test_changes_to_the_shards_reach_the_next_forward_pass(layouts):
    def replace(parameter):
        parameter.data = parameter.data * 0.9

    def run(model, compute, change):
        optimizer = adam(model.parameters())
        for step in range(2):
            with torch.inference_mode() if step == 0 else torch.no_grad():
                loss(model, 9, 0)
            for parameter in model.parameters():
                change(parameter)
            train(model, optimizer, [step], compute)
        return model

    def scenario(rank):
        for change in (replace, lambda parameter: parameter.data.mul_(0.9)):
            for options in layouts:
                assert_same_weights(run(wrapped(FSDP, **options), None, change), run(Model(), mean_loss, change))

        model, plain = wrapped(FSDP), trained_plainly([0])
        train(model, adam(model.parameters()), [0])
        model.zero_grad()
        train(model.double(), adam(model.parameters()), [1])
        assert_same_weights(model, trained_plainly([1], plain.double()))

    on_ranks(scenario)


def test_inner_wrappers_run_before_and_without_the_root():
    def detour(model, step, rank):
        return model.blocks[1](torch.full((7,), rank + 0.5)).square().mean() + loss(model, step, rank)

    def scenario(rank):
        model, plain = wrapped(FSDP), Model()
        train(model, adam(model.parameters()), range(2), lambda model, step: detour(model, step, rank))
        train(plain, adam(plain.parameters()), range(2), lambda m, s: sum(detour(m, s, r) for r in range(3)) / 3)
        assert_same_weights(model, plain)
        assert [model._is_root, model.blocks[1]._is_root] == [True, False]

    on_ranks(scenario)


def test_two_backward_passes_after_two_forward_passes_and_root_weights_used_outside():
    def run(model, ranks):
        optimizer = adam(model.parameters())
        first, second = mean_loss(model, 0, ranks), mean_loss(model, 1, ranks)
        second = second + model.head(torch.ones(7)).mean()
        second.backward()
        first.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean_loss(model, 2, ranks)
        model.head(torch.ones(7)).square().mean().backward()  # no output of the model takes part
        optimizer.step()
        return model

    def scenario(rank):
        plain = Model()
        model = run(wrapped(FSDP), [rank])
        expected = run(plain, range(WORLD)).state_dict()
        for key in ("head.bias", "embed.weight", "blocks.0.up.weight"):  # `scale` shares a flat gradient with the head
            torch.testing.assert_close(model.state_dict()[key], expected[key], **CLOSE)

    on_ranks(scenario)


def accumulate(model, step):
    with model.no_sync():
        loss(model, step, dist.get_rank()).backward()


def test_no_sync():
    def with_unused():
        model = Model()
        model.unused = nn.Linear(2, 2)
        return model

    def scenario(rank):
        model, plain = wrapped(FSDP, with_unused(), flatten_parameters=False), with_unused()
        optimizer = adam(model.parameters())
        for set_to_none in (True, False):
            accumulate(model, 7)
            optimizer.zero_grad(set_to_none)  # drops what was accumulated
        accumulate(model, 0)
        with pytest.raises(RuntimeError, match="not reduced yet"):
            model.clip_grad_norm_(1.0)
        loss(model, 1, rank).backward()
        optimizer.step()
        train(plain, adam(plain.parameters()), [0], lambda model, _: mean_loss(model, 0) + mean_loss(model, 1))
        assert_same_weights(model, plain)

        with pytest.raises(RuntimeError, match="outermost wrapper"), model.blocks[0].no_sync():
            pass

    on_ranks(scenario)


def test_training_goes_on_after_a_pass_that_raised():
    def fail(*_):
        raise MemoryError

    def fail_in_backward(module, inputs, output):
        output.register_hook(fail)

    def scenario(rank):
        for options in BOTH_LAYOUTS:
            for hook in (fail, fail_in_backward):
                model = wrapped(FSDP, **options)
                optimizer = adam(model.parameters())
                with model.blocks[1].norm.register_forward_hook(hook), pytest.raises(MemoryError):
                    loss(model, 5, rank).backward()
                model.zero_grad()
                assert all(parameter.is_leaf and parameter.grad is None for parameter in model.parameters())
                train(model, optimizer, range(2))
                assert_same_weights(model, trained_plainly(range(2)))

    on_ranks(scenario)


def test_inner_parameters_are_whole_only_while_they_are_needed():
    def gathered(model):
        return [block.has_full_params for block in model.blocks]

    def scenario(rank):
        for reshards in (True, False):
            model, seen = wrapped(FSDP, reshard_after_forward=reshards), []
            model.blocks[1].norm.register_forward_hook(lambda *_, m=model, seen=seen: seen.append(gathered(m)))
            result = loss(model, 0, rank)
            assert seen == [[not reshards, True, False]]
            assert gathered(model) == [not reshards] * 3 and model.has_full_params
            result.backward()
            assert not any(gathered(model)) and not model.has_full_params

    on_ranks(scenario)


def test_dtypes_inside_a_mixed_precision_model():
    def dtypes(model, inputs):
        seen = []
        for layer in (model.module[0].module.module, model.module[1].module.module):
            layer.register_forward_pre_hook(lambda m, args: seen.append((args[0].dtype, m.weight.dtype)))
        model(inputs).sum().backward()
        return seen

    def scenario(rank):
        first = FSDP(nn.Linear(3, 4), mixed_precision=True, compute_dtype=torch.bfloat16)
        first.module.module.register_buffer("table", torch.ones(2))
        second = FSDP(nn.BatchNorm1d(4), flatten_parameters=False, force_input_to_fp32=True)
        model = FSDP(nn.Sequential(first, second), mixed_precision=True, compute_dtype=torch.bfloat16)
        inputs = torch.randn(5, 3, requires_grad=True)
        assert dtypes(model, inputs) == [(torch.bfloat16,) * 2, (torch.float32,) * 2]
        assert (first.table.dtype, second.running_mean.dtype) == (torch.bfloat16, torch.float32)
        assert {tensor.grad.dtype for tensor in (inputs, *model.parameters())} == {torch.float32}
        assert {model.state_dict()["0.table"].dtype, model.local_state_dict()["0.table"].dtype} == {torch.float32}

        model = wrapped(FSDP, buffer_dtype=torch.float16)
        loss(model, 0, rank)
        assert (model.blocks[0].shift.dtype, model.count.dtype) == (torch.float16, torch.int64)

        model = wrapped(FSDP, compute_dtype=torch.float16)
        with pytest.raises(ValueError, match="mixed_precision=True"):
            loss(model, 0, rank)
        loss(model.half(), 0, rank).backward()
        assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float16}

    on_ranks(scenario)


class Recording(nn.Linear):
    def forward(self, *inputs):
        self.inputs = inputs
        return self.weight.sum()


def test_mixed_precision_casts_the_inputs_that_fairscale_casts():
    def dtypes(fsdp, compute_dtype):
        layer, values = Recording(1, 1), torch.ones(1, 1)
        packed = nn.utils.rnn.pack_sequence([values])
        with torch.autocast("cpu", torch.bfloat16):
            fsdp(layer, mixed_precision=True, compute_dtype=compute_dtype)(values, [{0: values}], Boxed(values), packed)
        bare, nested, boxed, packed = layer.inputs
        return [tensor.dtype for tensor in (bare, nested[0][0], boxed.value, packed.data)]

    def scenario(rank):
        expected = [torch.float16, torch.float16, torch.float32, torch.float32]
        for fsdp in (FSDP, library("fairscale").FullyShardedDataParallel):
            for compute_dtype in (None, torch.float32, torch.bfloat16):
                assert dtypes(fsdp, compute_dtype) == expected
            layer = Recording(1, 1)
            with torch.autocast("cpu", torch.bfloat16):
                fsdp(layer, force_input_to_fp32=True)(torch.ones(1).half(), torch.ones(1).bfloat16())
            assert [tensor.dtype for tensor in layer.inputs] == [torch.float32, torch.bfloat16]

    on_ranks(scenario, 1)


def test_divide_factors_and_clipping():
    def scenario(rank):
        plain = Model()
        mean_loss(plain, 0).backward()
        for norm_type in (1, 2, float("inf")):
            norm = nn.utils.get_total_norm([p.grad for p in plain.parameters()], norm_type)
            model = wrapped(FSDP)
            model.set_gradient_divide_factors(2, 3, recursive=True)  # twice the number of ranks
            loss(model, 0, rank).backward()
            torch.testing.assert_close(model.clip_grad_norm_(0.01, norm_type), norm / 2)
            torch.testing.assert_close(model.clip_grad_norm_(1e9, norm_type), torch.tensor(0.01))

    on_ranks(scenario)


def test_a_deep_copy_trains_on_its_own():
    def scenario(rank):
        for options in BOTH_LAYOUTS:
            model = wrapped(FSDP, **options)
            checkpoint_wrapper(model.blocks[0].module.module)
            with contextlib.nullcontext() if options else torch.no_grad():
                loss(model, 0, rank)
            twin = copy.deepcopy(model)
            train(twin, adam(twin.parameters()), range(2))
            assert_same_weights(twin, trained_plainly(range(2)))
            assert_same_weights(model, Model())

    on_ranks(scenario)
