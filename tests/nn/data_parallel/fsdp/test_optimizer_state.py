"""Gathering optimizer state, and sharding it again."""

import functools

import pytest
import torch
import torch.distributed as dist
from compat.utils.testing import DummyProcessGroup

from compat.checkpoint.errors import CheckpointError
from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn.data_parallel.fsdp_optim_utils import is_singleton_tensor
from tests.nn.data_parallel.fsdp.harness import (
    WORLD,
    Model,
    adam,
    assert_same,
    assert_same_weights,
    from_first_rank,
    loss,
    mean_loss,
    on_ranks,
    snapshot,
    train,
    trained_plainly,
    wrapped,
)


class Counting(torch.optim.SGD):
    """Has scalars of several dtypes, one of which float32 cannot hold, and one that differs between the ranks."""

    def __init__(self, parameters, step=3):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.scalars = {
            "step": step,
            "seen": torch.tensor(2**40 + 1),
            "mean": torch.tensor(0.1, dtype=torch.float64),
            "scale": torch.tensor(1.0 + dist.get_rank(), dtype=torch.float16),
        }

    def step(self):
        super().step()
        for state in self.state.values():
            state.update(self.scalars)

    def state_dict(self):
        return {**super().state_dict(), "loss_scale": 128.0}


class FrameworkOptimizer:
    """No torch optimizer, and it steps copies of the shards."""

    def __init__(self, optimizer):
        self.state_dict = optimizer.state_dict
        self.param_groups = [{"params": [p.detach().clone() for p in optimizer.param_groups[0]["params"]]}]


def assert_round_trip(model, optimizer):
    before = snapshot(optimizer.state_dict())
    gathered = model.gather_full_optim_state_dict(optimizer, recipient_rank=0)
    assert (gathered is None) == (dist.get_rank() != 0)
    assert_same(optimizer.state_dict(), before)
    gathered = from_first_rank(gathered)
    untouched = snapshot(gathered)
    shard = model.get_shard_from_optim_state_dict(gathered)
    assert_same(gathered, untouched)
    assert shard.keys() == before.keys() and shard["param_groups"] == before["param_groups"]
    assert shard["state"].keys() == before["state"].keys()
    for index, entry in before["state"].items():
        assert_same(dict(sorted(shard["state"][index].items())), dict(sorted(entry.items())))
    return gathered


