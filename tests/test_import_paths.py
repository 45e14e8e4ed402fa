"""fairscale's names under the prefix `compat`: shims, old paths, and errors that name a replacement."""

import ast
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import compat
from compat._tables import names
from compat._tables.replacements import REPLACEMENTS


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def import_name(path):
    module, _, name = f"compat.{path}".rpartition(".")
    namespace = {}
    exec(f"from {module} import {name}", namespace)
    return namespace[name]


def test_every_shim_is_where_the_tables_say():
    for module, shims in names.SHIMS.items():
        for name in shims:
            assert callable(import_name(f"{module}.{name}"))
    for package, exports in names.EXPORTS.items():
        for name in exports:
            assert import_name(f"{package}.{name}") is import_name(f"{names.home(name, package)}.{name}")
            assert name in dir(importlib.import_module(f"compat.{package}"))


def test_a_star_import_brings_no_submodule():
    importlib.import_module("compat.nn.model_parallel.random")
    namespace = {}
    exec("from compat.nn.model_parallel import *", namespace)
    assert list(namespace) == ["__builtins__"]


@pytest.mark.parametrize(("old", "today"), names.OLD_PATHS.items())
def test_an_old_path_is_todays_module(old, today):
    module = importlib.import_module(f"compat.{old}")
    assert module is importlib.import_module(f"compat.{today}")
    assert module.__spec__.name == f"compat.{today}"
    assert all(names.has_shim(f"{old}.{name}") for name in names.SHIMS[today])


def test_a_subpackage_does_not_hide_the_function_of_its_name():
    importlib.import_module("compat.nn.wrap.auto_wrap")
    assert inspect.isfunction(import_name("nn.wrap"))
    assert inspect.isfunction(import_name("nn.wrap.auto_wrap"))


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [
        ("from compat.nn import PipeRPCWrapper", "torch.distributed.pipelining"),
        ("from compat.nn.pipe import rpc", "torch.distributed.pipelining"),
        ("import compat.nn.pipe.async_pipe", "torch.distributed.pipelining"),
        ("from compat.nn.pipe.skip import skippable", "tuples between the layers"),
        ("compat.nn.PipeRPCWrapper(None)", "torch.distributed.pipelining"),
        ("from compat.optim import OSS, Adam", "torch.optim.Adam"),
        ("from compat.optim.grad_scaler import OptState", "torch.amp.GradScaler"),
        ("from compat.utils.testing import GPT2", "torch.testing"),
        ("from compat.experimental.nn import OffloadModel", "CPUOffloadPolicy"),
        ("from compat.experimental.nn.data_parallel import SlowMoDistributedDataParallel", "model_averaging"),
        ("compat.experimental.tooling.layer_memory_tracker", "torch.profiler"),
    ],
)
def test_a_name_without_a_shim_names_its_replacement(statement, replacement):
    with pytest.raises(ImportError, match=replacement):
        exec(statement, {"compat": compat})


def test_every_listed_absence_is_explained():
    for path in REPLACEMENTS:
        if not names.has_shim(path):
            with pytest.raises(ImportError, match=r"compat has no shim for .* Use "):
                import_name(path)


def fairscale_names():
    """Every module of the installed fairscale, with its public definitions and what its packages export."""
    root = Path(importlib.import_module("fairscale").__file__).parent
    for file in sorted(root.rglob("*.py")):
        is_package = file.stem == "__init__"
        parts = (file.parent if is_package else file.with_suffix("")).relative_to(root).parts
        tree = ast.parse(file.read_bytes())
        found = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        if is_package:
            imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
            found += [alias.name for node in imports if node.module != "typing" for alias in node.names]
        if parts and not parts[-1].startswith("_"):
            yield ".".join(parts)
        yield from (".".join([*parts, name]) for name in found if name[0] not in "_*")


def test_every_name_of_fairscale_has_a_shim_or_a_replacement():
    for path in fairscale_names():
        if names.has_shim(path):
            assert import_name(path)
        else:
            assert names.explain_absence(path), path
            with pytest.raises(ImportError, match=r"compat has no shim for .* Use "):
                import_name(path)


def test_probing_stays_sane():
    assert not hasattr(compat.nn, "PipeRPCWrapper")
    assert getattr(compat.optim, "Adam", None) is None
    assert not hasattr(compat.nn, "misspelt")
    assert importlib.util.find_spec("compat.nn.misspelt") is None
    assert dict(inspect.getmembers(compat.optim))["OSS"] is compat.optim.oss.OSS
    assert "oss" in {module.name for module in pkgutil.iter_modules(compat.optim.__path__)}
    group = pickle.loads(pickle.dumps(import_name("utils.testing.DummyProcessGroup")(rank=1, size=2)))
    assert (group.rank(), group.size()) == (1, 2)


def test_importing_is_light_and_installs_no_hook():
    run_python(
        """
import sys
hooks = list(sys.meta_path), list(sys.path_hooks), list(sys.path)
import compat, compat.nn, compat.optim, compat._tables.arguments, compat._tables.names
sys.path_importer_cache.clear()
assert compat.utils.testing.DummyProcessGroup
assert hooks == (sys.meta_path, sys.path_hooks, sys.path)
assert "torch" not in sys.modules and "fairscale" not in sys.modules
"""
    )
