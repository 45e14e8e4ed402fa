"""`run_ranks`: its results, its failures, and the processes that must not be left."""

import contextlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from compat.testing import RankError, run_ranks


def add_up(rank):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    return rank, total.item()


def raise_on_rank_one(rank):
    if rank == 1:
        raise ValueError("planted")
    dist.barrier()


def die_on_rank_one(rank):
    if rank == 1:
        os._exit(7)


def wait_for_nobody(rank):
    if rank == 0:
        dist.barrier()


def test_results_come_in_rank_order():
    assert run_ranks(add_up, 3) == [(0, 6), (1, 6), (2, 6)]


@pytest.fixture
def leaves_no_process():
    earlier = set(multiprocessing.active_children())  # the tests on accelerators keep one
    yield
    assert set(multiprocessing.active_children()) <= earlier


def test_the_first_failure_is_raised_with_its_traceback(leaves_no_process):
    with pytest.raises(RankError, match=r"(?s)rank 1 of 3 failed.*raise_on_rank_one.*ValueError: planted"):
        run_ranks(raise_on_rank_one, 3)


def test_a_dead_rank_is_named():
    with pytest.raises(RankError, match="rank 1 died with exit code 7"):
        run_ranks(die_on_rank_one, 2)


def test_a_hang_shows_where_each_rank_was(leaves_no_process):
    with pytest.raises(RankError, match=r"(?s)rank 0 was at.*wait_for_nobody.*rank 1 had returned"):
        run_ranks(wait_for_nobody, 2, timeout=3)


def test_a_crash_shows_where_it_happened():
    def crash_on_rank_one(rank):
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        dist.barrier()

    with pytest.raises(RankError, match=r"(?s)rank 1 died with exit code -6.*crash_on_rank_one"):
        run_ranks(crash_on_rank_one, 2)


def test_no_ranks_is_an_error():
    with pytest.raises(ValueError, match="at least 1"):
        run_ranks(add_up, 0)


def test_tensors_outlive_their_ranks():
    results = run_ranks(lambda rank: {"w": torch.ones(300_000, requires_grad=True).bfloat16() * rank}, 2)
    for rank, result in enumerate(results):
        assert torch.equal(result["w"], torch.full((300_000,), rank, dtype=torch.bfloat16))


def test_a_result_that_cannot_travel_is_a_failure():
    with pytest.raises(RankError, match="pickle"):
        run_ranks(lambda rank: lambda: rank, 1)


@pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail])
def test_a_skip_on_one_rank_reaches_the_test(leave):
    with pytest.raises(leave.Exception, match="not today"):
        run_ranks(lambda rank: leave("not today") if rank else dist.barrier(), 2)


def test_a_failure_outranks_a_skip():
    with pytest.raises(RankError, match=r"(?s)rank 1 of 2 failed.*planted"):
        run_ranks(lambda rank: pytest.fail("planted") if rank else pytest.skip("not today"), 2)


def test_ranks_work_after_the_caller_has_used_threads_and_autograd():
    def multiply(rank):
        torch.set_num_threads(2)
        weight = torch.ones(400, 400, requires_grad=True)
        (weight * weight).relu().mean().backward()  # not @: conda-forge's OpenBLAS has no second thread after a fork
        return round(weight.grad.sum().item())

    before = torch.get_num_threads()
    try:
        assert [multiply(0)] * 2 == run_ranks(multiply, 2, timeout=30)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_a_caller_with_a_process_group_gets_spawned_ranks():
    def nest(rank):
        lock, offset = threading.Lock(), torch.tensor(10)
        with pytest.raises(TypeError, match=r"must be picklable.*lock"):
            run_ranks(lambda rank: lock.locked(), 1)
        return run_ranks(lambda rank: add_up(rank)[1] + offset.item(), 1)

    assert run_ranks(nest, 1) == [[11]]


def start_children(folder, rank):
    """One stays in the rank's process group, and one leaves it, as torchrun's workers do."""
    children = [subprocess.Popen(["sleep", "100"], start_new_session=leaves) for leaves in (False, True)]
    (folder / f"{rank}.pids").write_text(" ".join(str(pid) for pid in [os.getpid(), *(c.pid for c in children)]))
    dist.barrier()


def survivors(folder):
    pids = [pid for path in folder.glob("*.pids") for pid in path.read_text().split()]
    assert len(pids) == 6

    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return list(filter(is_running, pids))


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")


@on_linux
@pytest.mark.parametrize("error", [None, RankError, KeyboardInterrupt])
def test_no_process_is_left_behind(tmp_path, error):
    def work(rank):
        start_children(tmp_path, rank)
        if rank == 0 and error is KeyboardInterrupt:
            os.kill(os.getppid(), signal.SIGUSR2)
            time.sleep(100)
        assert error is not RankError

    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(error) if error else contextlib.nullcontext():
            run_ranks(work, 2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert not survivors(tmp_path)


@on_linux
def test_ranks_end_when_their_caller_is_killed(tmp_path, monkeypatch):
    def kill_caller(rank):
        start_children(tmp_path, rank)
        if rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caller = multiprocessing.get_context("fork").Process(target=run_ranks, args=(kill_caller, 2))
    caller.start()
    caller.join()
    deadline = time.monotonic() + 30
    while survivors(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not survivors(tmp_path)
