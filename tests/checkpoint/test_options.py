"""Messages name options as their reader can pass them, and leave the user's own text alone."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import torch

import compat.checkpoint
from compat.checkpoint.options import OPTIONS, Caller, called_from, option
from compat.migrate.arguments import parse, reading_of
from tests.checkpoint.support import refusal

TREES = {path: ast.parse(path.read_text()) for path in Path(compat.checkpoint.__file__).parent.rglob("*.py")}


def calls_of_option(node):
    return [call for call in ast.walk(node) if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "option"]


def test_no_message_spells_a_flag_itself():
    flags = re.compile("|".join(rf"(?<![\w`-]){declared.flag}\b" for declared in OPTIONS.values()))
    for path, tree in TREES.items():
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        texts = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docstrings]
        assert [node.value for node in texts if flags.search(str(node.value))] == [], path


def test_messages_name_declared_options_and_only_when_they_are_needed():
    for path, tree in TREES.items():
        names = {call.args[0].value for call in calls_of_option(tree) if isinstance(call.args[0], ast.Constant)}
        assert names <= OPTIONS.keys(), path
        assert not any(calls_of_option(node) for node in tree.body if isinstance(node, ast.Assign)), path


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", "ema $(x) 'y'"),
        ("key", "-1"),
        ("include", ["a b", "*"]),
        ("rename", {r"(a)\.": r"\1"}),
        ("keep_experts", True),
    ],
)
def test_advice_can_be_pasted(name, value):
    assert eval(f"dict({option(name, value)})") == {name: value}
    with called_from(Caller.SHELL):
        words = shlex.split(option(name, value))
    assert getattr(reading_of(parse(["inspect", "source", *words])), name) == value


def test_load_has_its_own_name_for_the_model():
    with called_from(Caller.LOAD):
        assert option("model") == "saved_model="


def test_the_users_text_is_not_taken_for_a_flag(tmp_path):
    source = tmp_path / "train --dtype bfloat16/model.pt"
    source.parent.mkdir()
    torch.save({"a.weight": torch.ones(2)}, source)
    assert str(source) in refusal(source, tmp_path, source.parent.name, overwrite=True)
    assert "'head --bare', a pattern of include=" in refusal(source, tmp_path, include=["head --bare"])
