"""ShardedDataParallel against training in one process, with all gradients on every rank and with sharded ones."""

import copy
import functools
import gc
import os
import time
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from compat.nn import ShardedDataParallel
from compat.optim import OSS
from compat.optim.grad_scaler import ShardedGradScaler
from compat.testing import run_ranks
from tests.optim.harness import (
    WORLD_SIZE,
    Net,
    Scenarios,
    assert_close,
    assert_equal,
    assert_same_weights,
    batch,
    loss_of,
    train,
    whole_batch_backward,
)

scenario = Scenarios()

# Momentum and decay tell a missing gradient from a zero one.
SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
MODES = [{}]  # the wrapper's options. A test may replace them inside its ranks
MIXED_BUCKETS = 12  # with this size, some sharded gradients share a bucket and the others travel alone


def wrap(model, **options):
    optimizer = OSS(model.parameters(), **SETTINGS)
    return ShardedDataParallel(model, optimizer, **options), optimizer


def assert_has_its_gradients(wrapper, optimizer, expected, options):
    """With `shard_gradients`, a rank has those of the parameters that it updates, and no others."""
    owned = set()
    for group in optimizer.optim.param_groups:
        owned.update(map(id, group["params"]))
    is_kept = [id(p) in owned or not p.numel() or not options.get("shard_gradients") for p in wrapper.parameters()]
    expected = [gradient if kept else None for gradient, kept in zip(expected, is_kept, strict=True)]
    assert_close([p.grad for p in wrapper.parameters()], expected)


def assert_trains_like_one_process(rank, backward, options, model_class=Net, steps=3, set_to_none=True):
    """`backward(model, step, rank)` runs on each rank with the wrapper, and for all ranks in turn on a plain model."""
    wrapper, optimizer = wrap(model_class(seed=rank), **options)
    twin = model_class(seed=0)
    plain = torch.optim.SGD(twin.parameters(), **SETTINGS)
    for step in range(steps):
        optimizer.zero_grad(set_to_none)
        backward(wrapper, step, rank)
        per_rank = []
        for other in range(WORLD_SIZE):
            replica = copy.deepcopy(twin)
            backward(Plain(replica), step, other)
            per_rank.append([p.grad for p in replica.parameters()])
        plain.zero_grad(set_to_none)
        for parameter, gradients in zip(twin.parameters(), zip(*per_rank, strict=True), strict=True):
            if present := [gradient for gradient in gradients if gradient is not None]:
                parameter.grad = sum(present) / WORLD_SIZE
        assert_has_its_gradients(wrapper, optimizer, [p.grad for p in twin.parameters()], options)
        optimizer.step()
        plain.step()
    assert_same_weights(wrapper, twin)


class Plain(nn.Module):
    """The wrapper's interface, without communication."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.forward = module.forward
        self.no_sync = torch.enable_grad
        self.reduce = lambda: None


def in_every_mode(function):
    """A scenario that also takes the wrapper's options."""

    def run(rank):
        for options in MODES:
            function(rank, options)

    run.__name__ = function.__name__
    return scenario(run)


def like_one_process(backward=None, **training):
    if backward is None:
        return lambda function: like_one_process(function, **training)

    def run(rank, options):
        assert_trains_like_one_process(rank, backward, options, **training)

    run.__name__ = backward.__name__
    return in_every_mode(run)


@like_one_process
def gradients_set_to_none(model, step, rank):
    loss_of(model, step, rank).backward()


@like_one_process(set_to_none=False)
def gradients_set_to_zero(model, step, rank):
    loss_of(model, step, rank, repeats=int(step != 1)).backward()


@like_one_process(steps=4)
def parameters_unused_on_some_or_all_ranks(model, step, rank):
    loss_of(model, step, rank, repeats=[0, rank % 2, 1, 0][step]).backward()


