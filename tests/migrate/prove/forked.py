"""A proof whose programs are functions on forked ranks. All but the launch is real, and no run imports torch anew."""

import importlib
import tempfile
from pathlib import Path

import torch

from compat.migrate.prove import _watcher
from compat.migrate.prove._folder import Side
from compat.migrate.prove._proof import CommandProof
from compat.migrate.prove._site._compat_endings import Ending
from compat.testing import RankError, run_ranks


class _Ended(BaseException):
    pass


def _end():
    raise _Ended


def prove(program, native=None, *, ranks=2, native_ranks=None, steps=3, record=None, jobs=1, atol=1e-6, rtol=1e-5):
    """The verdict on `program(library)`, against the shims or against `native()`. A run is `jobs` in a row."""

    def work(run, rank):
        _watcher._wait_to_be_ended = _end
        torch.seed()  # as in a new process
        watcher = _watcher.Watcher(run.path)
        watcher.notice_shims()
        if program is not None:
            watcher.notice_fairscale(importlib.import_module("fairscale"))
        try:
            native() if run.side is Side.NATIVE else program(importlib.import_module(run.side.library))
        except _Ended:
            return None
        Ending(run.path).write(None)
        return 0

    def launch(run):
        world_size = native_ranks if native_ranks and run.side is Side.NATIVE else ranks
        try:
            return [run_ranks(lambda rank: work(run, rank), world_size, timeout=60)[0] for _ in range(jobs)][-1]
        except RankError as error:
            print(error)
            return 1

    with tempfile.TemporaryDirectory() as scratch:
        options = {"steps": steps, "record": record, "atol": atol, "rtol": rtol}
        return CommandProof(launch, Path(scratch), is_native=native is not None, **options).verdict()
