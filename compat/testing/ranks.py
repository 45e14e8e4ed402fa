"""Run a function on real ranks, with a deadline."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import unittest
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from compat._torch.accelerator import hide_accelerator
from compat.testing import _processes

_T = TypeVar("_T")

_SLOW_TO_IMPORT = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim")  # forks inherit them
_PICKLING_ERRORS = (AttributeError, TypeError, pickle.PicklingError)
_SECONDS_BETWEEN_LOOKS = 0.01
_SECONDS_TO_SPAWN = 120
_SECONDS_TO_DUMP_STACKS = 0.5
_SECONDS_TO_NOTICE_A_DEATH = 0.1  # a dying rank's peers can report the lost connection first
_SECONDS_TO_FAIL_AFTER_A_SKIP = 1


class RankError(AssertionError):
    """A rank raised, died or hung."""


class _RankEnding(NamedTuple):
    """How a rank's function ended, and when."""

    time: float
    kind: str  # "returned", "failed", or pytest's "skip" or "xfail"
    text: str = ""


def run_ranks(
    function: Callable[[int], _T], world_size: int, *, timeout: float = 120, backend: str = "gloo"
) -> list[_T]:
    """Call `function(rank)` in `world_size` processes that share a process group, and return the results in order.

    The first failure is raised with its rank's traceback. After `timeout` seconds the error shows where each rank was.
    A rank that skips the test skips it here. However the call ends, the ranks and their own children end with it.

    With the default backend these are CPU ranks, which report that the machine has no accelerator. To use gloo with a
    GPU, name the devices: `backend="cpu:gloo,cuda:gloo"`.

    `function` may be a closure. Ranks are forked where that is safe. They are spawned outside Linux, with an
    accelerator, and when the caller has a process group of its own; what `function` refers to must then be picklable.
    """
    __tracebackhide__ = True
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    with tempfile.TemporaryDirectory(prefix="compat-ranks-") as scratch:
        folder = Path(scratch)
        context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
        work: Callable[[int], _T] | Path = function
        if context.get_start_method() == "fork":
            _import_for_all_ranks()
        else:
            work = folder / "function"
            work.write_bytes(_pickled(function))
        processes = [
            context.Process(target=_rank_main, args=(work, rank, world_size, backend, folder, os.getpid()))
            for rank in range(world_size)
        ]
        starter = _Starter(processes)
        try:
            starter.start()
            starter.join()
            if starter.error is not None:
                raise starter.error
            if isinstance(work, Path):
                _await_imports(processes, folder)
            _await(processes, folder, timeout)
        finally:
            starter.kill_processes()
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(world_size)]


def _can_fork() -> bool:
    return sys.platform == "linux" and not torch.accelerator.is_available() and not dist.is_initialized()


def _import_for_all_ranks() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of what torch deprecates and still uses
        for name in _SLOW_TO_IMPORT:
            importlib.import_module(name)


def _pickled(function: Callable[[int], object]) -> bytes:
    # By name where it has one: cloudpickle copies a script's function with its globals, which may not be picklable.
    with contextlib.suppress(*_PICKLING_ERRORS):
        return pickle.dumps(function)
    try:
        return cloudpickle.dumps(function)
    except _PICKLING_ERRORS as error:
        raise TypeError(
            f"Ranks cannot be forked here, so what their function refers to must be picklable ({error}). "
            "Create such objects inside the function."
        ) from error


class _Starter(threading.Thread):
    """A fresh thread to fork from. A fork of one that has used OpenMP would wait for ever on that thread's pool."""

    def __init__(self, processes: list[BaseProcess]) -> None:
        super().__init__(daemon=False)
        self._processes = processes
        self._starting = threading.Lock()
        self._is_cancelled = False
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            for process in self._processes:
                with self._starting:
                    if not self._is_cancelled:
                        process.start()
        except Exception as error:
            self.error = error

    def kill_processes(self) -> None:
        self._is_cancelled = True  # Ctrl-C can come while they start
        with self._starting:
            started = {process.pid: process for process in self._processes if process.pid is not None}
        _processes.kill_families(list(started), [pid for pid, process in started.items() if process.is_alive()])
        for process in started.values():
            process.join()
            process.close()


