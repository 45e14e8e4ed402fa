"""Find a code base's files."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import compat
from compat.migrate.scan.source import interpreter_line
from compat.migrate.scan.texts import is_searched_as_text

_FOREIGN_FOLDERS = ("__pycache__", "dist-packages", "node_modules", "site-packages")
_ENVIRONMENT_MARKERS = ("conda-meta", "pyvenv.cfg")
_CI_FOLDERS = {
    ".actions",
    ".azure",
    ".azure-pipelines",
    ".binder",
    ".buildkite",
    ".ci",
    ".circleci",
    ".devcontainer",
    ".docker",
    ".forgejo",
    ".gitea",
    ".github",
    ".gitlab",
    ".jenkins",
    ".semaphore",
    ".travis",
    ".woodpecker",
}


def find_files(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """The files to read. Hidden folders, installed packages and links to folders are entered only as the root.

    The hidden folders of CI services are entered too, for all but their Python files.
    """
    if not root.is_dir():
        yield root
        return
    for folder, subfolders, files in os.walk(root, onerror=on_error):
        if is_copy_of_fairscale(Path(folder)):
            subfolders[:], files = [], ["__init__.py"]  # it stands for the whole folder
        subfolders[:] = sorted(name for name in subfolders if not _is_foreign(Path(folder, name)))
        is_hidden = not _CI_FOLDERS.isdisjoint(Path(folder).relative_to(root).parts)
        paths = (Path(folder, name) for name in sorted(files))
        yield from (path for path in paths if _is_read(path, is_hidden=is_hidden))


def _is_read(path: Path, *, is_hidden: bool) -> bool:
    if not os.path.isfile(path):
        return False
    if is_python(path):
        return not is_hidden
    return is_searched_as_text(path)


def _is_foreign(folder: Path) -> bool:
    """Whether a folder holds no code of the user's: it is hidden, or an environment, or installed packages."""
    is_environment = any(os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS)
    is_hidden = folder.name.startswith(".") and folder.name not in _CI_FOLDERS
    return is_hidden or folder.name in _FOREIGN_FOLDERS or is_environment


def is_copy_of_fairscale(folder: Path) -> bool:
    """Whether a folder is fairscale itself, which some projects, such as VISSL, ship."""
    parts = ("__init__.py", "nn/data_parallel", "optim/oss.py")
    has_its_name = os.path.basename(os.path.abspath(folder)) == "fairscale"
    return has_its_name and all(os.path.exists(folder / part) for part in parts)


def is_python(path: Path) -> bool:
    return path.suffix in (".py", ".pyi", ".pyw") or b"python" in interpreter_line(path)


def hiding_module(path: Path, root: Path, *, is_script: bool) -> Path | None:
    """A module of the user's that `import compat` in this file may find in place of the package."""
    path, root = Path(os.path.abspath(path)), Path(os.path.abspath(root))
    for folder in path.parents:
        is_package = os.path.exists(folder / "__init__.py")
        # Inside a package it is `package.compat`, unless the folder comes onto the path with a script.
        if (not is_package or (is_script and folder == path.parent)) and (module := users_compat(folder)):
            return module
        if not is_package and root not in folder.parents:
            break
    return None


def users_compat(folder: Path) -> Path | None:
    """The file of a module or package in a folder that is called compat, and is not this project."""
    candidates = (folder / "compat.py", folder / "compat" / "__init__.py")
    return next((path for path in candidates if os.path.isfile(path) and not path.samefile(compat.__file__)), None)
