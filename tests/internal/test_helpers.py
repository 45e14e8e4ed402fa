"""The small helpers that frameworks import from fairscale."""

import importlib
from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.internal import containers, parallel, params, torch_version
from compat.nn import FullyShardedDataParallel, enable_wrap, wrap
from compat.nn.wrap.auto_wrap import ConfigAutoWrap
from compat.optim.utils import broadcast_object
from compat.testing import run_ranks

Pair = namedtuple("Pair", "left right")


def test_apply_to_tensors_keeps_the_containers():
    one = torch.tensor(1)
    result = containers.apply_to_tensors(int, OrderedDict(a=[one, "text"], b=Pair({"c": (one,)}, {one})))
    assert repr(result) == repr(OrderedDict(a=[1, "text"], b=Pair({"c": (1,)}, {1})))


def test_keywords_are_packed_and_unpacked():
    assert containers.pack_kwargs(1, 2, a=3) == (("a",), (1, 2, 3))
    assert containers.unpack_kwargs(("a",), (1, 2, 3)) == ((1, 2), {"a": 3})
    assert containers.unpack_kwargs((), (1, 2)) == ((1, 2), {})
    with pytest.raises(ValueError, match="keywords"):
        containers.unpack_kwargs(("a", "b"), (1,))


def test_tensors_are_split_off_and_put_back():
    tensor = torch.tensor(1)
    tensors, rest = containers.split_non_tensors((None, tensor, 3))
    assert (tensors, rest) == ((tensor,), {"is_tensor": [False, True, False], "objects": [None, 3]})
    assert containers.unpack_non_tensors(tensors, rest) == (None, tensor, 3)
    assert containers.unpack_non_tensors(*containers.split_non_tensors(tensor)) == (tensor,)
    with pytest.raises(ValueError, match="came back"):
        containers.unpack_non_tensors((), rest)
    for wrong in (set(), {"is_tensor": [], "objects": []}):
        with pytest.raises(AssertionError):
            containers.unpack_non_tensors(tensors, wrong)


def test_tensors_become_arrays_and_come_back():
    arrays = containers.to_np({"a": [torch.ones(2, requires_grad=True), "text"]})
    assert type(arrays["a"][0]) is np.ndarray and arrays["a"][1] == "text"
    assert repr(containers.from_np(arrays)) == repr({"a": [torch.ones(2), "text"]})


def test_chunks_are_padded_as_in_fairscale():
    theirs = importlib.import_module("fairscale.internal.parallel")
    for size in range(12):
        for count in (1, 3, 5):
            whole = torch.arange(size).view(1, size) + 1
            torch.testing.assert_close(parallel.chunk_and_pad(whole, count), theirs.chunk_and_pad(whole, count))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_the_gradient_norm_is_fairscales(order, dtype):
    theirs = importlib.import_module("fairscale.internal.params")
    torch.manual_seed(0)
    members = [torch.zeros(size, dtype=dtype) for size in (3, 50, 2)]
    for member in members[:2]:
        member.grad = torch.randn_like(member) * 300
    for given in (members, members[0], members[2:]):
        torch.testing.assert_close(params.calc_grad_norm(given, order), theirs.calc_grad_norm(given, order))


def test_nested_tensors_are_copied_to_a_device():
    nested = OrderedDict(a=[Pair(torch.ones(1), 2)])
    moved = params.recursive_copy_to_device(nested, non_blocking=True, device=torch.device("meta"))
    assert repr(moved) == repr({"a": [(torch.ones(1, device="meta"), 2)]})


def test_cached_groups(tmp_path):
    def on_rank(rank):
        cached, names = parallel.get_process_group_cached, parallel.ProcessGroupName
        last = cached(ranks=[1, 1])
        assert last is cached([1]) and (rank == 0 or params.get_global_rank(last, 0) == 1)
        for_gradients = cached(names.reduce_scatter)
        assert for_gradients is cached("reduce_scatter", [1, 0]) and for_gradients is not cached()
        for given in (*names, for_gradients):
            model = FullyShardedDataParallel(nn.Linear(2, 2), process_group_reduce_scatter=given)
            model(torch.ones(2)).sum().backward()
            assert model.process_group is cached(ranks=[0, 1]) and next(model.parameters()).grad.tolist() == [1] * 3
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="not yet initialized"):
            cached()
        dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2)
        count = torch.ones(1)
        dist.all_reduce(count, group=cached(names.reduce_scatter))
        assert count == 2 and cached(names.reduce_scatter) is not for_gradients

    run_ranks(on_rank, 2)


def test_a_group_is_validated_on_an_accelerator(accelerators):
    def on_rank(rank, device):
        parallel.validate_process_group(device, dist.group.WORLD)
        with mock.patch.object(dist, "all_reduce"), pytest.raises(AssertionError, match="1 of the group's 2 ranks"):
            parallel.validate_process_group(device, dist.group.WORLD)

    accelerators.run(on_rank)


def test_config_auto_wrap_shows_and_changes_the_context():
    layer = nn.Linear(2, 2)
    with enable_wrap(wrapper_cls=lambda module, size: (module, size), size=1):
        assert ConfigAutoWrap.in_autowrap_context and ConfigAutoWrap.kwargs == {"size": 1}
        ConfigAutoWrap.kwargs["size"] = 2
        assert ConfigAutoWrap.recursive_wrap(layer, lambda **_: True, module_is_root=True) == ((layer, 2), 6)
        ConfigAutoWrap.in_autowrap_context = False
        assert wrap(layer) is layer
    with ConfigAutoWrap(wrapper_cls=nn.Sequential):
        assert wrap(layer)[0] is layer
    assert (ConfigAutoWrap.in_autowrap_context, ConfigAutoWrap.wrapper_cls, ConfigAutoWrap.kwargs) == (False, None, {})


@pytest.mark.parametrize(
    ("text", "expected"), [("2.10.1+cu128", (2, 10, 1)), ("1.8.0a0fb", (1, 8, 0)), ("1.8", ()), ("nightly", ())]
)
def test_torch_version(text, expected):
    assert torch_version(text) == expected


def test_broadcast_object():
    assert run_ranks(lambda rank: broadcast_object({"x": torch.tensor(rank)}, src_rank=1), 2) == [{"x": 1}] * 2
