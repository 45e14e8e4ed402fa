"""Limits on input: above real use, and stated in the guide."""

import os
import pickle

import pytest
import torch

from compat.checkpoint import CheckpointError, convert, inspect, verify
from compat.checkpoint.policy import limits
from tests.benchmarks.scale import inputs
from tests.checkpoint.support import refusal


@pytest.fixture
def folder(tmp_path):
    """It has 150 chunks."""
    (tmp_path / "source").mkdir()
    inputs.dcp_folder(tmp_path / "source", 6, 8)
    return tmp_path / "source"


def test_chunks_do_not_count_towards_the_limits_of_other_files(folder, tmp_path, monkeypatch):
    for limit, value in {"PICKLE_INSTRUCTIONS": 1000, "PICKLE_CONTAINERS": 200, "PICKLE_BYTES": 2000}.items():
        monkeypatch.setattr(limits, limit, value)
    convert(folder, tmp_path / "dcp")
    assert verify(folder, tmp_path / "dcp").differences == []


def test_llama_70b_with_adam_from_1024_ranks_is_within_the_limits(tmp_path):
    """A real save repeats the item's name for each chunk."""
    inputs.dcp_folder(tmp_path, 1, 64)
    chunks, name = 723 * 3 * 1024, "optimizer.state.model.layers.79.post_attention_layernorm.weight.exp_avg_sq"
    assert 2 * chunks < limits.DCP_CHUNKS
    assert 2 * chunks * ((tmp_path / ".metadata").stat().st_size / (3 * 64) + len(name)) < limits.DCP_METADATA_BYTES


def test_the_limit_on_chunks_holds(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DCP_CHUNKS", 200)
    assert inspect(folder).tensors == 6
    monkeypatch.setattr(limits, "DCP_CHUNKS", 149)
    assert "past the limit of 149 chunks" in refusal(folder, tmp_path)


def test_metadata_of_too_many_bytes_is_not_read(folder):
    os.truncate(folder / ".metadata", limits.DCP_METADATA_BYTES + 1)
    with pytest.raises(CheckpointError, match="past the limit of 2 GiB"):
        inspect(folder)


def test_metadata_of_other_objects_has_the_usual_limits(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_CONTAINERS", 1000)
    (folder / ".metadata").write_bytes(b"\x80\x04" + b"]" * 1001)
    assert "past the limit of 1,000 containers" in refusal(folder, tmp_path)


def test_one_object_cannot_stand_for_many(folder, tmp_path):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    index, place = list(metadata.storage_data.items())[-1]
    for name in map(str, range(100)):
        metadata.state_dict_metadata[name] = metadata.state_dict_metadata[index.fqn]
        metadata.storage_data[type(index)(name)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "objects overlap" in refusal(folder, tmp_path)


def test_too_many_records_are_neither_read_nor_written(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_RECORDS", 20)
    assert "it has 24 tensors, and a pt file holds fewer" in refusal(folder, tmp_path)
    torch.save({f"{index}.weight": torch.ones(1, 1) for index in range(21)}, tmp_path / "model.pt")
    assert "past the limit of 20 records" in refusal(tmp_path / "model.pt", tmp_path)
