"""The scripts that the guide shows for `compat.run` work in a real interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.guide.pages import GUIDE, ROOT, blocks_in, text_of
from tests.run.test_run import PROBE

LIKE_FAIRSEQ = """
from dataclasses import dataclass

@dataclass(repr=False)
class Common: ...

@dataclass
class Config:
    common: Common = Common()

def cli_main():
    import probe
    print("trained")
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")


def output_of_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_notebook_gets_the_alias_and_a_stand_in_for_a_name_without_a_shim():
    install, stand_in = blocks_in(text_of("running.md"))
    script = f"{install}{stand_in}from fairscale.nn.misc import OffloadModel{PROBE}print(OffloadModel)"
    assert output_of_python("-c", script) == "None\n"


def test_the_script_for_fairseq_allows_its_mutable_defaults():
    Path("fairseq_cli").mkdir()
    Path("fairseq_cli/train.py").write_text(LIKE_FAIRSEQ)
    Path("probe.py").write_text(PROBE)
    assert output_of_python("-m", "compat.run", GUIDE / "examples/fairseq_train.py") == "trained\n"
