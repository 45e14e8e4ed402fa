"""Memory, descriptors and reads stay bounded, whatever the checkpoint."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch

from compat.checkpoint import convert, inspect
from compat.checkpoint.outputs import writer
from compat.checkpoint.tensors.storage import SourceFile
from tests.checkpoint.support import assert_matches, language_ranks, save_all

MEASURED = """
import json, resource, sys
from compat.migrate.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
status = main(sys.argv[1:])
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([status, peak >> 10, "torch" in sys.modules]))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measured(*arguments):
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def parts_of_a_large_tensor(tmp_path_factory):
    """One tensor of 640 MiB, split on dim 1, with one part transposed in its file."""
    folder = tmp_path_factory.mktemp("large")
    torch.save({"weight": torch.rand(655360, 128)}, folder / "consolidated.00.pth")
    torch.save({"weight": torch.rand(128, 655360).t()}, folder / "consolidated.01.pth")
    (folder / "plan.json").write_text('{"weight": 1}')
    yield folder
    for path in folder.iterdir():
        path.unlink()


@linux_only
@pytest.mark.parametrize(("format", "dtype"), [("pt", []), ("dcp", []), ("safetensors", ["--dtype", "float64"])])
@pytest.mark.slow
def test_a_tensor_larger_than_the_memory_bound(format, dtype, parts_of_a_large_tensor, tmp_path):
    reading = [parts_of_a_large_tensor, "--tensor-parallel", parts_of_a_large_tensor / "plan.json", *dtype]
    status, peak, has_torch = measured("convert", *reading, "-o", tmp_path / "out", "--format", format)
    assert (status, has_torch) == (0, False)
    assert peak <= 128
    if format == "dcp":
        status, peak, _ = measured("verify", *reading, tmp_path / "out")
        assert status == 0 and peak <= 128
    for path in [tmp_path / "out", *(tmp_path / "out").glob("*")]:
        path.is_file() and path.unlink()


@linux_only
def test_more_shards_than_descriptors(tmp_path):
    model, optimizer, ranks = language_ranks(60)
    save_all(tmp_path / "source", ranks)
    assert measured("convert", tmp_path / "source", "-o", tmp_path / "out.pt")[0] == 0
    assert_matches(torch.load(tmp_path / "out.pt"), model, optimizer)


def test_inspect_reads_no_tensor_but_the_step(tmp_path, monkeypatch):
    save_all(tmp_path, language_ranks()[2])
    real, sizes = SourceFile.read_into, []
    monkeypatch.setattr(SourceFile, "read_into", lambda file, at, out: (sizes.append(out.nbytes), real(file, at, out)))
    assert inspect(tmp_path).optimizer["step"] == 2
    assert 0 < max(sizes) < language_ranks()[2][0]["model"]["flat_param_0"].nbytes  # only headers and a step


def test_a_cut_on_dim_1_does_not_read_row_by_row(tmp_path, monkeypatch):
    torch.save({"weight": (whole := torch.rand(2000, 1024))}, tmp_path / "whole.pt")
    real, reads = SourceFile.read_into, []
    monkeypatch.setattr(SourceFile, "read_into", lambda file, at, out: (reads.append(at), real(file, at, out)))
    convert(tmp_path / "whole.pt", tmp_path / "parts", keep_layout=True, parts=4, tensor_parallel={"weight": 1})
    assert len(reads) < len(whole) // 10
    assert torch.equal(torch.cat([torch.load(path)["weight"] for path in sorted(tmp_path.glob("parts/*"))], 1), whole)


def test_checksums_of_more_blocks_than_are_listed_at_once(tmp_path, monkeypatch):
    torch.save({"a": torch.rand(30, 8), "b": torch.rand(50, 8)}, tmp_path / "whole.pt")
    monkeypatch.setattr(writer, "BLOCK_BYTES", 64)
    monkeypatch.setattr(writer, "_MOST_LISTED", 7)
    convert(tmp_path / "whole.pt", tmp_path / "parts", keep_layout=True, parts=2, tensor_parallel={"*": 1})
    assert [zipfile.ZipFile(path).testzip() for path in tmp_path.glob("parts/*")] == [None, None]


FORKED = """
import os, torch
from compat.checkpoint.plumbing import threads
torch.set_num_threads(32)  # a large pool is slow to rebuild
threads._THREADS, values = 8, torch.ones(50)
values.aminmax()
for _ in range(10):
    if not os.fork():
        threads.in_parallel(lambda _: values.aminmax(), [])
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_threads_compute_in_a_forked_process():
    done = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
