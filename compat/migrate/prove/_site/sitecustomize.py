"""Python runs this at start-up in each process of a run. That can be any Python, so the syntax here is old."""

import os
import sys


def _start():  # type: () -> None
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    __import__("_compat_prove").start()
    # This file hides the next of its name. compat.run puts its own ahead of this one, and then runs this one.
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != here])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if sys.version_info >= (3, 10):  # noqa: UP036
    _start()
