"""After any accident the destination is the old checkpoint or the whole new one."""

import os
import resource
import signal

import pytest
import torch

from compat.checkpoint import DestinationError, load, save
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs import readback, writer
from compat.checkpoint.outputs.destination import claim_of
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.stores import locate, stage_for
from compat.checkpoint.stores.local_stage import LocalStage
from compat.testing import RankError, run_ranks
from tests.checkpoint.live.harness import assert_same, net, target, trained

# After which step the accident happens, and whether the new checkpoint is then in place.
MOMENTS = [
    ("saved", LocalStage, "prepare", False),
    ("saved", writer, "write_files", False),
    ("saved", readback, "require_as_planned", False),
    ("saved", LocalStage, "commit", True),
    ("saved.pt", writer, "_write_frames", False),
    ("saved.pt", writer, "sync_files", False),
    ("saved.pt", LocalStage, "commit", True),
    ("saved.safetensors", writer, "write_blocks", False),
]


def signal_after(monkeypatch, owner, name, number):
    real = getattr(owner, name)

    def step(*arguments):
        result = real(*arguments)
        signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, step)


def assert_holds(path, seed):
    load(path, model := net(50))
    assert_same(model.state_dict(), net(seed).state_dict())


@pytest.mark.parametrize(("name", "owner", "step", "is_new"), MOMENTS)
def test_a_kill(tmp_path, monkeypatch, name, owner, step, is_new):
    def work(rank):
        if rank == 0:  # it owns the stage, which then stays behind
            signal_after(monkeypatch, owner, step, signal.SIGKILL)
        save(tmp_path / name, target("shim", seed=1)[0])

    save(tmp_path / name, net(0))
    with pytest.raises(RankError, match=r"died|lost contact"):
        run_ranks(work, 2)
    assert_holds(tmp_path / name, seed=int(is_new))
    assert len(list(tmp_path.rglob("*.partial"))) == 1
    save(tmp_path / name, net(2))
    assert_holds(tmp_path / name, seed=2)
    assert os.listdir(tmp_path) == [name] and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("moments", [MOMENTS[1::5], pytest.param(MOMENTS, marks=pytest.mark.slow)])
def test_ctrl_c_on_one_rank(tmp_path, moments):
    def work(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (old, _), (new, _) = target("shim", seed=0), target("shim", seed=1)
        for index, (name, owner, step, is_new) in enumerate(moments):
            path = tmp_path / str(index) / name
            save(path, old)
            with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
                if rank == (step == "write_files"):
                    signal_after(monkeypatch, owner, step, signal.SIGINT)
                save(path, new)
            assert_holds(path, seed=int(is_new))

    run_ranks(work, 2)
    assert [path.name for path in sorted(tmp_path.glob("*/*"))] == [name for name, *_ in moments]


def test_a_full_disk_under_one_rank(tmp_path):
    names = ["saved", "saved.pt", "saved.safetensors"]
    for name in names:
        save(tmp_path / name, net(0))

    def work(rank):
        model, _ = target("shim", seed=1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name in names:
            for unlucky, room in ((0, 100), (1, 100), (0, 1000)):
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if rank == unlucky else limits)
                try:
                    with pytest.raises(DestinationError, match=f"{name}: .*the disk is full"):
                        save(tmp_path / name, model)
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(DestinationError, match="the same destination"):
            save(tmp_path / f"rank{rank}.pt", model)

    run_ranks(work, 2)
    assert sorted(os.listdir(tmp_path)) == names
    for name in names:
        assert_holds(tmp_path / name, seed=0)


def test_a_file_that_did_not_arrive_is_noticed(tmp_path, monkeypatch):
    def lose_data(files, stage, advance):
        checksums = real(files, stage, advance)
        os.truncate((stage.folder / files[0].name).path, 100)
        return checksums

    save(tmp_path / "saved", net(0))
    real = writer.write_files
    monkeypatch.setattr(writer, "write_files", lose_data)
    with pytest.raises(DestinationError, match="does not read back"):
        save(tmp_path / "saved", net(1))
    assert_holds(tmp_path / "saved", seed=0)


def test_only_a_checkpoint_is_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DestinationError, match="more than a checkpoint"):
        save(tmp_path, net(), format="pt")
    with (
        stage_for(claim_of(Output.choose(locate(tmp_path / "busy"), Writing()))),
        pytest.raises(DestinationError, match="another run"),
    ):
        save(tmp_path / "busy", net())
    save(tmp_path / "last.pt", *trained(1))
    load(tmp_path / "last.pt", model := net(1))
    save(tmp_path / "last.pt", model)
    assert set(torch.load(tmp_path / "last.pt")) == {"model", "extra"}
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "notes.txt"]