@like_one_process
def accumulation_with_a_layer_used_only_under_no_sync(model, step, rank):
    with model.no_sync():
        with model.no_sync():
            loss_of(model, step, rank, repeats=rank).backward()
        loss_of(model, step + 10, rank, repeats=0).backward()
    loss_of(model, step + 20, rank, repeats=0).backward()


@like_one_process
def no_sync_counts_at_the_backward_pass(model, step, rank):
    early = loss_of(model, step, rank)
    with model.no_sync():
        late = loss_of(model, step + 10, rank)
        if rank == 1:  # would hang if it communicated
            early.backward()
    late.backward()


@like_one_process
def manual_reduce(model, step, rank):
    with model.no_sync():
        loss_of(model, step, rank, repeats=rank % 2).backward()
    model.reduce()


@like_one_process
def local_gradients_thrown_away(model, step, rank):
    with model.no_sync():
        loss_of(model, step, rank, repeats=rank % 2).backward()
    loss = loss_of(model, step + 10, rank, repeats=0)
    model.zero_grad(set_to_none=True)
    loss.backward()


@like_one_process
def several_forward_and_backward_passes(model, step, rank):
    first, second, third = (loss_of(model, step + 10 * n, rank, repeats=n) for n in range(3))
    loss_of(model, step, rank)
    (first + second).backward(retain_graph=True)
    third.backward()
    first.backward()


@like_one_process
def parameters_used_outside_forward(model, step, rank):
    (loss_of(model, step, rank, repeats=0) + model.module.middle.weight.sum() * rank).backward()


@like_one_process
def gradient_penalty(model, step, rank):
    inputs = batch(step, rank).requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    slope.square().sum().backward()


@like_one_process
def training_in_eval_mode(model, step, rank):
    loss_of(model.train(step == 1), step, rank).backward()


@like_one_process(steps=5)
def freezing_and_unfreezing(model, step, rank):
    model.module.first.requires_grad_(step in (1, 4))
    model.module.last.requires_grad_(step != 2)
    loss_of(model, step, rank).backward()


@like_one_process
def freezing_between_forward_and_backward(model, step, rank):
    model.requires_grad_(True)
    loss = loss_of(model, step, rank)
    model.module.middle.requires_grad_(False)
    loss.backward()


@like_one_process
def cast_there_and_back(model, step, rank):
    model.double().float()
    loss_of(model, step, rank).backward()


@like_one_process
def gradient_hooks_see_only_gradients(model, step, rank):
    hook = model.module.middle.weight.register_hook(lambda gradient: gradient * 2)
    loss_of(model, step, rank, repeats=0).backward()
    loss_of(model, step, rank).backward()
    hook.remove()


@like_one_process
def recovers_from_a_failed_backward_pass(model, step, rank):
    inputs = batch(step, rank).requires_grad_()
    hook = model.module.first.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(inputs).sum().backward()
    hook.remove()
    model.zero_grad(set_to_none=True)
    loss_of(model, step, rank).backward()


@like_one_process
def hooks_that_follow_accumulation_come_before_averaging(model, step, rank):
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    loss = loss_of(model, step, rank)
    hooks = [parameter.register_post_accumulate_grad_hook(clamp) for parameter in model.parameters()]
    loss.backward()
    for hook in hooks:
        hook.remove()


@like_one_process
def gradients_edited_between_two_passes(model, step, rank):
    loss_of(model, step, rank).backward()
    for parameter in model.parameters():
        if parameter.grad is not None and step == 0:
            parameter.grad = parameter.grad / 2
        elif parameter.grad is not None:
            parameter.grad.data = parameter.grad.data / 2
    with model.no_sync():
        loss_of(model, step + 10, rank, repeats=rank % 2).backward()
    loss_of(model, step + 20, rank, repeats=0).backward()


@like_one_process
def gradients_asked_for_after_a_pass(model, step, rank):
    loss_of(model, step, rank).backward()
    loss_of(model, step + 10, rank).backward(inputs=[model.module.first.weight])
    torch.autograd.grad(loss_of(model, step + 20, rank), list(model.parameters()))


