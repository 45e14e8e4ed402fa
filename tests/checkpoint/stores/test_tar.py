"""A plain tar archive is read in place."""

import gzip
import io
import os
import tarfile

import pytest

from compat.checkpoint import DestinationError, convert, find, inspect, load, save, verify
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, net
from tests.checkpoint.stores import drivers


def packed(path, folder, name="run/shards", **options):
    with tarfile.open(path, "w", **options) as archive:
        archive.add(folder, name)
    return path


def add(archive, name, data=b"", **fields):
    member = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(member, field, value)
    archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(
    ("name", "format"), [(".", tarfile.USTAR_FORMAT), ("long" * 40, tarfile.GNU_FORMAT), ("é/x", tarfile.PAX_FORMAT)]
)
def test_a_tar_is_a_folder(saved, tmp_path, monkeypatch, name, format):
    monkeypatch.chdir(tmp_path)
    packed("a.tar", saved[0], name, format=format)
    remote = f"{drivers.InPlace.protocol}://{tmp_path}/a.tar"
    for source in ("a.tar", "*.tar", f"a.tar/{name}/shard1.pt", "a.tar/**/shard*.pt", remote):
        support.assert_matches(support.converted(source, tmp_path)[0], *saved[1:])
    assert os.listdir() == ["a.tar"]


def test_contents_decide_and_not_the_suffix(saved, tmp_path):
    convert(packed(tmp_path / "download", saved[0]), tmp_path / "model.pth.tar", format="pt")
    assert verify(tmp_path / "download", tmp_path / "model.pth.tar").ok


def test_load_and_a_whole_run(tmp_path):
    (tmp_path / "run").mkdir()
    for step in (1, 2):
        save(tmp_path / f"steps/step{step}", net(step))
        packed(tmp_path / f"run/step{step}.tar", tmp_path / f"steps/step{step}", "checkpoint")
    for run in (tmp_path / "run", packed(tmp_path / "all.tar", tmp_path / "steps", ".")):
        for step, source in zip((1, 2), find(run), strict=True):
            load(source, model := net(9))
            assert_same(model.state_dict(), net(step).state_dict())


def test_links_stay_within_the_archive(saved, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        add(archive, "blobs/0", b"an older file of this name")
        for rank in range(4):
            add(archive, f"blobs/{rank}", (saved[0] / f"shard{rank}.pt").read_bytes())
            add(archive, f"soft/shard{rank}.pt", type=tarfile.SYMTYPE, linkname=f"../blobs/{rank}")
            add(archive, f"hard/shard{rank}.pt", type=tarfile.LNKTYPE, linkname=f"blobs/{rank}")
        add(archive, "latest", type=tarfile.SYMTYPE, linkname="soft")
        add(archive, "out.pt", type=tarfile.SYMTYPE, linkname=str(saved[0] / "shard0.pt"))
        add(archive, "loop.pt", type=tarfile.SYMTYPE, linkname="loop.pt")
    for name in ("soft", "hard", "latest"):
        support.assert_matches(support.converted(tmp_path / "a.tar" / name, tmp_path)[0], *saved[1:])
    for name in ("out.pt", "loop.pt"):
        assert "a link to a file that does not exist" in support.refusal(tmp_path / "a.tar" / name, tmp_path)


def test_a_damaged_archive_hides_no_file(saved, tmp_path):
    data = packed(tmp_path / "a.tar", saved[0], format=tarfile.USTAR_FORMAT).read_bytes()
    last = data.index(b"run/shards/shard3.pt")
    for damaged in (data[:last], data[: last + 100], data[: last + 1000], data[:last] + b"x" + data[last + 1 :]):
        (tmp_path / "a.tar").write_bytes(damaged)
        assert "a.tar: is truncated or corrupt" in support.refusal(tmp_path / "a.tar", tmp_path)


def test_a_compressed_archive_is_refused_with_the_way_to_unpack_it(saved, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(packed(tmp_path / "a.tar", saved[0]).read_bytes()))
    for source in ("a.tar.gz", "a.tar.gz/run/shards"):
        assert "a.tar.gz: is compressed with gzip\nUnpack it first, with `tar -xf" in support.refusal(
            tmp_path / source, tmp_path
        )


def test_an_archive_is_never_written_to(saved, tmp_path):
    before = packed(tmp_path / "a.tar", saved[0]).read_bytes()
    for source in ("a.tar", "*.tar", "a.tar/run"):
        with pytest.raises(DestinationError, match="would replace the source"):
            convert(tmp_path / source, tmp_path / "a.tar", overwrite=True)
    with pytest.raises(DestinationError):
        convert(tmp_path / "a.tar", tmp_path / "a.tar/out.pt")
    assert (tmp_path / "a.tar").read_bytes() == before and inspect(tmp_path / "a.tar").weights
