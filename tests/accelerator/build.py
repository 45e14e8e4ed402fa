"""Compile the simulated accelerator for this Python and torch, once: python -m tests.accelerator.build"""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

NAME = "simulated_accelerator"
SOURCES = Path(__file__).parent / "simulation"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "compat-tests")
COMPILER = os.environ.get("CXX", "c++")


def has_compiler():
    return shutil.which(COMPILER) is not None


@functools.cache
def built_extension():
    """The path of the extension for these sources and this installation of torch."""
    sources = b"".join(path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]))
    digest = hashlib.sha256(sources + f"{torch.__file__} {torch.__version__}".encode()).hexdigest()[:16]
    target = CACHE / f"{NAME}-{digest}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers come at the same time
        if not target.exists():
            draft = target.with_suffix(".draft")
            subprocess.run(_command(draft), check=True)
            draft.rename(target)
    return target


def _command(target):
    from torch.utils import cpp_extension

    includes = [*cpp_extension.include_paths(), sysconfig.get_paths()["include"]]
    return [
        COMPILER,
        *("-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-DUSE_DISTRIBUTED"),
        *(f"-I{folder}" for folder in includes),
        SOURCES / "extension.cpp",
        *(f"-L{folder}" for folder in cpp_extension.library_paths()),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),  # for Python's own symbols
        *("-o", target),
    ]


if __name__ == "__main__":
    print(built_extension())
