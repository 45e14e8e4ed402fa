"""The examples of the test kit pass as a user would run them."""

import shutil
import subprocess
import sys

import pytest

from tests.guide.pages import ROOT, blocks_in, text_of

EXAMPLES = blocks_in(text_of("testing.md"))


def test_the_regression_test_is_under_20_lines():
    assert "assert_same_training(" in EXAMPLES[0]
    assert len(EXAMPLES[0].splitlines()) < 20


@pytest.mark.slow
def test_the_examples_pass_in_plain_pytest(tmp_path):
    (tmp_path / "test_migration.py").write_text("\n".join(EXAMPLES), encoding="utf-8")
    shutil.copytree(ROOT / "examples/fsdp_checkpoint", tmp_path / "old_run")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout
    assert f"{len(EXAMPLES)} passed" in done.stdout
    assert (tmp_path / "fairscale-run.pt").exists()
