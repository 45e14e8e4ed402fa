"""Whatever stops a conversion, the destination is the old one or the whole new one."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time

import pytest
import torch

from compat.checkpoint import DamagedError, DestinationError, convert, verify
from compat.checkpoint.outputs import readback, writer
from compat.checkpoint.plumbing import threads
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.stores import local_file, local_stage
from compat.migrate.cli import main
from tests.checkpoint.support import language_ranks, refusal, save_all, snapshot

NAMES = ["out.pt", "out.safetensors", "out"]
STAGES = [
    (OpenSource, "read"),
    (local_file.LocalFile, "resize"),
    (writer, "_write_checked"),
    (writer, "_write_frames"),
    (readback, "require_as_planned"),
    (writer, "sync_files"),
    (local_stage.LocalStage, "commit"),
]


SIGNALS = [signal.SIGKILL, signal.SIGINT, signal.SIGTERM]


def cases(*choices):
    """Every combination of the choices. The default suite takes enough of them to have each choice once."""
    count = max(map(len, choices))
    quick = [tuple(options[turn % len(options)] for options in choices) for turn in range(count)]
    return [
        pytest.param(*case, marks=[] if case in quick else pytest.mark.slow) for case in itertools.product(*choices)
    ]


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    """A shell starts a job in the background with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def source(tmp_path):
    save_all(tmp_path / "source", language_ranks()[2])
    return tmp_path / "source"


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def old(name, tmp_path):
    """A destination that holds another checkpoint."""
    paths = save_all(tmp_path / "old", language_ranks(seed=9)[2])
    convert(paths, tmp_path / "outputs" / name)
    return tmp_path / "outputs" / name


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(function()))
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


def after(owner, name, action, patch=setattr):
    real = getattr(owner, name)
    patch(owner, name, lambda *args, **kwargs: (real(*args, **kwargs), action())[0])


@pytest.mark.parametrize(("stage", "number", "name"), cases(STAGES, SIGNALS, NAMES[::-1]))
def test_a_signal_after_each_stage(number, stage, source, old):
    before = snapshot(old.parent)

    def stopped():
        after(*stage, lambda: os.kill(os.getpid(), number))
        return main(["convert", str(source), "-o", str(old), "--overwrite"])

    assert in_child(stopped) == (-number if number == signal.SIGKILL else 130)
    assert number == signal.SIGKILL or os.listdir(old.parent) == [old.name]
    assert verify(source, old) if stage[1] == "commit" else before.items() <= snapshot(old.parent).items()
    convert(source, old, overwrite=True)
    assert verify(source, old) and os.listdir(old.parent) == [old.name]


@pytest.mark.parametrize(("number", "name"), cases(SIGNALS[1:], NAMES))
def test_more_signals_do_not_stop_the_clean_up(number, source, old):
    before = snapshot(old.parent)

    def stopped():
        def interrupt():
            signal.raise_signal(number)

        def keep_interrupting():
            after(os, "unlink", interrupt)
            interrupt()

        after(writer, "sync_files", keep_interrupting)
        return main(["convert", str(source), "-o", str(old), "--overwrite"])

    assert in_child(stopped) == 130
    assert os.listdir(old.parent) == [old.name] and snapshot(old.parent) == before


def test_ctrl_c_while_the_replaced_output_is_deleted(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "out", dtype="half")
    first = iter([True])

    def interrupt_once():
        if next(first, False):
            raise KeyboardInterrupt

    after(
        local_stage.LocalStage,
        "commit",
        lambda: after(os, "unlink", interrupt_once, monkeypatch.setattr),
        monkeypatch.setattr,
    )
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", overwrite=True)
    assert verify(source, tmp_path / "out") and sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_no_thread_works_on_after_ctrl_c():
    def interrupted():
        everyone, busy = threading.Barrier(threads._THREADS, timeout=30), set()

        def work(items):
            if threading.current_thread() is threading.main_thread():
                everyone.wait()
                return
            busy.add(threading.get_ident())
            everyone.wait()
            if threading.current_thread() is helpers[0]:
                time.sleep(0.1)  # until the main thread waits for this one
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.1)
            busy.remove(threading.get_ident())

        helpers, start = [], threading.Thread.start
        threading.Thread.start = lambda thread: (helpers.append(thread), start(thread))
        with pytest.raises(KeyboardInterrupt):
            threads.in_parallel(work, [])
        return len(busy)

    assert in_child(interrupted) == 0


def test_a_kill_between_two_renames_is_undone_by_the_next_run(source, tmp_path):
    convert(source, tmp_path / "out")

    def killed():
        local_stage._rename_with = lambda *arguments: False  # a file system that cannot exchange a folder with a file
        after(os, "rename", lambda: os.kill(os.getpid(), signal.SIGKILL))
        convert(source, tmp_path / "out", format="pt", overwrite=True)

    assert in_child(killed) == -signal.SIGKILL
    with pytest.raises(DestinationError, match="already exists"):
        convert(source, tmp_path / "out")
    assert verify(source, tmp_path / "out") and sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.parametrize(("when", "name"), cases([("pwrite", 0), ("pwrite", 0.5), ("pwrite", 1), ("fsync", 0)], NAMES))
