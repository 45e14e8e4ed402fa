"""The shortcuts through a dcp folder's alike records and chunks give what the long way gives."""

import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

from compat.checkpoint import CheckpointError, DamagedError, convert, load, verify
from compat.checkpoint.containers.chunk_frames import ChunkFrame
from compat.checkpoint.containers.dcp_index import IndexReader
from compat.checkpoint.containers.record_runs import RecordRuns
from compat.checkpoint.stores import locate
from compat.checkpoint.tensors.storage import SourceFile
from tests.benchmarks import make_dcp
from tests.checkpoint.support import assert_same_bits, converted


@pytest.fixture
def folder(tmp_path):
    make_dcp.write(tmp_path / "dcp", ranks=8, layers=1, width=16)
    return tmp_path / "dcp"


def as_torch_reads(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = {name.removeprefix("model."): torch.empty(entry.size) for name, entry in entries.items()}
    dcp.load({"model": weights}, checkpoint_id=folder, no_dist=True)
    return weights


def index_of(file):
    source = SourceFile(locate(file))
    try:
        index = IndexReader([source]).read(source)
    except (CheckpointError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return index


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_values_are_torchs(folder, tmp_path, protocol):
    metadata = folder / ".metadata"
    metadata.write_bytes(pickle.dumps(pickle.loads(metadata.read_bytes()), protocol))
    assert_same_bits(converted(folder, tmp_path)[0]["model"], as_torch_reads(folder))


def test_most_records_take_the_shortcut(folder, monkeypatch):
    def counting(self, data, slot, records):
        before = len(records)
        result = real(self, data, slot, records)
        counts.append(len(records) - before)
        return result

    counts, real = [], RecordRuns.read
    monkeypatch.setattr(RecordRuns, "read", counting)
    chunks = len(index_of(folder / ".metadata").places)
    assert sum(counts) > 2 * chunks  # of three records for each chunk


@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_damaged_index_reads_as_it_does_without_the_shortcut(folder, monkeypatch, count):
    metadata, generator, readable = folder / ".metadata", random.Random(count), 0
    sound = metadata.read_bytes()
    for _ in range(count):
        damaged = bytearray(sound)
        damaged[generator.randrange(len(sound))] = generator.choice([generator.randrange(256), *b"hjKN\x94\x01\x10"])
        metadata.write_bytes(damaged)
        quickly = index_of(metadata)
        with monkeypatch.context() as patch:
            patch.setattr(RecordRuns, "read", lambda self, data, slot, records: (0, slot))
            assert index_of(metadata) == quickly
        readable += quickly is not None
    assert 0 < readable < count


@pytest.mark.parametrize("where", ["pickle", "values", "directory", "end"])
def test_damage_in_a_chunk_that_is_like_an_earlier_one(folder, tmp_path, where):
    weights = as_torch_reads(folder)
    convert(folder, tmp_path / "sound.pt")
    file, values = folder / "__5_0.distcp", weights["layers.0.down.weight"][10:12].numpy().tobytes()
    data = bytearray(file.read_bytes())
    start = data.index(values)
    at = {"pickle": data.rindex(b"FloatStorage", 0, start), "values": start + 9}
    at |= {"directory": data.index(b"PK\x01\x02", start), "end": data.index(b"PK\x05\x06", start)}
    data[at[where]] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedError, match="__5_0"):
        convert(folder, tmp_path / "out.safetensors")
    with pytest.raises(DamagedError, match="__5_0"):
        verify(folder, tmp_path / "sound.pt")
    layer = torch.nn.Linear(64, 16, bias=False)
    with pytest.raises(DamagedError, match="__5_0"):
        load(folder, layer, include=["layers.0.down.*"], rename={"layers.0.down.": ""})


def test_most_chunks_take_the_shortcut(folder, tmp_path, monkeypatch):
    def noting(*arguments):
        outcomes.append(real(*arguments))
        return outcomes[-1]

    outcomes, real = [], ChunkFrame.read
    monkeypatch.setattr(ChunkFrame, "read", noting)
    convert(folder, tmp_path / "out.safetensors")
    assert all(outcomes) and len(outcomes) > 70  # of 96


def test_an_index_that_names_another_ranks_file(folder, tmp_path):
    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__3_0.distcp", b"__2_0.distcp"))
    with pytest.raises(DamagedError, match="have one place"):
        convert(folder, tmp_path / "out.pt")
