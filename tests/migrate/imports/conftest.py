import argparse
from pathlib import Path

import pytest

from compat.migrate import imports


@pytest.fixture
def rewrite(tmp_path, monkeypatch, capsysbinary):
    """Runs the command in an empty folder, after writing the given files, and returns its status and output."""
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        parser = argparse.ArgumentParser()
        imports.add_arguments(parser)
        status = imports.run(parser.parse_args(words or ["."]))
        return status, capsysbinary.readouterr().out.decode("latin-1")

    return run
