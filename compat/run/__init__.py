"""Answer `import fairscale` with compat, for programs that cannot be edited.

`python -m compat.run` does it for a whole program, in `_launcher.py`, and `install()` for a notebook. The alias itself
is in `_site`, which child processes find through PYTHONPATH.
"""

import importlib
import os
import sys

__all__ = ["install"]

# Everything that another interpreter needs, so that one entry of PYTHONPATH carries the alias to child processes.
ALIAS_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_site")


def install() -> None:
    """From now on `import fairscale` gives compat, here and in the processes that this one starts.

    Call it before anything imports fairscale. A second call does no harm.
    """
    loaded = sys.modules.get("fairscale")
    if loaded is None:
        sys.modules.pop("fairscale", None)  # an entry of None would block the import
    elif not hasattr(loaded, "_IS_ALIAS"):
        raise RuntimeError(
            f"The real fairscale is already imported ({getattr(loaded, '__file__', loaded)}). "
            "Restart Python, and call compat.run.install() before anything imports it."
        )
    if ALIAS_FOLDER not in sys.path:
        # Ahead of real fairscale's metadata. Programs expect their own folder to be the first entry.
        holds_metadata = any(name.startswith("fairscale-") for name in _listing(sys.path[0] if sys.path else ""))
        sys.path.insert(0 if holds_metadata else 1, ALIAS_FOLDER)
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != ALIAS_FOLDER] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([ALIAS_FOLDER, *others])
    importlib.import_module("_fairscale_alias").register()


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder or os.curdir)
    except OSError:
        return []
