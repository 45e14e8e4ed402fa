"""The pages on converting say what the code does."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from compat.checkpoint import convert
from compat.migrate.cli import main
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of, opt, save_opt
from tests.checkpoint.trainers.test_envelopes import fairseq_envelope

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "migration_guide"
ARCHITECTURES = support.FIXTURES / "architectures"
COMMAND = "python -m compat.migrate "
CONVERTING = re.compile(f"{COMMAND}(convert|inspect|verify)")  # the proofs have tests of their own
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def run_page(page):
    """Its commands and its Python, from top to bottom. Returns how many examples ran."""
    count = 0
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S):
        if language == "json":
            Path("plan.json").write_text(text)
        elif language == "python":
            exec(text, {})
            count += 1
        elif language == "sh":
            for line in (line for line in text.splitlines() if CONVERTING.search(line)):
                assert main(shlex.split(line.partition(COMMAND)[2], comments=True)) == 0, line
                count += 1
    return count


def put_models_here():
    shutil.copytree(ARCHITECTURES / "llama2/input", "llama-2-70b")
    shutil.copytree(ARCHITECTURES / "opt-flat-2-parts/input", "opt")
    convert(ARCHITECTURES / "gpt2-fsdp/input", "run/step_500", format="dcp")
    Path("published-model").mkdir()
    shutil.copy(ARCHITECTURES / "gpt2-fsdp/gpt2.json", "published-model/config.json")


def test_the_page_on_converting(in_a_copy):
    assert run_page(GUIDE / "converting.md")


def test_the_page_on_models(in_a_copy):
    put_models_here()
    assert run_page(GUIDE / "models.md")


def test_the_readme(in_a_copy, capsys):
    put_models_here()
    assert run_page(ROOT / "README.md") >= 2
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert shown in capsys.readouterr().out
    assert main(shlex.split((ROOT / "scripts/example").read_text().partition(COMMAND)[2])) == 0


def test_the_page_on_frameworks(in_a_copy):
    ranks = list(map(fairseq_envelope, support.language_ranks()[2]))
    support.save_all(in_a_copy / "checkpoints", ranks, "checkpoint_last-shard{}.pt")
    support.save_all(in_a_copy / "llama", llama(2)[1], "consolidated.{:02}.pth")
    save_opt(in_a_copy / "opt", *support.trained(opt()), 3)
    save_opt(in_a_copy / "opt-flat", *support.trained(opt()), 1, keys=["model"])
    Path("opt_model.py").write_text("from tests.checkpoint.test_tensor_parallel import opt as build")
    parts = [model_of({"a.qkv.weight": (6, 4), "a.down.weight": (4, 2)}).state_dict() for _ in range(2)]
    support.save_all(in_a_copy / "parts", parts, "mp_rank_{}.pt")
    assert run_page(GUIDE / "frameworks.md")
    assert torch.load("merged.pt")["model"]["a.qkv.weight"].shape == (12, 4)


def test_every_quoted_refusal_is_in_the_code():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "compat/checkpoint").rglob("*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    rows = [line.split("|")[1] for line in (GUIDE / "refusals.md").read_text().splitlines() if line.startswith("| `")]
    quoted = [words for row in rows for words in re.findall("`(.*?)`", row)]
    assert len(quoted) > 50 and [words for words in quoted if words not in texts] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(GUIDE.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
