"""Ranks that run one program after another for one side. They are replaced after an error or a hang."""

import datetime
import functools
import importlib
import logging
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from compat._torch.accelerator import hide_accelerator
from compat.testing import fairscale_on_cpu
from tests.accelerator import simulation
from tests.random_programs.other_shims import INTERPRETERS
from tests.random_programs.training import train

HANG, DEATH = "a hang", "the death of a rank"

_SECONDS_TO_START = 120
_SECONDS_FOR_OTHER_RANKS_TO_FAIL = 0.3
_SHARED_IMPORTS = [__name__, "torch._dynamo", "fairscale.nn", "compat.nn.data_parallel.fully_sharded_data_parallel"]


@dataclass
class Side:
    """What a rank knows of itself."""

    name: str  # "compat", "fairscale" or "plain torch"
    rank: int
    device: torch.device

    @functools.cached_property
    def library(self):
        if self.name == "plain torch":
            return None
        for module in ("nn", "optim.grad_scaler"):
            importlib.import_module(f"{self.name}.{module}")
        return importlib.import_module(self.name)

    @functools.cached_property
    def hybrid_groups(self):
        """Shard groups of one rank, with all ranks as replicas."""
        return dist.new_subgroups(1)[0], dist.group.WORLD


class Ranks:
    """`size` ranks that all compute on the first device of `device_type`: "cpu", "cuda" or the simulation's."""

    def __init__(self, name, size, device_type, scratch):
        self._name, self._size, self._device_type, self._scratch = name, size, device_type, scratch
        self._processes, self._pipes = [], []

    def run(self, program, folder, seconds):
        """The traces of all ranks in one dict, or else the text of the first error."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((program, folder))
        answers = self._collect(seconds)
        errors = [answer for answer in answers if isinstance(answer, str)]
        if errors or len(answers) < self._size:
            self.stop()
            return DEATH if DEATH in errors else next(iter(errors), HANG)
        trace = {}
        for answer in answers:
            trace.update(answer)
        return trace

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        # A fork is quick, but CUDA cannot follow one, and autograd must not have run before it.
        context = multiprocessing.get_context("spawn" if self._device_type == "cuda" else "forkserver")
        context.set_forkserver_preload(_SHARED_IMPORTS)
        store = Path(tempfile.mkdtemp(dir=self._scratch), "store")
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = (self._name, rank, self._size, self._device_type, store, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        answers = self._collect(_SECONDS_TO_START)
        if answers != [{}] * self._size:
            self.stop()
            raise RuntimeError(f"the ranks of {self._name} did not start: {answers}")

    def _collect(self, seconds):
        waiting, answers, deadline = list(self._pipes), [], time.monotonic() + seconds
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            waiting.remove(ready[0])
            try:
                answers.append(ready[0].recv())
            except (EOFError, OSError):
                answers.append(DEATH)
            if isinstance(answers[-1], str):
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_RANKS_TO_FAIL)
        return answers


def _serve(name, rank, size, device_type, store, pipe):
    try:
        side = _join(name, rank, size, device_type, store)
        pipe.send({})
        while True:
            program, folder = pipe.recv()
            torch.manual_seed(program.seed)
            if program.kind in INTERPRETERS:
                trace = INTERPRETERS[program.kind](program, side)
            else:
                trace = train(program, side, folder)
            if "compile" in program.extras:
                torch._dynamo.reset()
            pipe.send(trace)
    except EOFError:
        os._exit(0)  # fairscale's threads can hang an ordinary exit
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        words = " ".join(str(error).split())
        pipe.send(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {words}")
        pipe.poll(None)  # until killed: leaving would make the other ranks report the lost connection first


def _join(name, rank, size, device_type, store):
    silence = os.open(os.devnull, os.O_WRONLY)  # fairscale prints whole models and stacks
    for stream in (sys.stdout, sys.stderr):
        os.dup2(silence, stream.fileno())
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"] = "0"
    if name == "fairscale" and device_type != "cuda":
        device_type = "cpu"  # it knows no other accelerator
        fairscale_on_cpu.install()
    backend = _prepare_device(device_type, size)
    dist.init_process_group(backend, store.as_uri(), datetime.timedelta(seconds=120), size, rank)
    return Side(name, rank, torch.device("cpu" if device_type == "cpu" else f"{device_type}:0"))


def _prepare_device(device_type, size):
    """The backend for ranks that share this device. NCCL takes only one rank for each GPU."""
    if device_type == "cpu":
        hide_accelerator()
        return "gloo"
    if device_type == simulation.DEVICE_TYPE:
        simulation.install()
        return simulation.BACKEND
    torch.cuda.set_device(0)
    torch.backends.cudnn.allow_tf32 = False  # the judges need all of float32
    return "nccl" if size == 1 else "gloo"
