"""A destination's name means what the user meant, and writing there costs no source and no other run its output."""

import errno
import fcntl
import os

import pytest
import torch
from torch import nn

from compat.checkpoint import CheckpointError, DestinationError, convert, load, save
from compat.checkpoint.outputs import readback
from tests.checkpoint import support
from tests.checkpoint.support import assert_same_bits, refusal, save_all, snapshot


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(nn.Linear(2, 2).state_dict(), "source.pt")
    return tmp_path / "source.pt"


MISLEADING = ["gguf", "Q4_K.GGUF", "onnx", "safetensor", "safetenors", "saftensor", "safe_tensors", "safetesnors"]


@pytest.mark.parametrize("suffix", MISLEADING)
def test_a_suffix_that_promises_another_format(suffix, source, tmp_path):
    name = f"model.{suffix}"
    assert "format=" in refusal(source, tmp_path, name)
    with pytest.raises(CheckpointError, match="not a format of ours"):
        save(name, nn.Linear(2, 2))
    assert os.listdir() == ["source.pt"]
    assert convert(source, name, format="safetensors").format == "safetensors"


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "dcp") for name in ("llama-3.1", "a.gguf.d", "model.tensors", "last.npz", "safetensors", "a:b")),
        *[("a.onnx/last", "dcp"), ("model.SafeTensors", "safetensors"), ("a.gguf.pt", "pt"), ("12:30/a.bin", "pt")],
    ],
)
def test_every_other_name_keeps_its_meaning(name, format, source):
    report = convert(source, name)
    assert (report.format, report.notices) == (format, []) and os.path.exists(name)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.00.pth", "diffusion_pytorch_model.fp16.bin"])
def test_a_name_that_another_loader_opens_gets_the_state_dict(name, source):
    for folder, options in (("a", {}), ("b", {"bare": True}), ("c", {"keep_layout": True})):
        convert(source, f"{folder}/{name}", **options)
        assert_same_bits(torch.load(f"{folder}/{name}"), torch.load(source))
    save(f"d/{name}", layer := nn.Linear(2, 2))
    assert_same_bits(torch.load(f"d/{name}"), layer.state_dict())
    with pytest.raises(CheckpointError, match="no place for the optimizer"):
        save(f"d/{name}", layer, torch.optim.SGD(layer.parameters()))
    torch.save({"model": layer.state_dict(), "epoch": 1}, "wrapped.pt")
    with pytest.raises(CheckpointError, match="would load nothing"):
        convert("wrapped.pt", f"e/{name}", keep_layout=True)


@pytest.mark.parametrize("url", ["nosuchstore://bucket/last", "nosuchstore:/bucket/last.pt", "NoSuchStore://a/b.pt"])
def test_a_url_that_nothing_serves_is_no_local_folder(url, source):
    for call in (lambda: convert(source, url), lambda: save(url, nn.Linear(2, 2)), lambda: load(url, nn.Linear(2, 2))):
        with pytest.raises(CheckpointError, match=r"(?i)nosuchstore"):
            call()
    assert os.listdir() == ["source.pt"]


@pytest.mark.parametrize("spelling", ["link/shard1.pt", "link", "run/../run/shard0.pt", "file_link.pt", ".", "run/."])
def test_a_source_under_a_second_spelling_is_not_replaced(spelling, source, tmp_path):
    paths = save_all(tmp_path / "run", support.language_ranks(2)[2])
    os.symlink("run", "link")
    os.symlink("run/shard1.pt", "file_link.pt")
    before = snapshot(tmp_path)
    for named in (paths[0], paths[0].parent):
        with pytest.raises(DestinationError):
            convert(named, spelling, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
def test_a_part_that_compat_wrote_is_not_taken_for_an_earlier_output(suffix, tmp_path):
    paths = [tmp_path / f"run/consolidated.{number:02}.{suffix}" for number in range(2)]
    for path in paths:
        save(path, nn.Linear(2, 2, bias=False))
    for named in (paths[0], paths[0].parent):
        message = refusal(named, tmp_path, paths[1], overwrite=True, tensor_parallel={"weight": 0})
        assert "would replace the source" in message


@pytest.mark.parametrize("name", ["last.pt", "last", "last.safetensors"])
def test_two_runs_without_locks_each_commit_a_whole_output(name, source, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    models, read_back, reports = [nn.Linear(2, 2), nn.Linear(2, 2)], readback.require_as_planned, []
    torch.save(models[1].state_dict(), source)

    def let_a_second_run_pass(*arguments):
        monkeypatch.setattr(readback, "require_as_planned", read_back)
        reports.append(convert(source, name, overwrite=True))
        assert_holds(models[1])
        read_back(*arguments)

    def assert_holds(model):
        load(name, fresh := nn.Linear(2, 2))
        assert_same_bits(fresh.state_dict(), model.state_dict())

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(readback, "require_as_planned", let_a_second_run_pass)
    save(name, models[0])
    assert_holds(models[0])
    assert "Another run" in reports[0].notices[0]
    assert sorted(os.listdir()) == [name, "source.pt"]
