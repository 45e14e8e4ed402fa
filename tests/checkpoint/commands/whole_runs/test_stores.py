"""Runs in archives and behind URLs."""

import os
import shutil
import tarfile
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from compat.checkpoint import CheckpointError, find
from compat.checkpoint.stores import driver
from tests.checkpoint.commands.whole_runs import layouts
from tests.checkpoint.commands.whole_runs.layouts import saved_at, shards
from tests.checkpoint.support import assert_matches


def pack(folder, archive, name=None):
    with tarfile.open(archive, "w") as tar:
        tar.add(folder, name or folder.name)


@pytest.fixture
def upload(monkeypatch):
    monkeypatch.setattr(driver, "_PAUSES", ())
    fs, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def put(folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            fs.pipe(f"{url}/{file.relative_to(folder)}", file.read_bytes())
        return url

    yield put
    fs.rm(url, recursive=True)


def break_reading(monkeypatch, words):
    cat_file = MemoryFileSystem.cat_file

    def failing(fs, path, *arguments, **options):
        if words in path:
            raise ConnectionResetError("the connection broke")
        return cat_file(fs, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", failing)


def test_an_archive_for_each_checkpoint(run, states):
    for step in (1, 2, 20):
        shards(run, "step_STEP/shard{}.pt", [step])
        pack(run / f"step_{step}", run / f"step_{step}.tar")
        shutil.rmtree(run / f"step_{step}")
    os.truncate(run / "step_2.tar", 5000)
    assert states("convert run -o run/{name}.pt") == {
        "step_1": "converted",
        "step_2": "damaged",
        "step_20": "converted",
    }
    for source in ("run/*.tar", "run/step_1.tar run/step_2.tar run/step_20.tar"):
        assert list(states(f"convert {source} -o run/{{name}}.pt").values()) == ["kept", "damaged", "kept"]
    assert_matches(torch.load("run/step_20.pt"), *saved_at(20)[:2])


@pytest.mark.parametrize("layout", [layouts.allennlp, layouts.dcp_folders])
def test_the_same_list_on_every_store(layout, run, listed, upload):
    def facts(source):
        return [(name, own["step"], own["size"], own["state"]) for name, own in listed(f"inspect {source}").items()]

    layout(run)
    pack(run, "run.tar", ".")
    assert facts("run") == facts("run.tar") == facts(upload(run))


def test_a_broken_connection_stops_one_checkpoint(run, states, upload, monkeypatch):
    shards(run, "step_STEP/shard{}.pt", (1, 2, 20))
    line = f"convert {(url := upload(run))} -o {url}/out/{{name}}.pt"
    with monkeypatch.context() as patch:
        break_reading(patch, "step_2/")
        assert states(line) == {"step_1": "converted", "step_2": "refused", "step_20": "converted"}
    assert states(line) == {"step_1": "kept", "step_2": "converted", "step_20": "kept"}


def test_a_broken_connection_during_the_search_is_no_damaged_file(run, upload, monkeypatch):
    layouts.allennlp(run)
    break_reading(monkeypatch, "training_state")
    with pytest.raises(CheckpointError, match="the connection broke"):
        find(upload(run))
