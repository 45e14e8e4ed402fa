"""Consolidating and loading the state of OSS."""

import copy
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam

from compat.checkpoint.layouts.oss import Parameter, partition
from compat.optim import OSS
from tests.optim.harness import (
    WORLD_SIZE,
    Net,
    Scenarios,
    assert_equal,
    assert_same_state_dict,
    assert_same_weights,
    train,
    two_groups,
)

scenario = Scenarios()


def trained(steps=2):
    """A model and its OSS, and the state dict that a plain optimizer has after the same steps."""
    model, twin = Net(), Net()
    optimizer, plain = OSS(two_groups(model), Adam, lr=0.01), Adam(two_groups(twin), lr=0.01)
    train(model, optimizer, range(steps))
    train(twin, plain, range(steps))
    return model, optimizer, plain.state_dict()


def assert_no_copy(optimizer):
    with pytest.raises(RuntimeError, match="not been consolidated"):
        optimizer.state_dict()


@scenario
def only_the_recipient_holds_a_copy(rank):
    _, optimizer, expected = trained()
    assert_no_copy(optimizer)
    optimizer.consolidate_state_dict(recipient_rank=1)
    if rank == 1:
        assert_same_state_dict(optimizer.state_dict(), expected)
    else:
        assert_no_copy(optimizer)


@scenario
def every_rank_names_itself(rank):
    _, optimizer, expected = trained()
    optimizer.consolidate_state_dict(recipient_rank=rank)
    assert_same_state_dict(optimizer.state_dict(), expected)


@scenario
def each_rank_in_turn(rank):
    _, optimizer, expected = trained()
    for recipient in range(WORLD_SIZE):
        optimizer.consolidate_state_dict(to=recipient)
    warnings.simplefilter("error")
    assert_same_state_dict(optimizer.state_dict(), expected)


@scenario
def a_change_ends_older_copies(rank):
    model, optimizer, saved = trained()
    changes = [
        lambda: train(model, optimizer, [2]),
        lambda: optimizer.load_state_dict(saved),
        lambda: rank == 2 and optimizer.optim.step(),
    ]
    for change in changes:
        optimizer.consolidate_state_dict(-1)
        change()
        optimizer.consolidate_state_dict(0)
        if rank:
            assert_no_copy(optimizer)


@scenario
def a_stale_copy_is_of_one_step_and_warns(rank):
    model, optimizer, expected = trained()
    optimizer.consolidate_state_dict(-1)
    optimizer.state_dict()["state"][0].clear()
    optimizer.param_groups[0]["lr"] = 0.5
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5
    train(model, optimizer, [2])
    with pytest.warns(UserWarning, match="stale"):
        assert_same_state_dict(optimizer.state_dict(), expected)
    assert optimizer.param_groups[0]["lr"] == 0.5


@scenario
def a_mistake_on_one_rank_raises_on_all(rank):
    _, optimizer, _ = trained()
    with pytest.raises(ValueError, match="Rank 1 passed recipient_rank=3"):
        optimizer.consolidate_state_dict(3 if rank == 1 else 0)
    with pytest.raises(RuntimeError, match="different parameters"):
        OSS(nn.Linear(2, 2 + rank).parameters()).consolidate_state_dict()


@scenario
def tensors_are_not_pickled(rank):
    parameters = [nn.Parameter(torch.ones(size)) for size in (300_000, 50_000, 40_000, 30_000)]
    optimizer = OSS(parameters, momentum=0.9)
    sum(p.sum() for p in parameters).backward()
    optimizer.step()
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather:
        state = optimizer.state_dict(all_ranks=True)["state"]
    assert len(pickle.dumps(gather.call_args.args[1])) < 2000
    assert_equal([entry["momentum_buffer"] for entry in state.values()], [p.grad for p in parameters])


def old_generations(model, saved, world_size):
    """What fairscale 0.0.1, 0.0.2 and 0.1.4 would have saved: ranks apart, ids local, and steps as integers."""
    owners = partition([[Parameter(p.shape) for p in group["params"]] for group in two_groups(model)], world_size)
    ranks = []
    for rank in range(world_size):
        state, groups = {}, []
        for group, group_owners in zip(saved["param_groups"], owners, strict=True):
            owned = [
                saved["state"][key] for key, owner in zip(group["params"], group_owners, strict=True) if owner == rank
            ]
            ids = list(range(len(state), len(state) + len(owned)))
            state.update({key: {**entry, "step": int(entry["step"])} for key, entry in zip(ids, owned, strict=True)})
            groups.append({key: group[key] for key in ("lr", "betas", "eps", "weight_decay")} | {"params": ids})
        ranks.append({"state": state, "param_groups": groups})
    without_empty_groups, all_groups = [], []
    for share in ranks:
        filled_groups = [group for group in share["param_groups"] if group["params"]]
        without_empty_groups.append({**share, "param_groups": filled_groups})
        all_groups += share["param_groups"]
    yield {"states": without_empty_groups}
    yield {"state": ranks}
    yield {
        "state": [share["state"] for share in ranks],
        "param_groups": all_groups,
        "partition": [(2 * rank, 2 * rank + 2) for rank in range(world_size)],
        "local_state_dict": False,
    }


