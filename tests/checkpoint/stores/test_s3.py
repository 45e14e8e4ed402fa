"""s3fs against moto."""

import io
import json
import os
import socket
import subprocess
import sys
import traceback

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from compat.checkpoint import CheckpointError, DestinationError, convert, inspect, load, save, verify
from compat.migrate.cli import main
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, net, target
from tests.checkpoint.stores.s3_server import KEY, SECRET


@pytest.fixture
def shards(saved, s3, bucket):
    s3.put(str(saved[0]), f"{bucket}/shards", recursive=True)
    return f"{bucket}/shards"


def keys(s3, bucket):
    return [key.partition("/")[2] for key in s3.find(bucket)]


def unfinished(s3, bucket):
    return s3.list_multipart_uploads(bucket.removeprefix("s3://"))


def refusal(call, *arguments, **options):
    """The message. Not even a traceback has a credential."""
    with pytest.raises(CheckpointError) as raised:
        call(*arguments, **options)
    shown = "".join(traceback.format_exception(raised.value))
    assert KEY not in shown and SECRET not in shown
    assert raised.value.file and raised.value.advice
    return str(raised.value)


def test_from_a_bucket_into_a_bucket(saved, shards, s3, bucket, server, capsys):
    assert main(["convert", shards, "-o", f"{bucket}/out.pt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["destination"] == f"{bucket}/out.pt"
    support.assert_matches(torch.load(io.BytesIO(s3.cat(f"{bucket}/out.pt"))), *saved[1:])
    options = {"key": KEY, "secret": SECRET, "endpoint_url": server.url}
    assert verify(f"{shards}/shard1.pt", f"{bucket}/out.pt", storage_options=options).ok
    assert shards in inspect(shards, storage_options=options).next_step
    assert [key for key in keys(s3, bucket) if not key.startswith("shards/")] == ["out.pt"]


def test_repeated_save(s3, bucket):
    for seed in range(3):
        save(f"{bucket}/last", net(seed))
    state = {"model": net(9).state_dict()}
    dcp.load(state, checkpoint_id=f"{bucket}/last", no_dist=True)
    assert_same(state["model"], net(2).state_dict())
    assert len(keys(s3, bucket)) == 2 and not unfinished(s3, bucket)


def test_denied_requests(shards, s3, bucket, server, tmp_path):
    with server.fault("deny", "."):
        assert f"{shards}: is out of reach: the store denied" in refusal(inspect, shards)
    with server.fault("deny", "GET .*shard2"):
        assert f"{shards}/shard2.pt: is out of reach: the store denied" in refusal(convert, shards, tmp_path / "o.pt")
    with server.fault("deny", "PUT|POST"):
        for name in ("out.pt", "dcp"):
            assert f"{name}: cannot be written: the store denied" in refusal(convert, shards, f"{bucket}/{name}")
    assert "does not exist" in refusal(convert, shards, "s3://no-such-bucket/out.pt")
    assert "has credentials in it" in refusal(inspect, shards.replace("//", f"//{KEY}:{SECRET}@"))
    assert "is the top of its store" in refusal(save, bucket, net(0))
    assert len(keys(s3, bucket)) == 4 and not os.listdir(tmp_path) and not s3.exists("no-such-bucket")


def test_one_file_needs_no_right_to_list(saved, s3, bucket, server, tmp_path):
    convert(saved[0], f"{bucket}/whole.pt")
    with server.fault("deny", "list-type"):
        support.assert_matches(support.converted(f"{bucket}/whole.pt", tmp_path)[0], *saved[1:])


def test_no_server(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # it is ours, and takes no connection
        options = {"endpoint_url": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        assert "the connection to the store failed" in refusal(inspect, "s3://bucket/a.pt", storage_options=options)


@pytest.mark.slow
def test_broken_connections(saved, shards, s3, bucket, server, tmp_path):
    with server.fault("cut", "GET .*shard2", times=2):
        support.assert_matches(support.converted(shards, tmp_path)[0], *saved[1:])
    with server.fault("cut", "GET .*shard2"):
        assert "shard2.pt: the connection to the store failed" in refusal(convert, shards, tmp_path / "out.pt")
    for name in ("last", "last.pt"):
        save(f"{bucket}/{name}", net(0))
        before = keys(s3, bucket)
        with server.fault("cut", r"PUT .*(distcp|checkpoint\.pt)"):
            assert "the connection to the store failed" in refusal(save, f"{bucket}/{name}", net(1))
        assert keys(s3, bucket) == before and not unfinished(s3, bucket)
        load(f"{bucket}/{name}", model := net(9))
        assert_same(model.state_dict(), net(0).state_dict())


@pytest.mark.slow
def test_a_commit_whose_answer_is_lost(bucket, server):
    save(f"{bucket}/last", net(0))
    with server.fault("lose_answer", r"PUT .*/last/\.metadata"):
        assert "the old output or the whole new one" in refusal(save, f"{bucket}/last", net(1))
    load(f"{bucket}/last", model := net(9))
    assert_same(model.state_dict(), net(1).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "request_", "after"),
    [("out.pt", "PUT .*partNumber", 1), ("dcp", "PUT .*partNumber", 1), ("dcp", r"PUT .*/dcp/\.metadata", 0)],
)
def test_a_kill_in_the_middle_of_an_upload(s3, bucket, server, tmp_path, name, request_, after):
    torch.save({"weight": torch.zeros(4)}, tmp_path / "old.pt")
    torch.save({"weight": torch.ones(5 * 2**20)}, tmp_path / "new.pt")
    convert(tmp_path / "old.pt", url := f"{bucket}/{name}")
    command = [sys.executable, "-m", "compat.migrate", "convert", tmp_path / "new.pt", "-o", url, "--overwrite"]
    with server.fault("stall", request_, after), subprocess.Popen(command) as process:
        try:
            server.wait_for_stall()
        finally:
            process.kill()
    assert verify(tmp_path / "old.pt", url).ok
    notices = convert(tmp_path / "new.pt", url, overwrite=True).notices
    assert verify(tmp_path / "new.pt", url).ok
    assert any(f"left {bucket}/.{name}.partial" in notice for notice in notices)
    s3.rm(f"{bucket}/.{name}.partial", recursive=True)
    convert(tmp_path / "old.pt", url, overwrite=True)
    assert len(keys(s3, bucket)) == (2 if name == "dcp" else 1)
    s3.clear_multipart_uploads(bucket.removeprefix("s3://"))


@pytest.mark.slow
def test_ranks_save_and_load(s3, bucket, server):
    def work(rank):
        for name in ("dcp", "one.pt"):
            for seed in (0, 1):
                save(f"{bucket}/{name}", target("shim", seed=seed)[0])
            load(f"{bucket}/{name}", model := target("shim", seed=5)[0])
            assert_same(model.state_dict(), net(1).state_dict())

    def work_in_vain(rank):
        with pytest.raises(DestinationError, match="denied"):
            save(f"{bucket}/dcp", target("shim", seed=2)[0])

    run_ranks(work, 2)
    assert len(before := keys(s3, bucket)) == 4
    with server.fault("deny", "PUT .*__1_"):
        run_ranks(work_in_vain, 2)
    assert keys(s3, bucket) == before and not unfinished(s3, bucket)


@pytest.mark.slow
def test_the_requests_for_half_a_gibibyte(s3, bucket, server, tmp_path):
    maker = support.FIXTURES.parent / "benchmarks/make_shards.py"
    subprocess.run([sys.executable, maker, tmp_path / "shards", "--gib", "0.5", "--width", "256"], check=True)
    size = sum(path.stat().st_size for path in (tmp_path / "shards").iterdir())
    s3.put(str(tmp_path / "shards"), f"{bucket}/shards", recursive=True, batch_size=1)
    server.take_log()
    inspect(f"{bucket}/shards")
    assert sum(count for _, count in server.take_log()) < 0.05 * size
    for name in ("out.pt", "out.safetensors"):
        convert(f"{bucket}/shards", tmp_path / name)
        log = server.take_log()
        assert len(log) < 300 and sum(count for _, count in log) < 1.05 * size
        assert verify(tmp_path / "shards", tmp_path / name).ok


@pytest.mark.slow
def test_options_for_two_drivers_and_two_spellings(shards, server, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    options = {"s3": {"key": KEY, "secret": SECRET}, "memory": {"skip_instance_cache": True}}
    convert(shards, "memory://from-s3.pt", storage_options=options)
    assert verify(shards, "memory://from-s3.pt", storage_options=options).ok
    fsspec.filesystem("memory").rm("from-s3.pt")
    respelled = f"{shards}/shard0.pt".replace("s3:", "s3a:")
    message = refusal(convert, shards, respelled, overwrite=True, storage_options=options["s3"])
    assert "would replace the source" in message