@like_one_process(set_to_none=False)
def gradients_assigned_by_hand(model, step, rank):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss_of(model, step, rank), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    model.reduce()
    model.reduce()


@like_one_process
def a_gradient_of_minus_zero_is_a_gradient(model, step, rank):
    loss = loss_of(model, step, rank, repeats=0)
    (loss + (model.module.middle.bias * -0.0).sum() if rank == step else loss).backward()


@like_one_process
def a_gradient_that_is_kept_over_zero_grad(model, step, rank):
    loss_of(model, step, rank).backward()
    kept = {p: p.grad[...] if step else p.grad for p in model.parameters() if p.grad is not None}  # a view, or itself
    model.zero_grad(set_to_none=True)
    loss_of(model, step + 10, rank).backward()
    for parameter, gradient in kept.items():
        parameter.grad.add_(gradient, alpha=0.5)


@like_one_process
def a_penalty_with_a_backward_pass_of_its_own(model, step, rank):
    for micro_batch in range(1 + step):
        loss_of(model, 10 * step + micro_batch, rank).backward()
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        if isinstance(model, ShardedDataParallel) and micro_batch == step:
            drop_gradients_of_other_ranks(model)


def drop_gradients_of_other_ranks(wrapper):
    """A pass that is not averaged leaves a gradient on every rank, and the step reads the owner's."""
    parameters = list(wrapper.parameters())
    for parameter, owner in zip(parameters, wrapper._training_loop.assign_gradients(parameters), strict=True):
        if owner not in (None, dist.get_rank()):
            parameter.grad = None


@in_every_mode
def a_message_of_a_failed_pass_does_not_land_in_the_next_gradients(rank, options):
    wrapper, optimizer = wrap(Net(), **{**options, "reduce_buffer_size": 0})
    twin = Net()
    loss_of(wrapper, 0, rank).backward()
    time.sleep(0.05 * (rank == 0))  # so that the others zero their gradients before its messages come
    with wrapper.first.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(wrapper, 1, rank).backward()
    optimizer.zero_grad(set_to_none=False)
    dist.barrier()
    loss_of(wrapper, 2, rank).backward()
    whole_batch_backward(twin, 2)
    assert_has_its_gradients(wrapper, optimizer, [p.grad for p in twin.parameters()], options)


@in_every_mode
def an_unused_parameter_is_found_where_a_sum_loses_the_sign_of_zero(rank, options):
    def starting_from_plus_zero(collective):
        return lambda tensor, *args, **kwargs: collective(tensor.add_(0), *args, **kwargs)

    wrapper, _ = wrap(Net(), **options)
    sums = {name: starting_from_plus_zero(getattr(dist, name)) for name in ("all_reduce", "reduce")}
    with mock.patch.multiple(dist, **sums):
        loss_of(wrapper, 0, rank, repeats=0).backward()
    assert wrapper.middle.weight.grad is None and wrapper.middle.bias.grad is None


