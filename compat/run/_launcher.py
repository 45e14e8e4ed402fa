"""Start a program as `python` would, with the alias in place."""

import argparse
import builtins
import importlib.util
import os
import pkgutil
import runpy
import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

import compat
from compat.run import install

_EXAMPLES = """\
examples:
  python -m compat.run train.py --epochs 3
  python -m compat.run -m package.train
  python -m compat.run ./train.sh
  torchrun --nproc-per-node 8 -m compat.run train.py
"""


def main() -> None:
    """Run the script, module or command that the command line names."""
    parser = argparse.ArgumentParser(
        prog="python -m compat.run",
        usage="%(prog)s (SCRIPT | -m MODULE | COMMAND) [ARGS...]",
        description="Run a program in which `import fairscale` gives compat.\nARGS go to the program as they are.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    words = sys.argv[1:]
    start = next((index for index, word in enumerate(words) if not word.startswith("-")), len(words))
    # torch.distributed.launch puts this ahead of the script's name.
    from_launcher = [word for word in words[:start] if word.startswith(("--local-rank=", "--local_rank="))]
    options = parser.parse_args([word for word in words[:start] if word not in from_launcher])
    if start == len(words):
        parser.error("name a script, a module or a command")
    program = words[start]
    sys.argv = [program, *from_launcher, *words[start + 1 :]]

    if options.is_module:
        _run_module(program, parser)
    elif _is_python(program):
        _run_script(program)
    elif command := shutil.which(program):
        install()
        try:
            os.execv(command, sys.argv)
        except OSError as error:
            parser.error(f"{command} cannot be started: {error.strerror}. Check its #! line.")
    elif os.path.isdir(program):
        parser.error(f"{program} has no __main__.py. Name a script inside it.")
    elif os.path.exists(program):
        parser.error(f"{program} is not Python. Put its interpreter first, as in: {parser.prog} bash {program}")
    else:
        parser.error(f"{program} is neither a file nor a command")


def _is_python(path: str) -> bool:
    """Whether Python can run a path. It cannot run a binary, another `#!` line, or a folder without __main__.py."""
    if not os.path.exists(path):
        return False
    if archive := pkgutil.get_importer(os.path.abspath(path)):
        return archive.find_spec("__main__") is not None
    if path.endswith((".py", ".pyc")) or not os.path.isfile(path):  # a pipe can be read only once
        return True
    with open(path, "rb") as file:
        head = file.read(256)
    return b"python" in head.splitlines()[0] if head.startswith(b"#!") else b"\0" not in head


def _run_module(name: str, parser: argparse.ArgumentParser) -> None:
    install()
    spec = _find_module(name)
    if spec is None:
        parser.error(f"there is no module named {name}")
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
    code = None
    if spec and spec.loader and hasattr(spec.loader, "get_code"):
        code = spec.loader.get_code(spec.name)
    if spec is None or code is None:
        parser.error(f"{name} has no code to run. Name a module, or a package with a __main__.py.")
    sys.argv[0] = spec.origin or name
    _run_as_main(code, spec, __file__=spec.origin, __loader__=spec.loader, __package__=spec.parent)


def _find_module(name: str) -> ModuleSpec | None:
    """A module's spec, or None. It goes level by level, so that an ImportError always comes from a package's code."""
    package = name.rpartition(".")[0]
    if not all(name.split(".")):
        return None
    if package and ((spec := _find_module(package)) is None or spec.submodule_search_locations is None):
        return None
    return importlib.util.find_spec(name)


def _run_script(script: str) -> None:
    path = os.path.abspath(script)
    is_archive = pkgutil.get_importer(path) is not None  # a folder or a zip file with a __main__.py
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = path if is_archive else os.path.dirname(os.path.realpath(path))
        _warn_of_namesake(sys.path[0])
    install()
    if is_archive or path.endswith(".pyc"):
        runpy.run_path(path, run_name="__main__")
        return
    loader = SourceFileLoader("__main__", path)
    _run_as_main(loader.source_to_code(loader.get_data(path), path), None, __file__=path, __loader__=loader)


def _run_as_main(code: CodeType, spec: ModuleSpec | None, **attributes: object) -> None:
    """Run code as `__main__`. runpy would take that away while threads and exit handlers still need it to pickle."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(attributes, __spec__=spec, __cached__=spec and spec.cached, __builtins__=builtins)
    exec(code, vars(module))


def _warn_of_namesake(folder: str) -> None:
    spec = PathFinder.find_spec("compat", [folder])
    if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(compat.__file__):
        print(
            f"compat.run: `import compat` will not give {spec.origin}, because this package has the same name. "
            "Rename that module if the program imports it so.",
            file=sys.stderr,
        )
