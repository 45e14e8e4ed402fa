"""Each recipe in the guide's examples gives fairscale's numbers on plain torch, and shows all that points to it."""

import ast
import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch

import compat.run
from compat._tables.members import MEMBERS
from compat._tables.names import SHIMS
from compat._tables.successors import RECIPES, SUCCESSORS, advice_for
from compat.testing import run_ranks
from compat.testing._kit.runs import LibraryCheck
from compat.testing._oracle import prepared_fairscale

FOLDER = Path(__file__).parents[2] / RECIPES
NAMES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "toy")
# The shims stand in where fairscale 0.4.13 needs CUDA, or no longer has the name.
ON_THE_SHIMS = ("balance", "parallel_dropout", "broadcast_object")


def names_used_before(recipe):
    """The names and attributes in the code of a recipe that runs on fairscale."""
    used = set()
    for function in ast.parse((FOLDER / f"{recipe}.py").read_text()).body:
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("after"):
            used |= {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(function)}
    return used


def test_every_shim_and_every_member_is_in_its_recipe():
    recipes = {name: member.successor.recipe for name, member in MEMBERS.items()}
    by_advice = {successor.advice: successor.recipe for successor in SUCCESSORS.values()}
    for module, shims in SHIMS.items():
        recipes |= {f"{module}.{name}": by_advice[advice_for(f"{module}.{name}")] for name in shims}
    used = {recipe: names_used_before(recipe) for recipe in NAMES}
    assert [path for path, recipe in recipes.items() if path.rpartition(".")[2] not in used[recipe]] == []


def test_the_guide_links_every_recipe():
    page = (FOLDER.parents[1] / "recipes.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"(examples/recipes/{name}.py)" not in page] == []


def use_the_shims():
    for name in [name for name in sys.modules if name.partition(".")[0] == "fairscale"]:
        del sys.modules[name]
    compat.run.install()


def functions_of(path, prefix):
    functions = runpy.run_path(str(path))
    return {name.removeprefix(prefix): value for name, value in functions.items() if name.startswith(prefix)}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_both_sides_give_the_same(name, tmp_path, monkeypatch):
    path = FOLDER / f"{name}.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    importlib.import_module("fairscale")  # once, and not in each rank

    def before(rank):
        use_the_shims() if name in ON_THE_SHIMS else prepared_fairscale()
        return {case: function() for case, function in functions_of(path, "before").items()}

    def after(rank):
        if name in ON_THE_SHIMS:
            use_the_shims()
        functions = functions_of(path, "after")
        with LibraryCheck(None).watching():
            return {case: function() for case, function in functions.items()}

    expected = run_ranks(before, 2, timeout=60)
    assert expected[0]
    torch.testing.assert_close(run_ranks(after, 2, timeout=60), expected, rtol=2e-6, atol=2e-6)
