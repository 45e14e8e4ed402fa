"""The table of arguments against the signatures of the shims and of fairscale."""

import importlib
import inspect

import pytest
from compat.utils.testing import DummyProcessGroup
from torch import nn

from compat._tables import names
from compat._tables.arguments import ARGUMENTS, check_arguments
from compat._tables.fates import Fate, mapped, refused
from compat.nn import FlattenParamsWrapper, FullyShardedDataParallel, ShardedDataParallel, checkpoint_wrapper

# Each argument that a release from 0.0.1 to 0.4.12 has, and 0.4.13 lacks. They are from the releases' signatures.
DROPPED = {
    "FullyShardedDataParallel": ["offload_config", "ssd_offload"],
    "FlattenParamsWrapper": ["ssd_offload", "ssd_directory"],
    "checkpoint_wrapper": ["maintain_forward_counter"],
    "ShardedDataParallel": ["optimizer", "optimizer_params", "world_size", "buffer_size"],
    "Pipe": ["style", "group", "worker_map", "input_device", "pipelined_backward", "retain_graph", "loss_fn"],
    "AdaScale": ["patch_optimizer"],
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def target_of(prefix, owner):
    module = names.home(owner).removesuffix(".balancing")  # fairscale has those functions in the package itself
    return getattr(importlib.import_module(f"{prefix}.{module}"), owner)


def arguments_of(prefix, owner):
    target = target_of(prefix, owner)
    return [name for name, parameter in inspect.signature(target).parameters.items() if parameter.kind not in _VARIADIC]


@pytest.mark.parametrize("owner", ARGUMENTS)
def test_every_argument_of_a_shim_has_a_fate(owner):
    assert {*arguments_of("compat", owner), *DROPPED.get(owner, ())} == set(ARGUMENTS[owner])


@pytest.mark.parametrize(
    ("owner", "name"),
    [(owner, name) for owner, rows in ARGUMENTS.items() for name, row in rows.items() if row.fate is Fate.REFUSED],
)
def test_a_refused_argument_is_refused_by_the_shim_itself(owner, name):
    with pytest.raises(ValueError, match=f"{owner} does not support {name}='disk'"):
        target_of("compat", owner)(nn.Linear(2, 2), **{name: "disk"})


def test_dropped_arguments_that_ask_for_nothing_are_accepted():
    alone = DummyProcessGroup(0, 1)
    assert FullyShardedDataParallel(nn.Linear(2, 2), alone, offload_config=None, ssd_offload=False).world_size == 1
    assert FlattenParamsWrapper(nn.Linear(2, 2), None, None, False, "").flat_param.numel() == 6
    layer = nn.Linear(2, 2)
    assert checkpoint_wrapper(layer, False, True) is checkpoint_wrapper(layer, maintain_forward_counter=True) is layer


def test_other_mistakes_name_their_cause():
    with pytest.raises(TypeError, match="unexpected keyword argument 'reshard'"):
        FullyShardedDataParallel(nn.Linear(2, 2), reshard=False)
    with pytest.raises(TypeError, match=r"reshard_after_forward only up to fairscale 0\.4\.4"):
        FullyShardedDataParallel(nn.Linear(2, 2), DummyProcessGroup(0, 1), False)
    with pytest.raises(TypeError, match="positional"):
        checkpoint_wrapper(nn.Linear(2, 2), False, True, True)
    with pytest.raises(ValueError, match="Build an OSS"):
        ShardedDataParallel(module=nn.Linear(2, 2), optimizer=object, optimizer_params={}, world_size=2)


@pytest.mark.parametrize("owner", ARGUMENTS)
def test_a_shim_takes_fairscales_arguments_in_their_order(owner):
    theirs = arguments_of("fairscale", owner)
    assert arguments_of("compat", owner)[: len(theirs)] == theirs


def test_check_arguments(monkeypatch):
    rows = {"size": mapped("The size."), "disk": refused("Use memory.", unless=(None,))}
    monkeypatch.setitem(ARGUMENTS, "Example", rows)
    check_arguments("Example", size=3, disk=None)
    with pytest.raises(ValueError, match=r"Example does not support disk='ssd'\. Use memory\."):
        check_arguments("Example", disk="ssd")
    with pytest.raises(TypeError, match="'colour'"):
        check_arguments("Example", colour="red")
