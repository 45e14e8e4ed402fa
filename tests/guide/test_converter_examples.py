"""The examples of `convert`, `inspect` and `verify` run as the pages show them."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch

from compat.checkpoint import convert
from compat.migrate.cli import main
from tests.checkpoint import support
from tests.checkpoint.commands.whole_runs.layouts import shards
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of
from tests.checkpoint.sources.torch_fsdp.test_fixtures import CASES, assert_as_gathered, nets
from tests.checkpoint.trainers.test_envelopes import fairseq_envelope
from tests.guide.pages import MIGRATE, ROOT, block_named, blocks_in, run_examples, text_of

ARCHITECTURES = support.FIXTURES / "architectures"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def models():
    shutil.copytree(ARCHITECTURES / "llama2/input", "llama-2-70b")
    convert(ARCHITECTURES / "gpt2-fsdp/input", "run/step_500", format="dcp")
    Path("published-model").mkdir()
    shutil.copy(ARCHITECTURES / "gpt2-fsdp/gpt2.json", "published-model/config.json")


def test_the_page_on_converting_runs_and_shows_the_real_report(capsys):
    page = text_of("converting.md")
    assert run_examples(page) == 10
    (report,) = blocks_in(page, "text")
    assert report in capsys.readouterr().out


def test_the_readmes_example_script_converts():
    assert main(shlex.split((ROOT / "scripts/example").read_text().partition(MIGRATE)[2])) == 0


def test_the_loop_on_torch_alone_resumes_from_a_converted_folder():
    convert("examples/fsdp_checkpoint", "last")
    steps = []
    script = "import os\nfrom examples.model import build\nmodel, optimizer = build()\n"
    exec(script + block_named("going_native.md", "end, on torch alone"), scope := {"train": steps.append})
    assert steps == [5, 6]
    assert {int(state["step"]) for state in scope["optimizer"].state.values()} == {5}


@pytest.mark.slow
@pytest.mark.parametrize(("page", "count"), [("../README.md", 2), ("models.md", 5)])
def test_the_examples_of_models(models, page, count):
    assert run_examples(text_of(page)) == count


def test_the_examples_of_a_whole_run(tmp_path):
    shards(tmp_path / "run", "step_STEP/shard{}.pt", (1, 2))
    assert run_examples(text_of("sources.md", "A whole run")) == 3
    for folder in ("out", "half"):
        assert sorted(path.name for path in Path(folder).iterdir()) == ["step_1.safetensors", "step_2.safetensors"]


def test_the_examples_of_trainers():
    shutil.copytree(CASES / "verl-hybrid/input", "global_step_10/actor")
    shutil.copytree(CASES / "dinov2/input", "run")
    shutil.copy(nets.__file__, "net.py")
    assert run_examples(text_of("frameworks.md", "Convert a trainer's checkpoint")) == 2
    assert_as_gathered(torch.load("model.pt"), CASES / "dinov2", nets.net())


def test_the_example_of_fairseq(tmp_path):
    ranks = list(map(fairseq_envelope, support.language_ranks()[2]))
    support.save_all(tmp_path / "checkpoints", ranks, "checkpoint_last-shard{}.pt")
    assert run_examples(text_of("frameworks.md", "fairseq")) == 1


def test_the_examples_of_llama_and_opt(tmp_path):
    support.save_all(tmp_path / "llama", llama(2)[1], "consolidated.{:02}.pth")
    shutil.copytree(ARCHITECTURES / "opt-flat-2-parts/input", "opt")
    assert run_examples(text_of("frameworks.md", "Llama and OPT")) == 2


def test_the_example_of_a_plan(tmp_path):
    parts = [model_of({"a.qkv.weight": (6, 4), "a.down.weight": (4, 2)}).state_dict() for _ in range(2)]
    support.save_all(tmp_path / "parts", parts, "mp_rank_{}.pt")
    assert run_examples(text_of("frameworks.md", "Other models")) == 1
    assert torch.load("merged.pt")["model"]["a.qkv.weight"].shape == (12, 4)
