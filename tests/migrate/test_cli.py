"""Exit codes, and what goes to which stream."""

import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
import torch

from compat.migrate.cli import main
from tests.checkpoint.support import assert_matches, language_ranks, save_all


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer, ranks = language_ranks()
    save_all(tmp_path / "my run", ranks)
    return model, optimizer


@pytest.fixture
def command(run, capsys):
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_inspect_explains_and_its_next_command_works(run, command):
    status, out, err = command("inspect 'my run'")
    assert (status, err) == (0, "")
    for words in (
        "FSDP shards, 4 ranks",
        "714 parameters",
        "26 float32",
        "head.weight = embed.weight",
        "Adam",
        "step 2",
    ):
        assert words in out
    assert command(out.split("python -m compat.migrate ")[1])[0] == 0
    assert_matches(torch.load("converted.pt"), *run)
    assert "needs no conversion" in command("inspect converted.pt")[1]


@pytest.mark.parametrize("line", ["inspect 'my run'", "convert 'my run' -o new.pt", "verify 'my run' out.pt"])
def test_json_is_one_object_for_success_and_for_refusal(line, command):
    command("convert 'my run' -o out.pt")
    with open("chatty.py", "w") as file:
        file.write("print('importing')\nfrom tests.checkpoint.fixture_models import Language\n")
    status, out, _ = command(f"{line} --json --model chatty.py:Language")
    assert status == 0 and json.loads(out).items() >= {"ok": True, "ranks": 4, "parameters": 714}.items()
    assert not os.path.exists("__pycache__")
    os.remove("my run/shard2.pt")
    status, out, err = command(f"{line.replace('new.pt', 'newer.pt')} --json")
    assert status == 1 and json.loads(out)["ok"] is False
    assert "rank 2 is missing" in json.loads(out)["cause"] and len(err.splitlines()) == 2


def test_verify_exits_with_1_on_a_difference(command):
    command("convert 'my run' -o out.safetensors --dtype bf16")
    assert command("verify 'my run' --dtype bf16 out.safetensors")[0] == 0
    status, out, _ = command("verify 'my run' out.safetensors")
    assert status == 1 and "embed.weight" in out and "26 differences" in out


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ("-o out.CKPT", None),
        ("-o out --format pt", None),
        ("-o out.v2", [".metadata", "__0_0.distcp"]),
        ("-o out --max-shard-size 1GiB", ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]),
    ],
)
def test_the_format_follows_the_destination(options, files, run, command):
    assert command(f"convert 'my run' {options}")[0] == 0
    if files is None:
        assert_matches(torch.load(options.split()[1]), *run)
    else:
        assert sorted(os.listdir(options.split()[1])) == files


@pytest.mark.parametrize(
    "line",
    [
        "",
        "convert x",
        "verify x",
        "convert x -o y --format onnx",
        "convert x -o y --dtype int8",
        "convert x -o y.pt --max-shard-size 1GB",
        "convert x -o y --max-shard-size lots",
        "convert x -o y.safetensors --keep-layout",
    ],
)
def test_usage_errors_exit_with_2(line, command):
    with pytest.raises(SystemExit) as stop:
        command(line)
    assert stop.value.code == 2


def test_names_from_a_file_put_no_control_codes_on_the_terminal(command):
    weight = torch.ones(2)
    torch.save({"model": {"a\x1b[2J.weight": weight, "../b\x07.weight": weight}, "\x1b]0;x": range(1)}, "odd\x1b.pt")
    for line in ("inspect odd*", "convert odd* -o out", "convert odd* -o out.safetensors", "inspect odd* --key gone"):
        assert all(line.isprintable() for text in command(line)[1:] for line in text.split("\n"))


def test_progress_goes_to_a_terminal_only(run):
    command = [sys.executable, "-m", "compat.migrate", "convert", "my run", "--overwrite", "--json", "-o", "out.pt"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    reader, terminal = pty.openpty()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.set_blocking(reader, False)
    assert b"converting" in os.read(reader, 10_000) and json.loads(done.stdout)["verified"]
    os.close(reader)
    os.close(terminal)