def test_a_full_disk(when, source, old, tmp_path, monkeypatch):
    """The disk fills up at the first call, half way through, or at the last."""
    call, share = when
    real, calls, last = getattr(os, call), [], float("inf")

    def failing(*arguments):
        calls.append(call)
        if len(calls) > last:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    convert(source, tmp_path / old.name)
    last = len(calls) + int(share * (len(calls) - 1))
    assert "disk is full" in refusal(source, old.parent, old.name, overwrite=True)


def test_a_real_limit_on_the_size_of_files(name, source, tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return int("disk is full" not in refusal(source, tmp_path, f"new/folder/{name}"))

    assert in_child(limited) == 0


def test_too_little_room_is_refused_before_writing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "100 bytes are free" in refusal(source, tmp_path)


def test_a_disk_that_stores_other_bytes(name, source, tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: real(file, bytes(len(data)) if at else data, at))
    assert "does not read back" in refusal(source, tmp_path, name)


def test_a_header_that_points_at_the_wrong_bytes(source, tmp_path, monkeypatch):
    real = writer._write_checked

    def exchanging(file, offset, data, readback):
        data = (
            bytes(data)
            .replace(b"layers.0", b"layers.@")
            .replace(b"layers.1", b"layers.0")
            .replace(b"layers.@", b"layers.1")
        )
        return real(file, offset, memoryview(data), readback)

    monkeypatch.setattr(writer, "_write_checked", exchanging)
    assert "is not the tensor that was written" in refusal(source, tmp_path, "out.safetensors")


def test_a_destination_that_exists(source, old):
    assert "overwrite=True" in refusal(source, old.parent, old.name)


@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_overwriting_replaces_a_file_or_a_folder_with_either(format, source, old):
    convert(source, old, format=format, overwrite=True)
    assert verify(source, old) and os.listdir(old.parent) == [old.name]


def test_a_file_never_replaces_a_folder_with_other_files(source, tmp_path):
    convert(source, tmp_path / "out")
    (tmp_path / "out/thesis.tex").write_text("years")
    assert "thesis.tex" in refusal(source, tmp_path, "out", format="pt", overwrite=True)


@pytest.mark.parametrize("name", ["source", "source/shard2.pt", "link.pt", "."])
def test_a_source_is_never_the_destination(name, source, tmp_path):
    (tmp_path / "link.pt").symlink_to(source / "shard3.pt")
    assert "never written to" in refusal(source, tmp_path, name, overwrite=True)
    if name != "source":
        assert "never written to" in refusal(source / "shard0.pt", tmp_path, name, overwrite=True)


@pytest.mark.parametrize("name", ["model.pt", "optimizer.pt"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_no_file_of_the_checkpoint_passes_for_an_earlier_output(name, weights_only, tmp_path):
    model, optimizer, _ = language_ranks()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert "never written to" in refusal(tmp_path, tmp_path, name, overwrite=True, weights_only=weights_only)


def test_a_destination_inside_the_source(name, source):
    for _ in range(2):
        convert(source, source / name, overwrite=True)
    assert verify(source, source / name)


def test_a_link_as_destination_is_written_through(source, old, tmp_path):
    (tmp_path / old.name).symlink_to(old)
    convert(source, tmp_path / old.name, overwrite=True)
    assert (tmp_path / old.name).is_symlink() and verify(source, old)


def test_a_read_only_source_is_only_read(source, tmp_path):
    def times():
        return [(path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in (source, *sorted(source.iterdir()))]

    for path in (*source.iterdir(), source):
        path.chmod(0o555)
    before = times()
    convert(source, tmp_path / "out.pt")
    assert times() == before


def test_two_runs_with_one_destination(source, tmp_path, monkeypatch):
    messages = []
    second = lambda: messages.append(refusal(source, tmp_path, "out.pt", overwrite=True))  # noqa: E731
    after(writer, "write_blocks", second, monkeypatch.setattr)
    convert(source, tmp_path / "out.pt")
    assert "another run" in messages[0] and verify(source, tmp_path / "out.pt")


def test_a_destination_that_appears_meanwhile_is_kept(source, tmp_path, monkeypatch):
    after(writer, "sync_files", lambda: (tmp_path / "out.pt").write_text("theirs"), monkeypatch.setattr)
    with pytest.raises(DestinationError, match="already exists"):
        convert(source, tmp_path / "out.pt")
    assert (tmp_path / "out.pt").read_text() == "theirs"


@pytest.mark.parametrize("stage", ["batches", "write_blocks"])
def test_a_source_that_changes_while_it_is_read(stage, tmp_path, monkeypatch):
    paths = save_all(tmp_path, language_ranks()[2], _use_new_zipfile_serialization=False)
    os.utime(paths[1], (0, 0))
    save_again = lambda: torch.save(language_ranks(seed=1)[2][1], paths[1], _use_new_zipfile_serialization=False)  # noqa: E731
    after(writer, stage, save_again, monkeypatch.setattr)
    with pytest.raises(DamagedError, match=r"shard1\.pt: changed while"):
        convert(paths, tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()