class Aliased(nn.Module):
    """Autograd gives `position` and `token` views of a gradient that it has yet to pass on to `dense`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.dense = nn.Linear(5, 5)
        self.position, self.token = nn.Parameter(torch.randn(20)), nn.Parameter(torch.randn(1, 5))

    def forward(self, inputs):
        hidden = self.dense(inputs).tanh()
        return torch.cat([self.token, hidden + self.position.view(4, 5)]).sin()


@like_one_process(model_class=Aliased)
def gradients_that_share_memory(model, step, rank):
    loss_of(model, step, rank).backward()


class Assorted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        self.wide, self.empty = nn.Parameter(torch.randn(3).double()), nn.Parameter(torch.zeros(0, 3))
        self.phases = nn.ParameterList(torch.randn(3, dtype=torch.complex64) for _ in range(6))

    def forward(self, inputs, phases):
        hidden = self.convolution(inputs[:, :4].reshape(1, 4, 2, 2)).view(1, 3)
        return (torch.cat([self.empty, hidden]) * self.wide * sum(self.phases[:phases])).abs().tanh()


@like_one_process(model_class=Assorted)
def other_dtypes_layouts_and_sizes(model, step, rank):
    loss_of(model, step, rank, phases=1 + 2 * rank).backward()
    convolution = model.module.convolution
    assert convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert convolution.weight.grad is None or convolution.weight.grad.stride() == convolution.weight.stride()


class Checkpointed(Net):
    def forward(self, inputs, reentrant=True, repeats=1, hidden_output=False):
        hidden = self.first(inputs) * self.gain
        for layer in [self.middle] * repeats + [self.last]:
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=reentrant)
        return types.SimpleNamespace(value=hidden) if hidden_output else hidden


@like_one_process(model_class=Checkpointed)
def activation_checkpointing(model, step, rank):
    loss_of(model, step, rank).backward()
    loss_of(model, step, rank, reentrant=False, repeats=2).backward()
    model(batch(step, rank), hidden_output=True).value.mean().backward()


class Manual(Net):
    """Lightning's manual optimization: `forward` picks what to train, and runs the backward pass."""

    def forward(self, step, rank):
        self.requires_grad_(False)
        (self.first, self.last)[step % 2].requires_grad_(True)
        super().forward(batch(step, rank)).square().mean().backward()


@like_one_process(model_class=Manual)
def backward_inside_forward(model, step, rank):
    model.require_backward_grad_sync = False
    model(step, rank)


class Skippable(Net):
    def forward(self, inputs, skip):
        return inputs * 2 if skip else super().forward(inputs)


@like_one_process(model_class=Skippable)
def one_rank_uses_no_parameter(model, step, rank):
    model(batch(step, rank).requires_grad_(), skip=rank == step).mean().backward()


@in_every_mode
def two_wrappers_in_one_backward_pass(rank, options):
    def backward(lower, upper, rank):
        upper(lower(batch(0, rank)).repeat(1, 3)[:, :5], repeats=rank % 2).mean().backward()

    pairs, twins = [wrap(Net(seed), **options) for seed in (0, 1)], [Net(0), Net(1)]
    backward(pairs[0][0], pairs[1][0], rank)
    for other in range(WORLD_SIZE):
        backward(*twins, other)
    for (wrapper, optimizer), twin in zip(pairs, twins, strict=True):
        assert_has_its_gradients(wrapper, optimizer, [p.grad / WORLD_SIZE for p in twin.parameters()], options)


@in_every_mode
def optimizers_that_share_a_parameter_or_have_groups_of_their_own(rank, options):
    def parts(model):
        return [
            [model.gain, *model.first.parameters()],
            [*model.middle.parameters(), model.gain],
            model.last.parameters(),
        ]

    alone = [dist.new_group([other]) for other in range(WORLD_SIZE)][rank]
    model, twin = Net(), Net()
    optimizers = [
        OSS(part, group=group, **SETTINGS) for part, group in zip(parts(model), (None, None, alone), strict=True)
    ]
    plain = [torch.optim.SGD(part, **SETTINGS) for part in parts(twin)]
    wrapper = ShardedDataParallel(model, optimizers, **options)
    for step in range(3):
        wrapper.zero_grad(), twin.zero_grad()
        loss_of(wrapper, step, rank).backward()
        whole_batch_backward(twin, step)
        for optimizer in (*optimizers, *plain):
            optimizer.step()
    assert_same_weights(model, twin)


