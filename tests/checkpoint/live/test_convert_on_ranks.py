"""`convert` on several ranks."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from compat.checkpoint import DamagedError, DestinationError, convert
from compat.checkpoint.commands.conversion import convert_on
from compat.checkpoint.options import Reading, Writing
from compat.checkpoint.outputs import writer
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.ranks.group_team import GroupTeam
from compat.checkpoint.stores import locate
from compat.testing import run_ranks

CONVERT = ["-m", "compat.migrate", "convert"]


def torchrun(*arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def convert_together(team, source, dest, overwrite=False, **options):
    convert_on(team, source, Reading(), Output.choose(locate(dest), Writing(overwrite=overwrite, **options)))


def content(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def test_ranks_write_what_one_process_writes(legacy, tmp_path, monkeypatch):
    outputs = {"a.pt": {}, "b.safetensors": {}, "c": {}, "d": {"max_shard_size": 500}, "e.pt": {"keep_layout": True}}
    shutil.copytree(legacy / "described", tmp_path / "flipped")
    shard = tmp_path / "flipped" / "shard1.pt"
    data = bytearray(shard.read_bytes())
    data[data.index(torch.load(shard)["model"]["flat_param_0"].numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    counts, real = [], writer.write_blocks

    def work(rank):
        monkeypatch.setattr(writer, "write_blocks", lambda *given: counts.append(len(given[2])) or real(*given))
        monkeypatch.setattr(socket, "gethostname", lambda: f"machine-{rank}")
        team = GroupTeam([dist.group.WORLD])
        for name, options in outputs.items():
            convert_together(team, legacy / "described", tmp_path / "together" / name, **options)
        with pytest.raises(DamagedError, match=r"shard1.pt.*checksum"):
            convert_together(team, tmp_path / "flipped", tmp_path / "together" / "a.pt", overwrite=True)
        with pytest.raises(DestinationError, match="already exists"):
            convert_together(team, legacy / "described", tmp_path / "together" / "c")
        return counts

    assert all(all(counts) for counts in run_ranks(work, 3))
    assert sorted(os.listdir(tmp_path / "together")) == list(outputs)
    for name, options in outputs.items():
        convert(legacy / "described", tmp_path / name, **options)
        assert content(tmp_path / "together" / name) == content(tmp_path / name)


@pytest.mark.slow
def test_under_torchrun_one_rank_reports(legacy, tmp_path):
    done = torchrun(*CONVERT, legacy / "described", "-o", tmp_path / "together", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ok"]
    convert(legacy / "described", tmp_path / "alone")
    assert content(tmp_path / "together") == content(tmp_path / "alone")
    refused = torchrun(*CONVERT, legacy / "described", "-o", tmp_path / "together")
    assert refused.returncode != 0 and refused.stderr.count("already exists") == 1


@pytest.mark.slow
def test_one_rank_of_a_training_job_converts_alone_and_without_torch(legacy, tmp_path):
    command = [sys.executable, "-X", "importtime", *CONVERT, str(legacy / "described"), "-o", str(tmp_path / "a.pt")]
    (tmp_path / "job.py").write_text(
        "import os, subprocess\n"
        "from compat.migrate.cli import main\n"
        "if os.environ['RANK'] == '1':\n"
        f"    done = subprocess.run({command}, capture_output=True, text=True, check=True)\n"
        "    assert ' numpy\\n' in done.stderr and ' torch\\n' not in done.stderr\n"
        f"    assert main({[*command[5:-1], str(tmp_path / 'b.pt')]}) == 0\n"
    )
    done = torchrun(tmp_path / "job.py")
    assert done.returncode == 0, done.stderr
    assert content(tmp_path / "a.pt") == content(tmp_path / "b.pt")