@pytest.mark.parametrize(
    "optimizers",
    [
        [adam, Counting],
        pytest.param(
            [torch.optim.NAdam, torch.optim.SGD, functools.partial(Counting, step=torch.tensor(3))],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["usual", "others"],
)
def test_state_survives_the_round_trip_with_its_dtypes(optimizers):
    def scenario(rank):
        for make in optimizers:
            model = wrapped(FSDP)
            optimizer = make(model.parameters())
            assert_round_trip(model, optimizer)
            train(model, optimizer, range(2))
            assert_round_trip(model, optimizer)
            assert_round_trip(model, FrameworkOptimizer(optimizer))
            train(model, optimizer, [2])

    on_ranks(scenario)


def test_frozen_and_skipped_wrappers_keep_their_own_state():
    def scenario(rank):
        plain = Model()
        plain.blocks[0].requires_grad_(False)
        model = FSDP(wrapped(FSDP, plain))  # the outermost owns nothing
        optimizer = adam(p for p in model.parameters() if p.requires_grad)
        train(model, optimizer, [0])
        loss(model, 1, rank).backward()
        model.blocks[1].zero_grad()
        optimizer.step()
        for given in (optimizer, FrameworkOptimizer(optimizer)):
            gathered = assert_round_trip(model, given)
            assert list(gathered["param_id_map"].values()) == [0] * 3 + [None] * 6 + [2] * 6 + [3] * 6
            assert [entry["step"] for entry in gathered["state"].values()] == [2] * 3 + [1] * 6 + [2] * 6

    on_ranks(scenario)


def saved_after_two_steps(rank, make=adam):
    model = wrapped(FSDP)
    optimizer = make(model.parameters())
    train(model, optimizer, range(2))
    return model.state_dict(), model.gather_full_optim_state_dict(optimizer)


@pytest.fixture(scope="module")
def saved():
    return on_ranks(lambda rank: {make: saved_after_two_steps(rank, make) for make in (adam, Counting)})[0]


def test_resuming_at_other_world_sizes(saved):
    def resume(group):
        model = wrapped(FSDP, Model(seed=1), process_group=group)
        optimizer = adam(model.parameters())
        model.load_state_dict(saved[adam][0])
        optimizer.load_state_dict(model.get_shard_from_optim_state_dict(saved[adam][1]))
        train(model, optimizer, range(2, 4), lambda model, step: mean_loss(model, step, range(WORLD)))
        assert_same_weights(model, trained_plainly(range(4)))

    resume(DummyProcessGroup(0, 1))
    on_ranks(lambda rank: resume(None), 2)


def test_gathered_state_that_does_not_fit_is_refused(saved):
    group = DummyProcessGroup(0, 2)
    gathered = saved[adam][1]
    resized, extended, frozen = Model(), Model(), Model()
    resized.head.bias = torch.nn.Parameter(torch.zeros(4))
    extended.extra = torch.nn.Linear(1, 1)
    frozen.blocks[0].requires_grad_(False)
    misfiled = {**gathered, "param_id_map": {i: None if w == 3 else w for i, w in gathered["param_id_map"].items()}}
    for model, state, message in (
        (FSDP(Model(), group), gathered, "divides the parameters otherwise"),
        (wrapped(FSDP, resized, process_group=group), gathered, r"head\.bias.*has shape \[11\]"),
        (wrapped(FSDP, extended, process_group=group), gathered, "for 21 parameters, and the model has 23"),
        (wrapped(FSDP, frozen, process_group=group), misfiled, "fairscale misfiles"),
        (wrapped(FSDP, process_group=group), saved[Counting][1], "disagree on 'scale'"),
        (wrapped(FSDP, process_group=group), None, "dict that rank 0 got"),
    ):
        with pytest.raises(CheckpointError, match=message):
            model.get_shard_from_optim_state_dict(state)


def test_what_cannot_be_gathered_raises_on_every_rank():
    def scenario(rank):
        model = wrapped(FSDP)
        first, *rest = model.parameters()
        stepped_alone, factored = adam(model.parameters()), adam(model.parameters())
        loss(model, 0, rank).backward()
        if rank == 1:
            stepped_alone.step()
            factored.state[first]["rows"] = torch.zeros(2)
        drifting = adam(model.parameters())
        drifting.state[first]["trust"] = 0.5 + rank
        with pytest.warns(UserWarning, match="'trust' of the outermost wrapper differs"):
            model.gather_full_optim_state_dict(drifting)
        drifting.state[first]["history"] = [first.grad]
        unflattened, mixed = (wrapped(FSDP, flatten_parameters=f, inner={"flatten_parameters": False}) for f in (0, 1))
        for wrapper, optimizer, message in (
            (model, adam([{"params": [first]}, {"params": rest}]), "more than one parameter group"),
            (model, stepped_alone, "different optimizer state"),
            (model, drifting, "a value for each element"),
            (model, factored, "a value for each element"),
            (model, adam(Model().parameters()), "not the 4 shards"),
            (unflattened, adam(unflattened.parameters()), "flatten_parameters=True"),
            (mixed, adam(mixed.parameters()), r"blocks\.0 has several parameters"),
        ):
            with pytest.raises(CheckpointError, match=message):
                wrapper.gather_full_optim_state_dict(optimizer)

    on_ranks(scenario)


def test_is_singleton_tensor():
    assert [is_singleton_tensor(x) for x in (torch.tensor(1.0), torch.ones(1), 1.0)] == [True, False, False]


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.Adam, {"fused": True}), (torch.optim.SGD, {"momentum": 0.9})]
)
def test_a_ranks_own_state_from_another_world_size_stops_the_step(kind, settings, flatten):
    def stepping(world_size):
        model = FSDP(torch.nn.Linear(4, 4), DummyProcessGroup(0, world_size), flatten_parameters=flatten)
        for shard in model.parameters():
            shard.grad = torch.ones_like(shard)
        optimizer = kind(model.parameters(), **settings)
        optimizer.step()
        return optimizer

    optimizer = stepping(1)
    optimizer.load_state_dict(stepping(1).state_dict())
    optimizer.step()
    optimizer.load_state_dict(stepping(2).state_dict())
    with pytest.raises(RuntimeError, match="saved at another world size"):
        optimizer.step()