@scenario
def loads_every_generation_at_any_world_size(rank):
    start, _, saved = trained()
    end, _, expected = trained(3)
    by_name = {
        "state": {f"p{key}": entry for key, entry in saved["state"].items()},
        "param_groups": [{**g, "params": [f"p{key}" for key in g["params"]]} for g in saved["param_groups"]],
    }
    for file in (saved, by_name, *old_generations(start, saved, 2), *old_generations(start, saved, 5)):
        model, before = copy.deepcopy(start), repr(file)
        optimizer = OSS(two_groups(model), Adam, lr=1e6)
        optimizer.load_state_dict(file)
        train(model, optimizer, [2])
        assert_same_weights(model, end)
        assert_same_state_dict(optimizer.state_dict(all_ranks=True), expected)
        assert repr(file) == before
        assert not optimizer.state


@scenario
def refuses_what_does_not_fit_and_changes_nothing(rank):
    model, optimizer, saved = trained()
    swapped = {**saved, "state": {**saved["state"], 0: saved["state"][1], 1: saved["state"][0]}}
    other_model = next(old_generations(model, saved, 2))
    other_model["states"].reverse()
    for file, words in (
        ({}, "not an optimizer's state dict"),
        (optimizer.optim.state_dict(), "one rank's own state"),
        (swapped, "Parameter 0 has the shape"),
        ({**saved, "state": {99: saved["state"][0]}}, "parameter 99"),
        ({**saved, "param_id_map": {}}, "gathered by FSDP"),
        (other_model, "does not fit"),
    ):
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(file)
    assert_same_state_dict(optimizer.state_dict(all_ranks=True), saved)
    named = list(model.named_parameters())
    with pytest.raises(ValueError, match="another order"):
        OSS(named).load_state_dict(SGD(named[::-1]).state_dict())


class Unusual(SGD):
    """State that torch's loading would cast or garble, and state that belongs to no parameter."""

    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {
                "rows": torch.full(parameter.shape[:1], 1 + 2**-20),
                "history": [torch.tensor([3, 4]), torch.tensor(True)],
                "kind": "factored",
            }


@scenario
def unusual_state_survives(rank):
    parameters = [nn.Parameter(torch.ones(3, 3, dtype=torch.float16)) for _ in range(4)]
    optimizer, resumed = OSS(parameters, Unusual), OSS(parameters, Unusual)
    optimizer.step()
    resumed.load_state_dict(optimizer.state_dict(all_ranks=True))
    assert resumed.optim.state["steps"] == 1
    for parameter in resumed.optim.param_groups[0]["params"]:
        actual, expected = resumed.optim.state[parameter], optimizer.optim.state[parameter]
        assert actual["kind"] == "factored"
        assert_equal([actual["rows"], actual["history"]], [expected["rows"], expected["history"]])
    optimizer.optim.state["steps"] = rank
    with pytest.warns(UserWarning, match="'steps' differs between ranks"):
        assert "steps" not in optimizer.state_dict(all_ranks=True)["state"]


@scenario
def state_dict_hooks_run(rank):
    _, optimizer, saved = trained()
    calls = []
    optimizer.register_state_dict_post_hook(lambda _, state_dict: calls.append(len(state_dict["state"])))
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict({"wrapped": optimizer.state_dict(all_ranks=True)})
    assert calls == [len(saved["state"]), "loaded"]


@scenario
def frameworks_free_the_copy_under_fairscales_name(rank):
    model = Net()
    optimizer = OSS(model.parameters(), Adam)
    train(model, optimizer, range(1))
    for free in (lambda: setattr(optimizer, "_all_states", []), lambda: optimizer._all_states.clear()):
        optimizer.consolidate_state_dict(-1)
        moments = [weakref.ref(entry["exp_avg"]) for entry in optimizer.state_dict()["state"].values()]
        assert optimizer._all_states and all(moment() is not None for moment in moments)
        free()
        assert not optimizer._all_states and all(moment() is None for moment in moments)
        with pytest.raises(RuntimeError, match="not been consolidated"):
            optimizer.state_dict()


@scenario
def a_ranks_own_state_from_another_world_size_is_refused(rank):
    alone = [dist.new_group([other]) for other in range(WORLD_SIZE)][rank]
    model = Net()
    smaller_world, optimizer = OSS(model.parameters(), Adam, alone), OSS(model.parameters(), Adam)
    train(model, smaller_world, range(1))
    train(model, optimizer, range(1))
    share = optimizer.optim.state_dict()
    optimizer.optim.load_state_dict(share)
    other_shapes = {**share, "state": {0: {**share["state"][0], "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}}}
    for saved in (smaller_world.optim.state_dict(), other_shapes):
        with pytest.raises(ValueError, match="another world size"):
            optimizer.optim.load_state_dict(saved)


@pytest.mark.parametrize("name", scenario.functions)
def test_oss_state(name):
    scenario.check(name)
