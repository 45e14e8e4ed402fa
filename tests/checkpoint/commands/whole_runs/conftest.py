import json
import shlex

import pytest

from compat.migrate.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def command(run, capsys):
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def listed(command):
    """Each checkpoint's entry, by name. The exit status must say whether all are in order."""

    def entries(line):
        status, out, _ = command(f"{line} --all --json")
        report = json.loads(out)
        assert "checkpoints" in report, report
        assert status == (0 if report["ok"] else 1)
        assert report["ok"] == all(entry["ok"] for entry in report["checkpoints"])
        assert len({entry["name"] for entry in report["checkpoints"]}) == len(report["checkpoints"])
        return {entry["name"]: entry for entry in report["checkpoints"]}

    return entries


@pytest.fixture
def states(listed):
    return lambda line: {name: entry["state"] for name, entry in listed(line).items()}
