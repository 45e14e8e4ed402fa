"""The rewriter's report and patch, in pipes and on terminals."""

import argparse
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from compat.migrate import imports

CODES = "\x1b[31m\x07\x9b\r\n"


def run(*words):
    parser = argparse.ArgumentParser()
    imports.add_arguments(parser)
    return imports.run(parser.parse_args(words))


def test_check_and_diff_write_nothing(rewrite):
    code = b"# coding: latin-1\r\n# \xe9\r\nimport fairscale"
    assert rewrite({"a.py": code}, "--check", ".") == (1, "would rewrite a.py\nWould rewrite 1 file.\n")
    ending = "\n\\ No newline at end of file\n"
    patch = f"--- a.py\n+++ a.py\n@@ -1,3 +1,3 @@\n # coding: latin-1\r\n # é\r\n-import fairscale{ending}"
    assert rewrite({}, "--diff", ".") == (0, f"{patch}+import compat{ending}")
    assert Path("a.py").read_bytes() == code


@pytest.mark.parametrize("words", [["missing.py"], [".", "--check", "--diff"]])
def test_usage_errors(rewrite, words):
    with pytest.raises(SystemExit, match="2"):
        rewrite({}, *words)


def test_every_file_is_rewritten_though_nobody_reads_the_report(tmp_path, monkeypatch):
    files = [tmp_path / f"{'module_' * 20}{number}.py" for number in range(100)]
    for file in files:
        file.write_text("import fairscale\n")
    reader, writer = os.pipe()
    os.close(reader)
    with pytest.raises(BrokenPipeError), open(writer, "w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        run(str(tmp_path))
    assert {file.read_text() for file in files} == {"import compat\n"}


def test_control_codes_in_names_are_escaped(rewrite):
    files = {f"a{CODES}.py": "import fairscale", f"b{CODES}/x.py": "import fairscale", f"b{CODES}/compat.py": ""}
    output = rewrite(files, ".", "--check")[1]
    assert len(output.splitlines()) == 3 and all(line.isprintable() for line in output.split("\n"))
    assert output.count(r"\x1b[31m\x07\x9b\r\n") == 3


def test_a_patch_puts_no_control_codes_on_a_terminal(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("# \x1b[2J\nimport fairscale\n")
    screen, device = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(device, "w") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        run("--diff", str(tmp_path))
        text = b""
        while b"+import compat" not in text:
            text += shown.read(4096)
    assert rb"# \x1b[2J" in text and b"\x1b" not in text


@pytest.mark.parametrize(
    ("folder", "argument"),
    [(".", "."), (".", "./src"), (".", "link"), ("src", "."), ("docs", "../src"), ("docs", "{root}/src")],
)
def test_the_command_that_the_output_names_applies_the_patch(tmp_path, monkeypatch, capsysbinary, folder, argument):
    contents = {
        "plain.py": b"import %s\n",
        "deep/with space.py": b"# coding: latin-1\r\n# \xe9\r\nimport %s",
        f'é"\\{CODES}.py': b"# \x1b[2J\nimport %s\n",
    }
    for name in ("src/deep", "docs"):
        (tmp_path / name).mkdir(parents=True)
    for name, content in contents.items():
        (tmp_path / "src" / name).write_bytes(content % b"fairscale")
    (tmp_path / "link").symlink_to("src")
    subprocess.run(["git", "init", "-q", tmp_path], check=True, timeout=60)
    monkeypatch.chdir(tmp_path / folder)
    assert run("--diff", argument.format(root=tmp_path)) == 0
    patch, report = capsysbinary.readouterr()
    Path("FILE").write_bytes(patch)
    subprocess.run(report.decode().rpartition("run: ")[2], shell=True, check=True, timeout=60)
    assert {name: (tmp_path / "src" / name).read_bytes() for name in contents} == {
        name: content % b"compat" for name, content in contents.items()
    }
