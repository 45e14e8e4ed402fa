"""Files are untrusted: nothing in them runs, and whatever is past a limit is refused."""

import io
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import pytest
import torch

from compat.checkpoint import CheckpointError
from compat.checkpoint.containers.objects import Foreign
from compat.checkpoint.containers.unpickler import unpickle
from compat.checkpoint.outputs.pickler import pickled
from compat.checkpoint.policy import limits
from tests.checkpoint.support import assert_same_bits, converted, refusal

DATA = {
    "numbers": [0, 1, -1, 255, 65536, -(2**31), 2**64, 1.5, 2j, True, False, None],
    "text": ["", "é\n\\", "x" * 300, b"", b"\x00\xff" * 200, bytearray(b"ab")],
    "containers": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {(1, "a"): {2}}, frozenset({3}), list(range(2000))],
}


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Holder:
    class Nested:
        pass


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_reads_as_pickle_reads_it(protocol):
    assert unpickle(io.BytesIO(pickle.dumps(DATA, protocol))) == DATA


@pytest.mark.parametrize("protocol", range(6))
def test_objects_are_written_back_as_they_came(protocol):
    holder = Holder()
    holder.data, holder.itself, holder.nested = DATA, holder, Holder.Nested()
    inert = unpickle(io.BytesIO(pickle.dumps(holder, protocol)))
    assert isinstance(inert, Foreign) and inert.kind.endswith(".Holder")
    again = pickle.loads(pickled(inert)[0])
    assert (type(again), type(again.nested), again.data, again.itself) == (Holder, Holder.Nested, DATA, again)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_tensors_under_every_protocol_and_nothing_is_called(protocol, is_zip, tmp_path):
    weights = {
        "weight": torch.nn.Parameter(torch.randn(3, 4).t()),
        "bias": torch.randn(9)[2:5],
        "none": torch.ones(0, 2),
    }
    weights["bias"].note = "a tensor with attributes"
    saved = {"model": weights, "hook": Marker(tmp_path / "called")}
    torch.save(saved, tmp_path / "model.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    output, report = converted(tmp_path / "model.pt", tmp_path)
    assert_same_bits(output["model"], weights)
    assert not (tmp_path / "called").exists()
    assert [item.partition(":")[0] for item in report.not_kept] == ["hook"]


def with_pickle(path, data):
    """A zip that torch wrote, with another pickle in it."""
    torch.save({"weight": torch.ones(4)}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, data(old.read(name)) if name.endswith("data.pkl") else old.read(name))


def test_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted_module.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with_pickle(tmp_path / "model.pt", lambda data: data[:-1] + b"Vconfig\ncplanted_module\nConfig\n)Rs.")
    assert "planted_module.Config" in converted(tmp_path / "model.pt", tmp_path)[1].not_kept[0]
    assert "planted_module" not in sys.modules


def test_a_file_without_checksums_is_read_and_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.arange(4.0)}, tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    output, report = converted(tmp_path, tmp_path)
    assert output["model"]["weight"].tolist() == [0, 1, 2, 3] and not report.has_checksums


def replaced(old, new):
    return lambda data: data.replace(old, new, 1)


EXCESSIVE = {
    "deep lists": (lambda data: b"]" * 100_000 + b"a" * 99_999 + b".", "nesting"),
    "deep marks": (lambda data: b"(" * 100_000 + b".", "nesting"),
    "a deep key": (lambda data: b"})" + b"\x85" * 500_000 + b"Ns.", "limit of 1,000 values in a key"),
    "lists that double": (lambda data: b"]" + b"2\x86" * 60 + b".", "values in a pickle"),
    "a huge string": (lambda data: b"\x8d" + struct.pack("<Q", 2**40) + b".", "MiB for a pickle"),
    "a huge memo slot": (lambda data: b"Nr\xff\xff\xff\x7f.", "holds no checkpoint"),
    "a huge bytearray": (lambda data: b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R.", "holds no checkpoint"),
    "a shape past the storage": (replaced(b"K\x04\x85", b"K\x05\x85"), "exceeds its storage"),
    "an offset past the storage": (replaced(b"QK\x00", b"QK\x01"), "exceeds its storage"),
    "a negative offset": (replaced(b"QK\x00", b"QJ\xff\xff\xff\xff"), "impossible shape"),
    "a storage past its record": (replaced(b"K\x04t", b"K\x09t"), "wrong size"),
    "terabytes from one element": (
        lambda data: data.replace(b"K\x04\x85", b"\x8a\x06\0\0\0\0\0\x01\x85", 1).replace(
            b"K\x01\x85", b"K\x00\x85", 1
        ),
        "limit of 16 GiB",
    ),
}


@pytest.mark.parametrize("case", EXCESSIVE)
def test_excessive_input_is_refused(case, tmp_path):
    with_pickle(tmp_path / "model.pt", EXCESSIVE[case][0])
    assert EXCESSIVE[case][1] in refusal(tmp_path / "model.pt", tmp_path)


@pytest.mark.parametrize(
    ("limit", "data"),
    [("PICKLE_BYTES", b"N0" * 600), ("PICKLE_INSTRUCTIONS", b"N0" * 600), ("PICKLE_CONTAINERS", b"]0" * 1100)],
)
def test_each_limit_on_a_pickle_holds(limit, data, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 1000)
    with_pickle(tmp_path / "model.pt", lambda own: data + own)
    assert "past the limit" in refusal(tmp_path / "model.pt", tmp_path)


@pytest.mark.parametrize("opcode", [b"]", b"}", b"\x8f", b"Nr\0\0\0\0"])
@pytest.mark.slow
def test_a_flood_of_objects_is_refused_under_a_cap_on_memory(opcode, tmp_path):
    with_pickle(tmp_path / "model.pt", lambda data: opcode * (limits.PICKLE_INSTRUCTIONS // len(opcode) + 1))
    capped = f'ulimit -d {768 * 1024}; exec "$0" -m compat.migrate inspect "$1"'
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        ["sh", "-c", capped, sys.executable, tmp_path], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1 and "model.pt: is " in done.stderr and "memory" not in done.stderr


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors"])
def test_an_index_cannot_name_a_file_elsewhere(name, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"weight": "{name}"}}}}')
    assert "another folder" in refusal(tmp_path, tmp_path)


def test_names_put_no_control_codes_in_messages():
    assert "\x1b" not in str(CheckpointError("a\x1b[2Jb", file="c\x1b", advice="d\x07", details=["e\x1b"]))
