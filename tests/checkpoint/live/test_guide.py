"""The examples of the guide's page on going native."""

import re
from pathlib import Path

import pytest
import torch

from compat.checkpoint import load
from compat.testing import run_ranks
from tests.checkpoint.live.harness import assert_same

PAGE = Path(__file__).parents[3] / "migration_guide" / "going_native.md"


@pytest.mark.slow
def test_one_run_passes_through_every_example(tmp_path, monkeypatch):
    start, end, *wrappings, stock = re.findall(
        r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8").partition("## Resuming in accelerate")[0], re.DOTALL
    )
    plain = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)\n"
    assert len(wrappings) == 10

    def run(folder, scripts, world_size):
        def work(rank):
            for script in scripts:
                exec(script, scope := {})
            return scope.get("state", {}).get("extra")

        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        return run_ranks(work, world_size)

    scripts = [start + wrapping + end for wrapping in wrappings]
    run("moved", scripts[:6], 2)
    assert run("moved", [*scripts[6:], start + wrappings[5] + stock], 4) == [{"step": 20}] * 4
    run("plain", [start + plain + end] * 10, 1)
    models = []
    for folder in ("moved", "plain"):
        exec(start[start.index("model = ") :], scope := {"nn": torch.nn})
        assert load(tmp_path / folder / "last", scope["model"]) == {"step": 20}
        models.append(scope["model"].state_dict())
    assert_same(*models, atol=2e-6)
