"""Values come back with their types, and a cast never destroys one."""

import logging

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from compat.checkpoint import CheckpointError, FairscaleReader, convert, load, save, verify
from compat.testing import run_ranks
from tests.checkpoint.support import assert_same_bits, converted, refusal, trained


class CountingAdam(torch.optim.Optimizer):
    """Adam as frameworks wrote it for themselves: its step is an int, and its bias correction a double."""

    def __init__(self, parameters):
        super().__init__(
            parameters, {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
        )

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            mean = state.setdefault("exp_avg", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.1)
            square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter)).lerp_(parameter.grad**2, 0.001)
            size = self.param_groups[0]["lr"] * (1 - 0.999 ** state["step"]) ** 0.5 / (1 - 0.9 ** state["step"])
            parameter -= size * mean / (square.sqrt() + 1e-8)


def build(kind=CountingAdam, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    return model, kind(model.parameters(), **settings)


def save_with_torch(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def load_with_dcp(model, optimizer, **source):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, no_dist=True, **source)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


@pytest.mark.parametrize("way", ["load", "load of pt", "reader", "dcp", "dcp of pt"])
def test_an_optimizer_that_counts_in_ints_continues_exactly(way, tmp_path):
    old = trained(*build(), steps=3)
    source, new = save_with_torch(tmp_path / "old.pt", *old), build()
    if way.endswith("of pt"):
        convert(source, source := tmp_path / "converted.pt")
        assert torch.load(source)["optimizer"]["state"][0]["step"].dtype == torch.float32
    if way.startswith("load"):
        load(source, *new)
    elif way == "reader":
        load_with_dcp(*new, storage_reader=FairscaleReader(source, model=build))
    else:
        convert(source, tmp_path / "dcp", model=build)
        load_with_dcp(*new, checkpoint_id=tmp_path / "dcp")
    assert [state["step"] for state in new[1].state.values() if type(state["step"]) is int] == [3] * 4
    assert_same_bits(trained(*new, seed=1)[0].state_dict(), trained(*old, seed=1)[0].state_dict())


def test_a_step_gets_the_type_that_the_live_optimizer_shows(tmp_path):
    load(save_with_torch(tmp_path / "int.pt", *trained(*build())), *(adam := build(torch.optim.Adam)))
    assert {state["step"].dtype for state in adam[1].state.values()} == {torch.float32}
    load(save_with_torch(tmp_path / "tensor.pt", *adam), *(counting := trained(*build(), steps=1)))
    assert [repr(state["step"]) for state in counting[1].state.values()] == ["2"] * 4


def test_the_reader_names_what_torch_drops_and_keeps_the_live_kernels(tmp_path, caplog):
    model, optimizer = trained(*build(torch.optim.Adam, foreach=True, weight_decay=0.1))
    optimizer.param_groups[0]["initial_lr"] = 0.5
    del optimizer.param_groups[0]["decoupled_weight_decay"]
    source = save_with_torch(tmp_path / "old.pt", model, optimizer)
    model, optimizer = build(torch.optim.Adam, foreach=False, decoupled_weight_decay=True)
    model[0].requires_grad_(False)
    load_with_dcp(model, optimizer, storage_reader=FairscaleReader(source, model=lambda: build()[0]))
    assert "state of 0.weight, 0.bias," in caplog.text and "settings initial_lr." in caplog.text
    group = optimizer.param_groups[0]
    assert (group["foreach"], group["decoupled_weight_decay"], group["weight_decay"]) == (False, True, 0.1)


def test_dcp_does_not_guess_the_decay_of_state_that_goes_into_zero(tmp_path):
    model, optimizer = trained(*build(torch.optim.AdamW))
    del optimizer.param_groups[0]["decoupled_weight_decay"]
    source = save_with_torch(tmp_path / "old.pt", model, optimizer)
    assert "Adam's or AdamW's" in refusal(source, tmp_path, "dcp", model=lambda: build()[0])
    convert(source, tmp_path / "dcp", model=lambda: build(torch.optim.AdamW))
    assert converted(tmp_path / "dcp", tmp_path)[0]["optimizer"]["param_groups"][0]["decoupled_weight_decay"] is True


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        (torch.tensor([1.0, 1e5]), "float16", "too large for float16"),
        (torch.tensor([float("nan"), float("inf"), -1e5]), "float16", "too large for float16"),
        (torch.tensor([1e300], dtype=torch.float64), "float32", "too large for float32"),
        (torch.tensor([1e5], dtype=torch.bfloat16), "float16", "too large for float16"),
        (torch.tensor([2.0**100]).to(torch.float8_e8m0fnu), "float16", "too large for float16"),
        (torch.full([5000], 1e-9), "float16", "too small for float16"),
        (torch.cat([torch.zeros(2**21), torch.tensor([1e-9])]), "float16", "too small for float16"),
    ],
)
def test_a_cast_that_destroys_values_is_refused(values, dtype, words, tmp_path):
    torch.save({"matrix": torch.ones(2, 2), "a.weight": values}, tmp_path / "source.pt")
    assert "a.weight" in (message := refusal(tmp_path / "source.pt", tmp_path, dtype=dtype)) and words in message