def _rank_main(
    work: Callable[[int], object] | Path, rank: int, world_size: int, backend: str, folder: Path, parent: int
) -> NoReturn:
    """The life of one rank. It leaves its result and its ending in `folder`, and then waits to be killed."""
    try:
        _processes.lead_family(parent)
        stack = os.open(folder / f"{rank}.stack", os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        torch.set_num_threads(1)  # the ranks share the cores
        size = str(world_size)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        if backend == "gloo":
            hide_accelerator()  # from the modules that the function imports
        function = pickle.loads(work.read_bytes()) if isinstance(work, Path) else work
        if backend == "gloo":
            hide_accelerator()  # one that such a module has added to torch
        elif backend == "nccl":
            torch.cuda.set_device(rank)
        (folder / f"{rank}.ready").touch()
        dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
        torch.save(function(rank), folder / f"{rank}.result")
        outcome = _RankEnding(time.monotonic(), "returned")
    except BaseException as error:
        kind = _kind_of(error)
        text = f"rank {rank} of {world_size} failed:\n{traceback.format_exc()}" if kind == "failed" else str(error)
        outcome = _RankEnding(time.monotonic(), kind, text)
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    (folder / f"{rank}.draft").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.draft").rename(folder / f"{rank}.outcome")
    while True:  # until killed: leaving would break the connections of the others, and orphan this rank's children
        time.sleep(60)


def _kind_of(error: BaseException) -> str:
    pytest = sys.modules.get("_pytest.outcomes")  # a spawned rank may have imported no more of it
    if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
        return "skip"
    return "xfail" if pytest and isinstance(error, pytest.xfail.Exception) else "failed"


def _await_imports(processes: list[BaseProcess], folder: Path) -> None:
    """Wait until the spawned ranks can begin, or one has ended. Importing torch must not use up a short deadline."""
    deadline = time.monotonic() + _SECONDS_TO_SPAWN
    while len(list(folder.glob("*.ready"))) < len(processes) and time.monotonic() < deadline:
        if any(folder.glob("*.outcome")) or not all(process.is_alive() for process in processes):
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _await(processes: list[BaseProcess], folder: Path, timeout: float) -> None:
    """Wait until all ranks have returned. A failure, a death, a skip or the deadline raises."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        outcomes = sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.outcome"))
        failures = [outcome for outcome in outcomes if outcome.kind == "failed"]
        if failures:
            time.sleep(_SECONDS_TO_NOTICE_A_DEATH)
        for rank, process in enumerate(processes):
            if process.exitcode is not None:
                raise RankError(f"rank {rank} died with exit code {process.exitcode}\n{_stack(folder, rank)}".strip())
        if failures:
            raise RankError(failures[0].text)
        is_complete = len(outcomes) == len(processes)
        if skips := [outcome for outcome in outcomes if outcome.kind != "returned"]:
            if is_complete or time.monotonic() > skips[0].time + _SECONDS_TO_FAIL_AFTER_A_SKIP:
                _skip(skips[0])
        elif is_complete:
            return
        elif time.monotonic() > deadline:
            raise RankError(f"the ranks did not finish within {timeout:g} s\n{_whereabouts(processes, folder)}")


def _skip(outcome: _RankEnding) -> NoReturn:
    __tracebackhide__ = True
    if pytest := sys.modules.get("pytest"):
        getattr(pytest, outcome.kind)(outcome.text)
    raise unittest.SkipTest(outcome.text)


def _whereabouts(processes: list[BaseProcess], folder: Path) -> str:
    """The stack of each rank that has not returned."""
    for process in processes:
        if process.pid is not None and process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(_SECONDS_TO_DUMP_STACKS)
    lines = []
    for rank in range(len(processes)):
        if (folder / f"{rank}.outcome").exists():
            lines.append(f"rank {rank} had returned")
        else:
            lines.append(f"rank {rank} was at:\n{_stack(folder, rank) or 'start-up'}")
    return "\n".join(lines)


def _stack(folder: Path, rank: int) -> str:
    """What faulthandler wrote, without the thread that watches the parent."""
    path = folder / f"{rank}.stack"
    threads = path.read_text(errors="replace").split("\n\n") if path.exists() else []
    return "\n".join(thread for thread in threads if _processes.__file__ not in thread).strip()
