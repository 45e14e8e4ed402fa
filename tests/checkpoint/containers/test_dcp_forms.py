"""Every form in which torch writes a dcp folder."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from compat.checkpoint import convert, inspect, load, verify
from compat.testing import run_ranks
from tests.checkpoint.support import assert_same_bits, converted, refusal

FORMS = {
    "safetensors": (SerializationFormat.SAFETENSORS, True),
    "per rank": (SerializationFormat.TORCH_SAVE, False),
    "safetensors per rank": (SerializationFormat.SAFETENSORS, False),
}


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 2))
    model(torch.randn(4, 5))
    return model


def save_all_forms(folder, rank):
    mesh = init_device_mesh("cpu", (3,))
    placements = {"0.weight": Shard(1), "0.bias": Shard(0), "2.weight": Shard(0), "2.bias": Replicate()}
    weights = build().state_dict()
    weights |= {name: distribute_tensor(weights[name], mesh, [own]) for name, own in placements.items()}
    state = {"model": weights, "epoch": 3, "note": {"lr": [0.1, 0.2]}}
    for name, (form, use_collectives) in FORMS.items():
        writer = dcp.FileSystemWriter(folder / name, serialization_format=form, sync_files=False, thread_count=2)
        dcp.save(state, storage_writer=writer, use_collectives=use_collectives)
    optimizer = {
        "state": {"0.bias": {"momentum_buffer": torch.ones(7) * rank}},
        "param_groups": [{"lr": 1, "params": ["0.bias"]}],
    }
    differing = {
        "buffer": {"model": weights | {"1.running_mean": weights["1.running_mean"] + rank}},
        "extra": {"rng": torch.tensor([rank]), "position": rank},
        "weight": {"model": weights | {"1.weight": weights["1.weight"] + rank}},
        "moment": {"optimizer": optimizer},
        "group": {"optimizer": {"state": {}, "param_groups": [{"lr": rank, "params": ["0.bias"]}]}},
    }
    for name, own in differing.items():
        dcp.save(
            state | own, storage_writer=dcp.FileSystemWriter(folder / name, sync_files=False), use_collectives=False
        )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    run_ranks(lambda rank: save_all_forms(folder, rank), 3)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_each_form_converts_and_loads(form, saved, tmp_path):
    output, report = converted(saved / form, tmp_path)
    assert_same_bits(dict(sorted(output["model"].items())), dict(sorted(build().state_dict().items())))
    assert output["extra"] == {"epoch": 3, "note": {"lr": [0.1, 0.2]}}
    assert report.has_checksums == (form == "per rank") and not report.not_kept
    convert(saved / form, tmp_path / "dcp")
    assert verify(saved / form, tmp_path / "dcp").differences == []
    model = build().requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.zero_()
    load(saved / form, model)
    assert_same_bits(model.state_dict(), build().state_dict())


@pytest.mark.parametrize("name", ["__1.metadata", "__2_0.distcp", "*"])
def test_any_file_of_the_folder_stands_for_it(name, saved):
    assert inspect(saved / "per rank" / name).tensors == len(build().state_dict())


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("__0.metadata", "__0.metadata: does not exist"),
        ("__2.metadata", "__2.metadata: does not exist"),
        ("__1_0.distcp", "__1_0.distcp: does not exist"),
        ("__2[._]*", "the last ranks' files are missing"),
    ],
)
def test_a_missing_rank_is_named(pattern, words, saved, tmp_path):
    for path in shutil.copytree(saved / "per rank", tmp_path / "source").glob(pattern):
        path.unlink()
    assert words in refusal(tmp_path / "source", tmp_path)


def test_a_truncated_file_in_safetensors_form_is_refused(saved, tmp_path):
    file = shutil.copytree(saved / "safetensors", tmp_path / "source") / "__1_0.distcp"
    file.write_bytes(file.read_bytes()[:-1])
    assert "truncated" in refusal(tmp_path / "source", tmp_path)


@pytest.mark.parametrize(("case", "names"), [("buffer", ["model.1.running_mean"]), ("extra", ["rng", "position"])])
def test_what_may_differ_between_ranks_is_rank_0s_and_is_reported(case, names, saved, tmp_path):
    output, report = converted(saved / case, tmp_path)
    assert torch.equal(output["model"]["1.running_mean"], build()[1].running_mean)
    assert output["extra"].get("position", 0) == 0 and output["extra"].get("rng", 0) == 0
    assert all(name in report.not_kept[0] for name in names)


@pytest.mark.parametrize(("case", "name"), [("weight", "1.weight"), ("moment", "momentum_buffer"), ("group", "lr")])
def test_trained_state_that_differs_between_ranks_is_refused(case, name, saved, tmp_path):
    assert f"{name} than an earlier rank has" in refusal(saved / case, tmp_path)
