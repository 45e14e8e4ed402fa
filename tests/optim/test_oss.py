"""OSS against a plain optimizer in one process."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, AdamW

from compat.optim import OSS
from tests.optim.harness import (
    WORLD_SIZE,
    Net,
    Scenarios,
    assert_close,
    assert_equal,
    assert_same_state_dict,
    assert_same_weights,
    train,
    two_groups,
    whole_batch_backward,
)

scenario = Scenarios()


def pair(optimizer_class=Adam, params=Net.parameters, **defaults):
    """A model with OSS, and its twin with the plain optimizer."""
    model, twin, defaults = Net(), Net(), {"lr": 0.01, **defaults}
    return [(model, OSS(params(model), optimizer_class, **defaults)), (twin, optimizer_class(params(twin), **defaults))]


def assert_agree(sides):
    (model, optimizer), (twin, plain) = sides
    assert_same_weights(model, twin)
    assert_same_state_dict(optimizer.state_dict(all_ranks=True), plain.state_dict())


@scenario
def any_optimizer_class(rank):
    for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adafactor", "NAdam", "RMSprop", "Rprop", "ASGD"):
        sides = pair(getattr(torch.optim, name), two_groups)
        for model, optimizer in sides:
            train(model, optimizer, range(2))
        optimizer = sides[0][1]
        assert isinstance(optimizer, ZeroRedundancyOptimizer)
        optimizer.load_state_dict(optimizer.state_dict(all_ranks=True))
        for model, optimizer in sides:
            train(model, optimizer, range(2, 4))
        assert_agree(sides)


@scenario
def schedulers_and_closures(rank):
    sides = pair()
    for model, optimizer in sides:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)
        for step in range(4):

            def closure(model=model, step=step):
                model.zero_grad()
                whole_batch_backward(model, step)
                return step

            assert optimizer.step(closure) == step
            scheduler.step()
    assert_agree(sides)


@scenario
def step_passes_keywords_on_and_runs_hooks_once(rank):
    class Counting(SGD):
        def step(self, by):
            self.param_groups[0]["count"] = by

    ZeroRedundancyOptimizer(Net().parameters(), SGD)
    optimizer, calls = OSS(Net().parameters(), Counting), []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.step(by=5)
    assert optimizer.param_groups[0]["count"] == 5
    assert calls == ["step"]


@scenario
def takes_over_a_live_optimizer(rank):
    """As Lightning does. The old optimizer's scheduler keeps working, also after a load."""
    model, twin = Net(), Net()
    old, plain = AdamW(two_groups(model), lr=0.01), AdamW(two_groups(twin), lr=0.01)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (old, plain)]
    sides = [(model, OSS(params=old.param_groups, optim=AdamW, **old.defaults)), (twin, plain)]
    sides[0][1].load_state_dict(plain.state_dict())
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    for (model, optimizer), scheduler in zip(sides, schedulers, strict=True):
        for step in range(3):
            train(model, optimizer, [step])
            scheduler.step()
    assert_agree(sides)


@scenario
def factory_function(rank):
    model, twin = Net(), Net()
    sides = [
        (model, OSS(model.parameters(), lambda groups: Adam(groups, lr=0.03))),
        (twin, Adam(twin.parameters(), 0.03)),
    ]
    for model, optimizer in sides:
        train(model, optimizer, range(2))
    assert_agree(sides)


@scenario
def named_parameters(rank):
    sides = pair(params=Net.named_parameters)
    for model, optimizer in sides:
        train(model, optimizer, range(2))
    assert_agree(sides)
    model, optimizer = sides[0]
    (share,) = optimizer.optim.param_groups
    assert_equal([model.get_parameter(name) for name in share["param_names"]], share["params"])


@scenario
def mistakes_in_the_arguments(rank):
    with pytest.raises(TypeError, match="learning_rate"):
        OSS(Net().parameters(), Adam, learning_rate=0.1)
    with pytest.raises(TypeError, match="ordered"):
        OSS(set(Net().parameters()))
    with pytest.raises(ValueError, match="empty"):
        OSS([])
    optimizer = OSS(Net().parameters())
    optimizer.param_groups.append({"params": [torch.ones(1)]})
    with pytest.raises(RuntimeError, match="Add one with `add_param_group`"):
        optimizer.step()


@scenario
def unfreezing_and_new_groups_move_no_state(rank):
    sides = pair(params=lambda model: [*model.first.requires_grad_(False).parameters(), *model.middle.parameters()])
    before = sides[0][1].partition_parameters()
    for model, optimizer in sides:
        train(model, optimizer, range(2))
        model.first.requires_grad_(True)
        train(model, optimizer, range(2, 3))
        model.zero_grad()
        optimizer.add_param_group({"params": model.last.parameters(), "lr": 0.03})
        train(model, optimizer, range(3, 5))
    assert_agree(sides)
    for old, new in zip(before, sides[0][1].partition_parameters(), strict=True):
        assert list(map(id, old[0]["params"])) == list(map(id, new[0]["params"]))


@scenario
def frozen_parameter_with_a_gradient_stays_in_step(rank):
    sides = pair()
    for model, optimizer in sides:
        whole_batch_backward(model, 0)
        model.middle.requires_grad_(False)
        optimizer.step()
    assert_agree(sides)