@in_every_mode
def scaling_and_clipping_with_an_overflow_on_one_rank(rank, options):
    wrapper, optimizer = wrap(Net(), **options)
    twin, scaler = Net(), ShardedGradScaler(init_scale=64)
    plain = torch.optim.SGD(twin.parameters(), **SETTINGS)
    for step in range(3):
        optimizer.zero_grad(), plain.zero_grad()
        overflow = wrapper.gain * (torch.inf if step == rank == 1 else 0)
        scaler.scale(loss_of(wrapper, step, rank) + overflow).backward()
        scaler.unscale_(optimizer)
        norm = optimizer.clip_grad_norm(0.1)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            whole_batch_backward(twin, step)
            assert_close(norm, nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
            plain.step()
    assert scaler.get_scale() == 32
    assert_same_weights(wrapper, twin)


@in_every_mode
def weights_replaced_on_one_rank_or_cast_on_all(rank, options):
    wrapper, optimizer = wrap(Net(), **options)
    twin = Net()
    plain = torch.optim.SGD(twin.parameters(), **SETTINGS)
    for step in range(3):
        if rank == step:  # as after evaluating a moving average
            for parameter in wrapper.parameters():
                parameter.data = parameter.data.clone()
        optimizer.zero_grad()
        loss_of(wrapper, step, rank).backward()
        optimizer.step()
    train(twin, plain, range(3))
    assert_same_weights(wrapper, twin)
    for model, stepped in ((wrapper, optimizer), (twin, plain)):
        stepped.zero_grad()
        model.double()(batch(0, 0).double()).sum().backward()
        stepped.step()
    assert_same_weights(wrapper, twin)


@scenario
def a_frozen_model_passes_gradients_through(rank):
    wrapper, _ = wrap(Net().requires_grad_(False))
    inputs = batch(0, rank).requires_grad_()
    wrapper(inputs).sum().backward()
    assert_equal(inputs.grad, torch.autograd.grad(wrapper.module(inputs).sum(), inputs)[0])


@scenario
def sparse_gradients_stay_sparse(rank):
    model = nn.Embedding(5, 2, sparse=True)
    wrapper = ShardedDataParallel(model, OSS(model.parameters()))
    wrapper(torch.tensor([rank, 4])).sum().backward()
    assert model.weight.grad.is_sparse
    assert_close(model.weight.grad.to_dense()[:, 0], torch.tensor([1 / 3, 1 / 3, 1 / 3, 0, 1]))


class Lookups(nn.Module):
    """The values of each sparse gradient are the memory of the gradient that `dense` is about to get."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.undeclared = nn.Linear(5, 5), nn.Parameter(torch.randn(6, 5))
        self.table, self.rare, self.tied, self.idle = (nn.Embedding(6, 5, sparse=True) for _ in range(4))

    def forward(self, inputs, rank):
        rows = torch.tensor([rank, 4, 4, 5])
        total = self.dense(inputs) + self.table(rows) + self.tied(rows)
        total = total + nn.functional.embedding(rows, self.undeclared, sparse=True)
        return (total + self.rare(rows)) @ self.tied.weight.T if rank == 1 else total


@in_every_mode
def sparse_and_dense_gradients_together(rank, options):
    wrapper, optimizer = wrap(Lookups(), **options)
    twin = Lookups()
    for step in range(2):
        wrapper(batch(step, rank), rank).sin().mean().backward()
        (sum(twin(batch(step, other), other).sin().mean() for other in range(WORLD_SIZE)) / WORLD_SIZE).backward()
    for parameter in (*wrapper.parameters(), *twin.parameters()):
        parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
    assert_has_its_gradients(wrapper, optimizer, [p.grad for p in twin.parameters()], options)


@in_every_mode
def state_loaded_before_wrapping_and_group_added_after(rank, options):
    twin = Net()
    plain = torch.optim.SGD(twin.first.parameters(), **SETTINGS)
    train(twin, plain, range(2))
    twin.zero_grad()
    model = copy.deepcopy(twin)
    optimizer = OSS(model.first.parameters(), **SETTINGS)
    optimizer.load_state_dict(plain.state_dict())
    wrapper = ShardedDataParallel(model, optimizer, **options)
    optimizer.add_param_group({"params": model.last.parameters()})
    plain.add_param_group({"params": twin.last.parameters()})
    loss_of(wrapper, 2, rank).backward()
    optimizer.step()
    train(twin, plain, [2])
    assert_same_weights(model, twin)


@scenario
def buffers(rank):
    for at_startup, each_forward in ((True, True), (False, True), (True, False), (False, False)):
        model = Net(seed=rank)
        model.register_buffer("mark", torch.tensor(rank))
        wrapper, _ = wrap(model, sync_models_at_startup=at_startup, broadcast_buffers=each_forward)
        assert model.mark == (0 if at_startup else rank)
        assert_same_weights(model, Net(seed=0 if at_startup else rank))
        model.mark.fill_(10 + rank)
        with wrapper.no_sync():
            wrapper(batch(0, rank))
        assert model.mark == 10 + rank
        wrapper(batch(0, rank))
        assert model.mark == (10 if each_forward else 10 + rank)


@scenario
def batch_norm_with_two_forward_passes(rank):
    wrapper, _ = wrap(nn.BatchNorm1d(5))
    (wrapper(batch(0, rank)).sum() + wrapper(batch(1, rank)).sum()).backward()
    assert_close(wrapper.bias.grad, torch.full((5,), 8.0))


@scenario
def reduce_fp16(rank):
    def gradient(**options):
        wrapper, _ = wrap(nn.Linear(1, 1, bias=False), reduce_fp16=True, **options)
        wrapper(torch.tensor([3 * (rank + 1) + 2**-16])).backward()
        return wrapper.weight.grad

    assert_equal(gradient(reduce_buffer_size=0), torch.tensor([[6.0]]))
    assert_equal(gradient(reduce_buffer_size=0, shard_gradients=True), None if rank else torch.tensor([[6.0]]))
    with pytest.warns(UserWarning, match="reduce_buffer_size=0"):
        assert_close(gradient(), torch.tensor([[6 + 2**-16]]))


@in_every_mode
def subgroup_leaves_other_ranks_alone(rank, options):
    group = dist.new_group([1, 2])
    if rank:
        model, twin = Net(seed=rank), Net(seed=1)
        optimizer = OSS(model.parameters(), group=group)
        wrapper = ShardedDataParallel(model, optimizer, group, **options)
        loss_of(wrapper, 0, rank).backward()
        ((loss_of(twin, 0, 1) + loss_of(twin, 0, 2)) / 2).backward()
        assert_has_its_gradients(wrapper, optimizer, [p.grad for p in twin.parameters()], options)


@scenario
def one_rank_may_evaluate_or_use_the_bare_model(rank):
    wrapper, optimizer = wrap(Net())
    loss_of(wrapper, 0, rank).backward()
    optimizer.step()
    if rank == 0:
        wrapper.zero_grad(set_to_none=True)
        twin = copy.deepcopy(wrapper.module)
        with torch.inference_mode():
            assert_equal(wrapper(batch(0, 0)), twin(batch(0, 0)))
        loss_of(wrapper.module, 1, rank).backward()
        loss_of(twin, 1, rank).backward()
        assert_equal(wrapper.gain.grad, twin.gain.grad)


@in_every_mode
def one_rank_may_use_the_bare_model_between_a_backward_pass_and_a_step(rank, options):
    wrapper, optimizer = wrap(Net(), **options)
    twin = Net()
    for step in range(2):
        loss_of(wrapper, step, rank).backward()
        if rank == step:
            loss_of(wrapper.module, 5, rank).backward()
    whole_batch_backward(twin, 0)
    (loss_of(twin, 5, 0) / WORLD_SIZE).backward()  # the second pass has averaged what the first rank added
    whole_batch_backward(twin, 1)
    if rank != 1:
        assert_has_its_gradients(wrapper, optimizer, [p.grad for p in twin.parameters()], options)


@scenario
def interface(rank):
    model = Net()
    model.note = "forwarded"
    wrapper, _ = wrap(model, find_unused_parameters=False)
    assert not isinstance(wrapper, DistributedDataParallel)
    assert list(wrapper.state_dict()) == [f"module.{key}" for key in model.state_dict()]
    assert (wrapper.note, wrapper.device_type, wrapper.is_multi_device_module) == ("forwarded", "cpu", False)
    assert not hasattr(wrapper, "absent") and wrapper.process_group is dist.group.WORLD
    assert wrapper.to(device="cpu", dtype=torch.float64) is wrapper
    wrapper(torch.full((1, 5), rank, dtype=torch.float64)).sum().backward()
    wrapper.zero_grad()
    assert model.gain.grad == 0


@scenario
def a_dropped_wrapper_is_freed_and_inert(rank):
    model = Net()
    wrapper, optimizer = wrap(model)
    loss_of(wrapper, 0, rank).backward()
    held = weakref.ref(wrapper._reducer)
    del wrapper
    gc.collect()
    assert held() is None
    optimizer.zero_grad()
    (model.gain * rank).backward()
    assert model.gain.grad == rank


@in_every_mode
def a_parameter_that_was_frozen_with_its_gradient_moves_on_all_ranks(rank, options):
    model, twin = Net(), Net()
    for net in (model, twin):
        whole_batch_backward(net, 0)
        net.first.requires_grad_(False)
    wrapper, optimizer = wrap(model, **options)
    for stepping in (optimizer, torch.optim.SGD(twin.parameters(), **SETTINGS)):
        stepping.step()
    assert_same_weights(wrapper, twin)


@scenario
def the_environment_decides_unless_the_argument_does(rank):
    def keeps_all(value, **options):
        with mock.patch.dict(os.environ, COMPAT_SHARD_GRADIENTS=value):
            wrapper, _ = wrap(Net(), **options)
        loss_of(wrapper, 0, rank).backward()
        return all(parameter.grad is not None for parameter in wrapper.parameters())

    assert [keeps_all(value) for value in ("1", "True", "0", "")] == [False, False, True, True]
    assert keeps_all("1", shard_gradients=False) and not keeps_all("0", shard_gradients=True)
    with pytest.raises(ValueError, match="COMPAT_SHARD_GRADIENTS must be 1 or 0, not 'maybe'"):
        keeps_all("maybe")
    with pytest.raises(ValueError, match="ranks disagree on shard_gradients"):
        keeps_all("1" if rank else "")


@scenario
def mistakes(rank):
    model = Net()
    with pytest.raises(TypeError, match="must be an OSS"):
        ShardedDataParallel(model, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="max_norm"):
        wrap(nn.Embedding(2, 2, max_norm=1.0))
    with pytest.raises(RuntimeError, match="The models differ"):
        wrap(nn.Linear(2, 3 if rank == 2 else 2))
    model.gain.grad = torch.zeros((), requires_grad=True)
    with pytest.raises(RuntimeError, match="require a gradient"):
        wrap(model)[0](batch(0, rank))
    wrapper, _ = wrap(Checkpointed())
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss_of(wrapper, 0, rank, repeats=2).backward()


@pytest.mark.parametrize("name", scenario.functions)
def test_sharded_ddp(name):
    scenario.check(name)


def test_what_sharding_the_gradients_changes():
    names = [
        "parameters_unused_on_some_or_all_ranks",
        "accumulation_with_a_layer_used_only_under_no_sync",
        "several_forward_and_backward_passes",
        "freezing_and_unfreezing",
        "gradients_edited_between_two_passes",
        "a_penalty_with_a_backward_pass_of_its_own",
        "weights_replaced_on_one_rank_or_cast_on_all",
        "scaling_and_clipping_with_an_overflow_on_one_rank",
        "a_parameter_that_was_frozen_with_its_gradient_moves_on_all_ranks",
    ]
    run_ranks(functools.partial(run_with_sharded_gradients, names, MIXED_BUCKETS), WORLD_SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**23, MIXED_BUCKETS, 0])
def test_everything_with_sharded_gradients(size):
    run_ranks(functools.partial(run_with_sharded_gradients, list(scenario.functions), size), WORLD_SIZE)


def run_with_sharded_gradients(names, bucket_size, rank):
    MODES[:] = [{"shard_gradients": True, "reduce_buffer_size": bucket_size}]
    scenario.run(names, rank)
