"""What the three formats hold, as their own stock readers see it."""

import json
import os
import pickle
import stat
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict

from compat.checkpoint import convert, inspect, verify
from compat.checkpoint.layouts import algorithms
from compat.checkpoint.outputs import archive, writer
from compat.checkpoint.outputs import dcp as dcp_output
from compat.checkpoint.tensors.dtypes import DTYPES
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:ComplexHalf")
OUTPUTS = {"out.pt": {}, "out.safetensors": {}, "dcp": {}, "sharded": {"max_shard_size": "1KB"}}


@pytest.fixture
def run(tmp_path):
    model, optimizer, ranks = support.language_ranks()
    save_all(tmp_path / "source", [{**saved, "epoch": 3, "rng": {0: torch.arange(3)}} for saved in ranks])
    return model, optimizer, tmp_path / "source"


def test_every_dtype_keeps_its_bits(tmp_path):
    noise = torch.randint(256, (5, 16), dtype=torch.uint8)
    weights = {f"{name}.weight": noise.clone().view(dtype.torch) for name, dtype in DTYPES.items()}
    weights |= {"bool.weight": noise > 99, "empty.weight": torch.ones(0, 3), "scalar.weight": torch.tensor(-0.0)}
    torch.save(weights, tmp_path / "all.pt")
    assert_same_bits(converted(tmp_path / "all.pt", tmp_path)[0]["model"], weights)
    convert(tmp_path / "all.pt", tmp_path / "dcp")
    state = {"model": {name: torch.empty_like(tensor) for name, tensor in weights.items()}}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert_same_bits(state["model"], weights)

    assert "safetensors cannot hold" in refusal(tmp_path / "all.pt", tmp_path, "all.safetensors")
    weights = {name: t for name, t in weights.items() if DTYPES[str(t.dtype).removeprefix("torch.")].safetensors}
    torch.save(weights, tmp_path / "all.pt")
    convert(tmp_path / "all.pt", tmp_path / "all.safetensors")
    assert_same_bits(load_file(tmp_path / "all.safetensors"), weights)