def test_rounding_and_infinities_pass_a_cast(tmp_path):
    late = torch.cat([torch.full([5000], 1e-9), torch.ones(1)])
    weights = {"a.weight": torch.tensor([[1e-12, 65500.0, float("-inf")]]), "zeros": torch.zeros(3), "late": late}
    torch.save(weights, tmp_path / "source.pt")
    output, _ = converted(tmp_path / "source.pt", tmp_path, dtype="float16")
    assert_same_bits(output["model"], {name: tensor.half() for name, tensor in weights.items()})


def test_load_refuses_an_overflow_before_it_changes_the_model(tmp_path):
    model = build()[0]
    torch.save(model.state_dict() | {"0.bias": torch.ones(4), "1.bias": torch.tensor([1.0, 1e6])}, tmp_path / "old.pt")
    with pytest.raises(CheckpointError, match=r"1\.bias has values that are too large"):
        load(tmp_path / "old.pt", model, dtype="float16")
    assert_same_bits(model.state_dict(), build()[0].state_dict())


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_the_newer_dtypes_of_safetensors(name, tmp_path):
    weights = {"a.weight": torch.arange(48, dtype=torch.uint8).reshape(3, 16).view(getattr(torch, name))}
    safetensors.torch.save_file(weights, tmp_path / "source.safetensors")
    convert(tmp_path / "source.safetensors", tmp_path / "out.pt")
    convert(tmp_path / "out.pt", tmp_path / "out.safetensors")
    assert_same_bits(torch.load(tmp_path / "out.pt")["model"], weights)
    assert_same_bits(safetensors.torch.load_file(tmp_path / "out.safetensors"), weights)


def extra_of(rank):
    return {"step": 7, "position": 1000 + rank, "rng": torch.full([3], rank), f"only on {rank}": [rank]}


def assert_same_extra(got, want):
    assert got.keys() == want.keys() and all(repr(got[key]) == repr(value) for key, value in want.items())


def test_each_rank_gets_its_own_extra_back(tmp_path, caplog):
    def work(rank):
        notices = []
        logging.getLogger("compat.checkpoint").addFilter(lambda record: notices.append(record.getMessage()))
        model = nn.parallel.DistributedDataParallel(build()[0])
        for name in ("last", "last.pt"):
            save(tmp_path / name, model, extra=None if rank == 1 else extra_of(rank))
            if rank == 0:
                convert(tmp_path / name, tmp_path / f"converted-{name}")
            dist.barrier()
            for source in (name, f"converted-{name}"):
                for target in (model, model.module):
                    assert_same_extra(load(tmp_path / source, target), extra_of(0 if rank == 1 else rank))
        dcp.load(read := {"extra": None}, storage_reader=FairscaleReader(tmp_path / "last"))
        assert_same_extra(read["extra"], extra_of(0 if rank == 1 else rank))
        save(tmp_path / "alike.pt", model, extra=extra_of(0))
        return notices

    assert run_ranks(work, 3) == [[], [], []]
    assert set(torch.load(tmp_path / "alike.pt")) == {"model", "extra"}
    assert_same_extra(torch.load(tmp_path / "last.pt")["extra"], extra_of(0))
    dcp.load(stock := {"extra": None}, checkpoint_id=tmp_path / "last", no_dist=True)
    assert_same_extra(stock["extra"], extra_of(0))
    assert_same_extra(load(tmp_path / "last", build()[0]), extra_of(0))
    assert "all get the first one's" in caplog.text
    assert verify(tmp_path / "last", tmp_path / "last.pt")


def test_fairseqs_placeholder_stops_no_cast(tmp_path):
    torch.save(
        {"fc.weight": torch.ones(2, 2), "positions._float_tensor": torch.tensor([9.7e-39])}, tmp_path / "last.pt"
    )
    assert convert(tmp_path / "last.pt", tmp_path / "half.pt", dtype="float16").dtypes == {"float16": 2}
