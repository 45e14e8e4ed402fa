"""Ask the installed transformers which tensors a model has.

It answers in a process of its own, so that its imports cost the conversion no memory. That process stays for later
questions, and ends with this one.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models.config import Entries
from compat.checkpoint.models.export import Shapes
from compat.checkpoint.options import option

_DEADLINE = 300  # seconds for one answer; the imports take ten, and the largest models as many again
_START = (
    "import json, runpy, sys; sys.path[:] = json.loads(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"
)
_TURN = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """The tensors of one class of transformers under one config."""

    shapes: Shapes
    shapes_in_files: Shapes = field(default_factory=dict)  # where `save_pretrained` writes other names
    ties: list[list[str]] = field(default_factory=list)  # the names of each parameter that has several
    computed: list[str] = field(default_factory=list)  # buffers that are not saved
    prefix: str = ""  # of the base model, within one that has a head
    may_lack: list[str] = field(default_factory=list)  # regular expressions for names
    may_have: list[str] = field(default_factory=list)
    embedding: str | None = None
    head: str | None = None  # the output projection


@dataclass(frozen=True)
class Answer:
    """What transformers says about one config."""

    blueprint: Blueprint | None = None  # None if transformers has no class of that name
    classes: list[str] = field(default_factory=list)  # those that take such a config
    settings: Entries = field(default_factory=dict)  # the keys that it has
    unknown: str | None = None  # why there is nothing to tell


def ask(config: Entries, class_name: str | None) -> Answer:
    """Have transformers build the class from the config. A config that it rejects is refused."""
    if not _is_installed():
        return Answer(unknown="transformers is not installed")
    reply = json.loads(_reply_to(json.dumps([config, class_name], sort_keys=True)))
    if "error" in reply:
        advice = f"Correct the config, in its file or with {option('config')}."
        raise MismatchError(f"has a config from which transformers builds no model ({reply['error']})", advice=advice)
    model = reply.pop("model", None)
    if model is None:
        return Answer(**reply)
    for key in ("shapes", "shapes_in_files"):
        model[key] = {name: tuple(shape) for name, shape in model[key].items()}
    return Answer(Blueprint(**model), **reply)


@functools.lru_cache(maxsize=32)
def _reply_to(request: str) -> str:
    """Send one line to the process, and return its answer. A process that gives none is ended."""
    with _TURN:
        process = _process_of(os.getpid())
        assert process.stdin is not None and process.stdout is not None
        deadline = threading.Timer(_DEADLINE, process.kill)
        deadline.daemon = True
        deadline.start()
        reply = ""
        try:
            print(request, file=process.stdin, flush=True)
            reply = process.stdout.readline()
        except OSError:
            pass  # it has ended
        finally:
            deadline.cancel()
            if not reply:
                _end(process, os.getpid())
                _process_of.cache_clear()
    if not reply:
        cause = "has a config with which transformers ran out of time or memory, or crashed"
        raise MismatchError(
            cause, advice="Check that the config is this model's, and that `import transformers` works."
        )
    return reply


def _is_installed() -> bool:
    try:
        return importlib.util.find_spec("transformers") is not None
    except (ImportError, ValueError):
        return False


@functools.cache
def _process_of(owner: int) -> "subprocess.Popen[str]":
    """Start the builder, once for each process `owner`.

    The current folder is not searched for modules, since it may be a checkpoint's.
    """
    paths = [path for path in sys.path if path and Path(path).resolve() != Path.cwd().resolve()]
    command = [sys.executable, "-I", "-c", _START, json.dumps(paths), str(Path(__file__).with_name("builder.py"))]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=environment, text=True, **pipes)
    atexit.register(_end, process, owner)
    return process


def _end(process: "subprocess.Popen[str]", owner: int) -> None:
    if os.getpid() == owner and process.returncode is None:
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