@pytest.mark.parametrize("zip64", [False, True])
def test_pt_has_checksums_and_shared_ties_and_can_be_mapped(zip64, run, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 64)
    if zip64:
        monkeypatch.setattr(archive, "_ZIP64_FROM", 100)
    convert(run[2], tmp_path / "out.pt")
    with zipfile.ZipFile(tmp_path / "out.pt") as opened:
        assert opened.testzip() is None
    output = torch.load(tmp_path / "out.pt", mmap=True)
    assert_matches(output, *run[:2])
    assert output["model"]["head.weight"].data_ptr() == output["model"]["embed.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in output["model"].values())
    assert output["model"]._metadata == run[0].state_dict()._metadata


def test_safetensors_in_several_files(run, tmp_path):
    convert(run[2], tmp_path / "out", max_shard_size="1KB")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    files = sorted((tmp_path / "out").glob("*.safetensors"))
    assert [file.name for file in files] == [
        f"model-0000{n}-of-0000{len(files)}.safetensors" for n in range(1, len(files) + 1)
    ]
    shards = {file.name: load_file(file) for file in files}
    assert_same_bits({name: shards[file][name] for name, file in index["weight_map"].items()}, run[0].state_dict())
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(files) > 2 and max(sizes) <= 1000 and index["metadata"]["total_size"] == sum(sizes)
    assert safe_open(files[0], "pt").metadata() == {"format": "pt"}


def test_dcp_has_chunks_and_extra_and_does_not_need_compat(run, tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_output, "CHUNK_BYTES", 16)
    convert(run[2], tmp_path / "dcp")
    metadata = (tmp_path / "dcp/.metadata").read_bytes()
    assert b"compat" not in metadata and os.fsencode(tmp_path) not in metadata
    assert len(pickle.loads(metadata).state_dict_metadata["model.embed.weight"].chunks) == 46
    model = models.Language()
    weights, state = get_state_dict(model, torch.optim.AdamW(model.named_parameters()))
    loaded = {"model": weights, "optimizer": state, "extra": None}
    loaded["optimizer"]["param_groups"][0].pop("initial_lr", None)
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_matches(loaded, *run[:2])
    assert loaded["extra"]["epoch"] == 3 and loaded["extra"]["rng"][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_dcp_gives_old_groups_the_keys_of_todays_torch(name):
    today = getattr(torch.optim, name)([torch.nn.Parameter(torch.ones(1))]).defaults
    later = ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")
    added = algorithms.algorithm_of({key: today[key] for key in today if key not in later}).later_keys
    assert {key: added[key] for key in later[:-1] if key in today} == {
        key: today[key] for key in later[:-1] if key in today
    }
    assert later[-1] not in today or added[later[-1]] is False


def test_decoupled_weight_decay_comes_from_the_model_and_never_goes_into_pt(tmp_path):
    model, optimizer, ranks = support.language_ranks()
    for saved in ranks:
        del saved["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    source = save_all(tmp_path, ranks)

    def written(**options):
        report = convert(source, tmp_path / "dcp", overwrite=True, **options)
        return converted(tmp_path / "dcp", tmp_path)[0]["optimizer"]["param_groups"][0]["decoupled_weight_decay"], len(
            report.notices
        )

    assert written() == (False, 1)
    assert written(model=(model, optimizer)) == (True, 0)
    assert "decoupled_weight_decay" not in converted(source, tmp_path)[0]["optimizer"]["param_groups"][0]


@pytest.mark.parametrize(("name", "settings"), [("NAdam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.1})])
def test_dcp_makes_up_no_state_that_would_change_the_training(name, settings, tmp_path):
    model = models.Language()
    model.layers[1].requires_grad_(False)
    model, optimizer = trained(model, getattr(torch.optim, name)(model.parameters(), **settings))
    source = save_all(tmp_path, [support.fsdp_rank(model, optimizer, support.LAYERS, rank, 2) for rank in range(2)])
    assert "Convert to pt" in refusal(source, tmp_path, "dcp")
    convert(source, tmp_path / "dcp", model=model)
    assert_matches(converted(tmp_path / "dcp", tmp_path)[0], model, optimizer)


def test_dtype_casts_floating_point_weights_and_nothing_else(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model, optimizer = trained(model)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "source.pt")
    output, report = converted(tmp_path / "source.pt", tmp_path, dtype="fp16")
    assert_matches(output, model.half(), optimizer)
    assert report.notices == []


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_follow_the_umask_and_are_sources_too(name, run, tmp_path):
    previous = os.umask(0o027)
    try:
        convert(run[2], tmp_path / name, **OUTPUTS[name])
    finally:
        os.umask(previous)
    for path in (tmp_path / name, *(tmp_path / name).glob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640)
    assert not inspect(tmp_path / name).needs_conversion
    output, _ = converted(tmp_path / name, tmp_path)
    has_everything = name in ("out.pt", "dcp")
    assert_matches(output, run[0], run[1] if has_everything else None)
    assert output["extra"].keys() == ({"epoch", "rng"} if has_everything else set())


def test_a_folder_that_stock_dcp_wrote_is_a_source(tmp_path):
    model, optimizer = support.language()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}, "step": 2}, checkpoint_id=tmp_path / "dcp")
    output, _ = converted(tmp_path / "dcp", tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"] == {"step": 2}


@pytest.mark.parametrize("name", OUTPUTS)
def test_verify_finds_a_changed_value(name, run, tmp_path):
    convert(run[2], tmp_path / name, **OUTPUTS[name])
    assert verify(run[2], tmp_path / name)
    saved = torch.load(run[2] / "shard1.pt")
    saved["model"]["layers.1.flat_param_0"][0] += 0.5
    saved["optimizer"]["state"][0]["exp_avg"][0] += 2
    torch.save(saved, run[2] / "shard1.pt")
    expected = ["model.layers.1.up.weight differs, by up to 0.5"]
    expected += ["optimizer.state.embed.weight.exp_avg differs, by up to 2"] * (name in ("out.pt", "dcp"))
    assert verify(run[2], tmp_path / name).differences == expected


def test_verify_needs_the_options_of_the_conversion(run, tmp_path):
    convert(run[2], tmp_path / "out.pt", weights_only=True, dtype=torch.bfloat16)
    assert verify(run[2], tmp_path / "out.pt", weights_only=True, dtype="bf16")
    assert verify(run[2], tmp_path / "out.pt", dtype="bf16").differences == ["optimizer is missing"]
    assert "is bfloat16[6], not float32[6]" in verify(run[2], tmp_path / "out.pt", weights_only=True).differences[0]


def test_dcp_keeps_integer_keys_and_empty_dicts(tmp_path):
    state = {"counts": {1: torch.arange(3), 2: {}}, "none": {}}
    torch.save({"weight": torch.ones(2, 2), "_extra_state": state}, tmp_path / "model.pt")
    convert(tmp_path / "model.pt", tmp_path / "dcp")
    assert verify(tmp_path / "model.pt", tmp_path / "dcp").differences == []
    kept = converted(tmp_path / "dcp", tmp_path)[0]["model"]["_extra_state"]
    assert kept["counts"].pop(1).tolist() == [0, 1, 2]
    assert kept == {"counts": {2: {}}, "none": {}}
