"""Whatever is kept, dropped or fetched ahead, a read gives the file's bytes, and few requests are made."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import pytest
import torch

from compat.checkpoint import convert, inspect, load, save, verify
from compat.checkpoint.stores import read_cache, scraps
from compat.checkpoint.stores.read_cache import ReadCache
from compat.checkpoint.tensors.storage import Storage
from tests.checkpoint import support
from tests.checkpoint.stores.drivers import InPlace


def test_any_reads_give_the_bytes_of_the_file(monkeypatch):
    monkeypatch.setattr(read_cache, "_BUDGET", 2**19)
    monkeypatch.setattr(scraps, "_BUDGET", 2**16)
    files = {PurePosixPath(str(size)): random.Random(size).randbytes(size) for size in (0, 100, 50_000, 2**21 + 1)}
    cache = ReadCache(lambda path, size, start, stop: files[path][start:stop], is_concurrent=True)

    def read_about(seed):
        chance, offset, path = random.Random(seed), 0, max(files, key=lambda path: len(files[path]))
        for _ in range(1500):
            if chance.random() < 0.2 or offset > len(files[path]):
                path = chance.choice([*files, path])
                offset = chance.randrange(len(files[path]) + 10)
            out = bytearray(chance.choice([0, 4, 70, 3000, 100_000]))
            count = cache.read_into(path, len(files[path]), offset, memoryview(out))
            assert out[:count] == files[path][offset : offset + len(out)]
            offset += count + chance.choice([0, 0, 100])

    read_about(0)
    cache.expect_tensors(list(files))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(read_about, range(3)))


def test_a_file_that_has_shrunk_gives_a_short_read():
    cache, path = ReadCache(lambda path, size, start, stop: bytes(300_000)[start:stop], False), PurePosixPath("a")
    for paths in ([], [path]):
        cache.expect_tensors(paths)
        assert cache.read_into(path, 10**6, 200_000, memoryview(bytearray(200_000))) == 100_000


@pytest.mark.slow
def test_each_byte_is_read_about_once_in_few_requests(tmp_path):
    def cost(call, *arguments):
        InPlace.reads.clear()
        call(*arguments)
        return len(InPlace.reads), sum(stop - start for _, start, stop in InPlace.reads) / 2**29

    maker = support.FIXTURES.parent / "benchmarks/make_shards.py"
    options = ["--gib", "0.5", "--width", "256", "--world-size", "7"]  # so that the last shard has padding
    subprocess.run([sys.executable, maker, tmp_path / "shards", *options], check=True)
    for source, name in (("shards", "dcp"), ("dcp", "out.pt")):
        assert cost(inspect, f"inplace://{tmp_path}/{source}")[1] < 0.05
        requests, share = cost(convert, f"inplace://{tmp_path}/{source}", tmp_path / name)
        assert requests < 290 and share < 1.1
    assert verify(tmp_path / "shards", tmp_path / "dcp").ok and verify(tmp_path / "dcp", tmp_path / "out.pt").ok


def test_load_fetches_headers_and_step_counts_with_the_data(tmp_path):
    def built():
        return support.trained(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(30))))

    model, optimizer = built()
    for name in ("dcp", "one.pt"):
        save(tmp_path / name, model, optimizer)
        InPlace.reads.clear()
        load(f"inplace://{tmp_path}/{name}", *(loaded := built()))
        support.assert_same_bits(loaded[0].state_dict(), model.state_dict())
        assert len(InPlace.reads) < 30


@pytest.mark.parametrize("name", ["dcp", "out.pt", "out.safetensors"])
def test_the_check_of_an_upload_reads_no_weight_again(tmp_path, monkeypatch, name):
    def counting(self, start, out):
        counts.append(out.nbytes)
        real(self, start, out)

    torch.save({f"layer{index}.weight": torch.rand(10, 100) for index in range(5)}, tmp_path / "in.pt")
    counts, real = [], Storage.read_into
    monkeypatch.setattr(Storage, "read_into", counting)
    convert(tmp_path / "in.pt", f"renaming://{tmp_path}/{name}")
    assert counts == [4000] * 5