@scenario
def mixed_dtypes_sizes_and_strides(rank):
    def parameters():
        torch.manual_seed(0)
        values = [torch.randn(3, 5).to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.complex64)] * 2
        values += [torch.randn(300_001), torch.randn(520, 520).t(), torch.randn(0)]
        values += [torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)]
        return [*(nn.Parameter(value.clone()) for value in values), nn.Parameter(torch.arange(3), False)]

    ours, theirs = parameters(), parameters()
    optimizer, plain = OSS(ours, Adam, lr=0.1), Adam(theirs, lr=0.1)
    for parameter in ours[:-1] + theirs[:-1]:
        parameter.grad = parameter.detach() * 2
    for _ in range(2):
        optimizer.step()
        plain.step()
        optimizer.load_state_dict(optimizer.state_dict(all_ranks=True))
    assert_equal(ours, theirs)
    assert_equal(optimizer.state_dict(all_ranks=True)["state"], plain.state_dict()["state"])


@scenario
def follows_a_cast_and_new_storage(rank):
    sides = pair(SGD)
    for model, optimizer in sides:
        model.double().float()
        train(model, optimizer, range(2))
    assert_agree(sides)


@scenario
def a_rank_may_own_nothing(rank):
    sides = pair(params=lambda model: model.last.parameters())
    for model, optimizer in sides:
        train(model, optimizer, range(2))
    assert_agree(sides)
    assert len(sides[0][1].optim.state) == [1, 1, 0][rank]


@scenario
def clipping(rank):
    for norm_type, max_norm in ((2, 0.1), (1, 0.1), (3.5, 100), (math.inf, 0.01), ("inf", 0.01)):
        (model, optimizer), (twin, _) = pair()
        assert optimizer.clip_grad_norm(max_norm, norm_type) == 0
        whole_batch_backward(model, 0)
        whole_batch_backward(twin, 0)
        norm = optimizer.clip_grad_norm(max_norm, norm_type)
        assert_close(norm, nn.utils.clip_grad_norm_(twin.parameters(), max_norm, norm_type))
        assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    matrices = optimizer.clip_grad_norm(1, filter_params_fn=lambda ps: [p for p in ps if p.dim() == 2])
    assert_close(matrices, nn.utils.get_total_norm([p.grad for p in twin.parameters() if p.dim() == 2]))


@scenario
def subgroup_leaves_other_ranks_alone(rank):
    group = dist.new_group([1, 2])
    model, twin = Net(), Net()
    if rank == 0:
        with pytest.raises(ValueError, match="not in `group`"):
            OSS(model.parameters(), group=group)
        return
    optimizer, plain = OSS(model.parameters(), Adam, group), Adam(twin.parameters())
    train(model, optimizer, range(2))
    train(twin, plain, range(2))
    assert_same_weights(model, twin)
    assert (optimizer.rank, optimizer.global_rank, optimizer.world_size) == (rank - 1, rank, WORLD_SIZE - 1)
    with pytest.warns(UserWarning, match="within the optimizer's group"):
        assert_close(optimizer.clip_grad_norm(1), nn.utils.clip_grad_norm_(twin.parameters(), 1))
    optimizer.consolidate_state_dict(recipient_rank=1)
    if rank == 2:
        assert_same_state_dict(optimizer.state_dict(), plain.state_dict())


@scenario
def subclass_and_shallow_copy(rank):
    """fairseq's subclass raises for unknown names. Lightning copies `__dict__` into a class of its own."""

    class Strict(OSS):
        def __getattr__(self, name):
            raise AttributeError(name)

    model = Net()
    optimizer = Strict(model.parameters(), Adam)
    twin = object.__new__(type("Copy", (Strict,), {}))
    twin.__dict__ = copy.copy(optimizer.__dict__)
    train(model, optimizer, range(1))
    optimizer.consolidate_state_dict(-1)
    assert_same_state_dict(twin.state_dict(), optimizer.state_dict())


class Forwarding:
    """Like LARC, it touches its optimizer only when it is asked for something."""

    def __init__(self, inner, trust=0.02):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Checking(Forwarding):
    def __init__(self, base_optimizer, **settings):
        assert isinstance(base_optimizer, torch.optim.Optimizer)


@scenario
def an_optimizer_wrapper_is_told_what_to_do(rank):
    model, twin = Net(), Net()
    old = torch.optim.SGD(model.parameters(), lr=0.1)
    for wrapper in (Forwarding, Checking):
        with pytest.raises(TypeError, match=f"{wrapper.__name__} wraps an optimizer.*Pass a function"):
            OSS(old.param_groups, wrapper, **old.defaults)
    with pytest.raises(TypeError, match="not a SGD"):
        OSS(model.parameters(), old)
    with pytest.raises(TypeError, match=r"params=old\.param_groups"):
        OSS(old)
    advised = OSS(
        model.parameters(), lambda params, **settings: Forwarding(torch.optim.SGD(params, **settings)), lr=0.1
    )
    train(model, advised, range(2))
    train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), range(2))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("name", scenario.functions)
def test_oss(name):
    scenario.check(name)
