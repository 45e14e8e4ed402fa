"""Imports point one way, and the package works outside the checkout."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]

# From the bottom up. A module may import only from its own entry and from earlier ones.
LAYERS = {
    "compat": "_torch _bytecode _collectives _tables _imports checkpoint internal utils optim nn fair_dev run testing "
    "migrate",
    "compat.checkpoint": "errors policy plumbing stores layouts descriptions tensors options containers contents "
    "combining trainers transforms models sources outputs ranks live commands",
    "compat.checkpoint.sources": "save saved schemes evidence survey named opening trained_names wholeness extra "
    "assembly flat_parts parts model_factory model_fit own_envelope reader",
    "compat.checkpoint.live": "view load save",
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "compat").rglob("*.py") if "_site" not in path.parts}


def imports_of(path):
    """The modules that a file imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join([*package, *filter(None, [node.module])])
            yield from (f"{module}.{a.name}" if f"{module}.{a.name}" in MODULES else module for a in node.names)


def points_up(own, imported):
    if imported.split(".")[0] == "fairscale":
        return not own.startswith("compat.testing")
    for package, layers in LAYERS.items():
        if own.startswith(f"{package}.") and f"{imported}.".startswith(f"{package}."):
            if imported == package:  # its `__init__` stands above all that is in it
                return package != "compat"
            ours, theirs = (layers.split().index(name[len(package) + 1 :].split(".")[0]) for name in (own, imported))
            if ours != theirs:
                return ours < theirs
    return False


def test_every_folder_has_a_layer():
    for package, layers in LAYERS.items():
        inside = {name[len(package) + 1 :].split(".")[0] for name in MODULES if name.startswith(f"{package}.")}
        assert inside == set(layers.split()), package


def test_imports_point_one_way():
    edges = [(own, imported) for own, path in MODULES.items() for imported in imports_of(path)]
    assert edges and [edge for edge in edges if points_up(*edge)] == []


def test_there_is_no_import_cycle():
    graph = {own: set(imports_of(path)) & MODULES.keys() - {own} for own, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


@pytest.mark.parametrize(
    ("own", "imported"),
    [
        ("compat.checkpoint.live.load.x", "compat.nn.wrap"),
        ("compat.checkpoint.tensors.x", "compat.checkpoint.commands.conversion"),
        ("compat.checkpoint.tensors.x", "compat.checkpoint"),
        ("compat.checkpoint.sources.saved.x", "compat.checkpoint.sources.survey.listing"),
        ("compat.nn.x", "compat.testing"),
        ("compat.optim.x", "fairscale.optim"),
    ],
)
def test_the_check_sees_a_wrong_import(own, imported):
    assert points_up(own, imported)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout(origin, tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **{"cwd": tmp_path, **options})
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "compat", project / "compat", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", project)
        requirement = next(project.glob("dist/*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add the project"]):
            run("git", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-t",
        site,
        requirement,
    )

    files = {path.relative_to(project) for path in (project / "compat").rglob("*") if path.is_file()}
    assert [file for file in files if not (site / file).exists()] == []
    installed = {"env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import compat; print(compat.__file__)", **installed).startswith(str(site))
    convert = ["convert", ROOT / "examples/fsdp_checkpoint", "-o", "model.safetensors"]
    run(sys.executable, "-m", "compat.migrate", *convert, **installed)
    assert load_file(tmp_path / "model.safetensors")["head.weight"].shape == (50, 10)
