"""The table of flags is the parsers', and every example in `--help` and in the guide parses."""

import argparse
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import compat.checkpoint
from compat.checkpoint.options import OPTIONS, Reading, options_of
from compat.migrate.arguments import parse
from compat.run import _launcher
from compat.testing import assert_same_training
from tests.guide.pages import MIGRATE, PAGES, ROOT, blocks_in, text_of

CONVERTER_COMMANDS = ("inspect", "convert", "verify")
COMMANDS = (*CONVERTER_COMMANDS, "imports", "audit", "prove")


def parser_of(*words):
    """The parser that answers `--help` after these words, where `run` stands for compat.run."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["compat.run", "--help"]),
        pytest.raises(SystemExit),
    ):
        if words == ("run",):
            _launcher.main()
        else:
            parse([*words, "--help"])
    return print_help.call_args.args[0]


def table_of_flags():
    """The flags, the commands and the keyword in each row."""
    rows = []
    for line in re.findall(r"^\| `-.*", text_of("commands.md", "Flags"), re.MULTILINE):
        flags, commands, keyword, _ = [cell.strip() for cell in line.strip("|").split("|")]
        rows.append((re.findall(r"`(-[-\w]+)", flags), commands.split(", "), keyword.strip("`")))
    return rows


def examples_of(parser):
    """The lines that end the parser's help."""
    _, examples = parser.format_help().split("\nexamples:\n")
    return [line.strip() for line in examples.splitlines()]


def assert_parses(line):
    assert line.startswith(MIGRATE), line
    words = shlex.split(line.removeprefix(MIGRATE), comments=True)
    assert parse(words).command == words[0]


@pytest.fixture
def in_a_project(tmp_path, monkeypatch):
    """The paths that the examples name exist. Each program fails unless it gets compat as fairscale."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program = "import compat.utils, fairscale.utils\nassert fairscale.utils is compat.utils\n"
    for folder in ("src", "package"):
        Path(folder).mkdir()
    Path("train.py").write_text(program)
    Path("package/train.py").write_text(program)
    Path("train.sh").write_text(f"#!/bin/sh\n{shlex.quote(sys.executable)} train.py\n")
    Path("train.sh").chmod(0o755)


def test_the_table_has_every_command():
    (subcommands,) = [action.choices for action in parser_of()._actions if action.dest == "command"]
    listed = set()
    for _, commands, _ in table_of_flags():
        listed.update(commands)
    assert set(COMMANDS) == set(subcommands) == listed - {"run"}


@pytest.mark.parametrize("command", [*COMMANDS, "run"])
def test_the_table_has_the_parsers_flags_and_no_others(command):
    listed = [flags for flags, commands, _ in table_of_flags() if command in commands]
    actions = [action for action in parser_of(command)._actions if action.option_strings and action.dest != "help"]
    assert sorted(listed) == sorted(action.option_strings for action in actions)


@pytest.mark.parametrize("command", [*CONVERTER_COMMANDS, "prove"])
def test_the_table_has_the_keyword_of_each_flag(command):
    function = assert_same_training if command == "prove" else getattr(compat.checkpoint, command)
    keywords = set(inspect.signature(function).parameters)
    if "reading_options" in keywords:
        keywords.update(option.name for option in options_of(Reading))
    listed = {flags[0]: keyword for flags, commands, keyword in table_of_flags() if command in commands}
    for action in parser_of(command)._actions:
        if not action.option_strings or action.dest == "help":
            continue
        expected = action.dest if action.dest in keywords else ""
        if action.dest in OPTIONS and OPTIONS[action.dest].default is True:
            expected += "=False"
        assert listed[action.option_strings[0]] == expected


@pytest.mark.parametrize("words", [(), *((command,) for command in COMMANDS)], ids=["overview", *COMMANDS])
def test_help_ends_with_examples_that_parse(in_a_project, words):
    examples = examples_of(parser_of(*words))
    assert len(examples) >= 2
    for line in examples:
        assert line.startswith(MIGRATE + " ".join(words))
        assert_parses(line)


def test_the_help_of_run_ends_with_the_guides_examples_and_they_run(in_a_project):
    examples = examples_of(parser_of("run"))
    assert examples == blocks_in(text_of("running.md"), "sh")[0].splitlines()
    for line in examples:
        _, arguments = line.split(" -m compat.run ")  # torchrun starts the same in each rank
        subprocess.run([sys.executable, "-m", "compat.run", *shlex.split(arguments)], check=True, timeout=60)


def test_every_command_in_the_guide_parses(in_a_project):
    script = "".join(blocks_in("".join(page.read_text(encoding="utf-8") for page in PAGES), "sh"))
    lines = [line for line in script.splitlines() if line.startswith(MIGRATE)]
    assert len(lines) > 20
    for line in lines:
        if "://" not in line:  # parsing a destination's URL would start its driver
            assert_parses(line)
