"""The examples of the guide's page on FSDP."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compat.testing import run_ranks

GUIDE = Path(__file__).parents[2] / "migration_guide"
GAN = GUIDE / "examples" / "gan.py"
gan = runpy.run_path(str(GAN))
EXAMPLE, HYBRID = re.findall(r"```python\n(.*?)```", (GUIDE / "fsdp.md").read_text(encoding="utf-8"), re.DOTALL)


def test_the_hybrid_example_gives_replicas_the_same_shards():
    def shards(rank):
        torch.manual_seed(rank)
        exec(HYBRID, scope := {})
        return torch.cat([parameter.detach() for parameter in scope["model"].parameters()]).tolist()

    first, second, *replicas = run_ranks(shards, 4)
    assert first != second and replicas == [first, second]


def test_the_example_resumes_at_another_world_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps, world_size in ((10, 2), (20, 3)):
        run_ranks(lambda rank: exec(EXAMPLE, {}), world_size)
        assert [entry["step"] for entry in torch.load("last.pt")["optimizer"]["state"].values()] == [steps] * 4


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each mode without a break, and with one after which new processes resume."""
    folder = tmp_path_factory.mktemp("gan")

    def run(*plans):
        for mode in gan["MODES"]:
            for name, steps in plans:
                gan["run"](mode, steps, folder / mode / name)

    run_ranks(lambda rank: run(("straight", 6), ("resumed", 3)), 3)
    run_ranks(lambda rank: run(("resumed", 6)), 3)
    return folder


def tensors(saved):
    networks = [saved[name] for name in ("generator", "discriminator")]
    return [[dict(network["model"]), network["optimizer"]["state"]] for network in networks]


@pytest.mark.parametrize("mode", gan["MODES"])
def test_a_resumed_gan_ends_where_the_uninterrupted_one_ends(runs, mode):
    files = sorted((runs / mode / "straight").iterdir())
    assert len(files) == (3 if mode == "fsdp" else 1)
    tolerance = 2e-6 if mode == "oss" else 0  # torch's DDP adds in another order in a process's first step
    for file in files:
        resumed = torch.load(runs / mode / "resumed" / file.name)
        torch.testing.assert_close(tensors(resumed), tensors(torch.load(file)), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["generator", "discriminator"])
def test_the_gans_files_convert_to_the_same_plain_network_in_every_mode(runs, name, tmp_path):
    results = []
    for mode in gan["MODES"]:
        output = tmp_path / f"{mode}.pt"
        keys = ["--key", f"{name}.model", "--optimizer-key", f"{name}.optimizer"]
        command = [sys.executable, "-m", "compat.migrate", "convert", runs / mode / "resumed", "-o", output, *keys]
        subprocess.run(command, check=True, timeout=60)
        converted = torch.load(output)
        model = gan[name]()
        optimizer = torch.optim.Adam(model.parameters())
        model.load_state_dict(converted["model"])
        optimizer.load_state_dict(converted["optimizer"])
        results.append([(parameter.detach(), optimizer.state[parameter]) for parameter in model.parameters()])
        assert [state["step"] for _, state in results[-1]] == [6] * 4
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=2e-6)
