"""The guide's examples of the shims train, and resume where they say so."""

import math
import runpy
import subprocess
import sys

import pytest
import torch

from compat.testing import run_ranks
from tests.guide.pages import GUIDE, blocks_in, text_of

(HYBRID,) = blocks_in(text_of("fsdp.md"))


def run_example(name):
    """Run a file of the guide's examples, and return its variables."""
    return runpy.run_path(str(GUIDE / "examples" / f"{name}.py"))


def has_all_gradients(name):
    return all(parameter.grad is not None for parameter in run_example(name)["model"].parameters())


gan = run_example("gan")


@pytest.mark.parametrize("name", ["pipe", "skip_connections", "adascale"])
def test_an_example_for_one_process_trains(name):
    assert has_all_gradients(name)


def test_the_example_of_experts_trains():
    assert run_ranks(lambda rank: has_all_gradients("experts"), 2) == [True, True]


@pytest.mark.slow
def test_the_example_of_model_parallelism_learns_the_same_at_every_size():
    losses = []
    for size in (1, 2, 4):
        losses += run_ranks(lambda rank: run_example("model_parallel")["loss"].item(), size)
    assert losses == pytest.approx([losses[0]] * 7, abs=2e-6)
    assert losses[0] < math.log(32) - 0.1


def test_the_hybrid_example_gives_replicas_the_same_shards():
    def shards(rank):
        torch.manual_seed(rank)
        exec(HYBRID, scope := {})
        return torch.cat([parameter.detach() for parameter in scope["model"].parameters()]).tolist()

    first, second, *replicas = run_ranks(shards, 4)
    assert first != second and replicas == [first, second]


@pytest.mark.parametrize(("name", "parameters"), [("oss", 2), ("fsdp", 4)])
def test_an_example_resumes_at_another_world_size(name, parameters, tmp_path, monkeypatch):
    def train(rank):
        run_example(name)

    monkeypatch.chdir(tmp_path)
    for steps, world_size in ((10, 2), (20, 3)):
        run_ranks(train, world_size)
        state = torch.load("last.pt")["optimizer"]["state"]
        assert [entry["step"] for entry in state.values()] == [steps] * parameters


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


@pytest.mark.slow
@pytest.mark.parametrize("mode", gan["MODES"])
def test_a_resumed_gan_ends_where_the_uninterrupted_one_ends(runs, mode):
    files = sorted((runs / mode / "straight").iterdir())
    assert len(files) == (3 if mode == "fsdp" else 1)
    tolerance = 2e-6 if mode == "oss" else 0  # torch's DDP adds in another order in a process's first step
    for file in files:
        resumed = torch.load(runs / mode / "resumed" / file.name)
        torch.testing.assert_close(tensors(resumed), tensors(torch.load(file)), rtol=0, atol=tolerance)


@pytest.mark.slow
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
