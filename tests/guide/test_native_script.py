"""The script on the page on going native resumes under each of its wrappings."""

import re

import pytest
import torch

from compat.checkpoint import load
from compat.testing import run_ranks
from tests.guide.pages import block_named, text_of

START = block_named("going_native.md", "start")
END = block_named("going_native.md", "end")
STOCK_END = block_named("going_native.md", "end, on torch alone")
ZERO = block_named("going_native.md", "replicated")
SHARDED = block_named("going_native.md", "sharded")
TWO_DIMENSIONS = block_named("recipes.md", "two dimensions")

PLAIN = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)\n"
MESH = re.findall(r"`(mesh=init_device_mesh.*)`", text_of("going_native.md"))[0].replace("replicas, shards", "2, 2")
HYBRID = SHARDED.replace("(module)", f"(module, {MESH})")
ON_THE_SHIMS = f"import compat.nn\nmodel = compat.nn.FullyShardedDataParallel(model)\n{PLAIN}"


@pytest.mark.slow
def test_one_run_passes_through_every_example(tmp_path, monkeypatch):
    def run(folder, scripts, world_size):
        def work(rank):
            for script in scripts:
                exec(script, scope := {})
                torch.distributed.barrier()
            return scope["step"], torch.nn.utils.get_total_norm([p.grad for p in scope["model"].parameters()]).item()

        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        return run_ranks(work, world_size)[0]

    on_the_shims = START.replace("nn.utils.clip_grad_norm_(model.parameters(), ", "model.clip_grad_norm_(")
    run("moved", [on_the_shims + ON_THE_SHIMS + END, START + ZERO + END], 2)
    endings = [HYBRID + END, TWO_DIMENSIONS + END, TWO_DIMENSIONS + STOCK_END, SHARDED + STOCK_END, SHARDED + STOCK_END]
    assert run("moved", [START + ending for ending in endings], 4)[0] == 13
    assert run("plain", [START + PLAIN + END] * 7, 1) == (13, pytest.approx(1))  # so the limit was reached

    def final_weights(folder):
        exec(re.findall(r"^model = .*", START, re.MULTILINE)[0], scope := {"nn": torch.nn})
        load(tmp_path / folder / "last", scope["model"])
        return scope["model"].state_dict()

    torch.testing.assert_close(final_weights("moved"), final_weights("plain"), atol=2e-6, rtol=0)
