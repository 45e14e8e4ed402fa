"""The guide's recipes that resume fairscale's files in accelerate, in Lightning and with stock dcp."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from compat.checkpoint import load
from compat.testing import run_ranks
from compat.testing._oracle import prepared_fairscale
from tests.guide.pages import block_named

SAVED_AT, STEPS = 2, 6

COMMON = f"""
import torch
import torch.distributed as dist
from torch import nn

SAVED_AT, STEPS = {SAVED_AT}, {STEPS}

def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

def trainers_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)

def loss_of(model, step):
    generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
    return model(torch.randn(4, 5, generator=generator)).square().mean()

def whole(model):
    state = model.state_dict()
    return {{name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}}
"""

# accelerate offers FSDP only on accelerators. This lifts that check, and its own code does the rest.
ALLOW_FSDP_ON_CPU = """
import accelerate

def with_fsdp(stock=accelerate.Accelerator, **options):
    accelerator = stock(**options)
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    return accelerator

accelerate.Accelerator = with_fsdp
"""

ACCELERATE = """
model = network()
optimizer, scheduler = trainers_of(model)
{recipe}
assert isinstance(model, {strategy})
for step in range(first_step, STEPS):
    optimizer.zero_grad()
    accelerator.backward(loss_of(model, step))
    optimizer.step()
    scheduler.step()
resumed = whole(accelerator.unwrap_model(model))
"""

LIGHTNING = """
{recipe}
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer, scheduler = trainers_of(self.model)
        return [optimizer], [dict(scheduler=scheduler, interval="step")]

    def training_step(self, batch):
        return loss_of(self.model, SAVED_AT + self.global_step)

def fit(steps, ckpt_path):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy={strategy}, max_steps=steps, callbacks=[ResumeOldRun()],
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(Module(), [0, 1], ckpt_path=ckpt_path)
    return trainer

fit(2, None).save_checkpoint("own.ckpt")
resumed = whole(fit(STEPS - SAVED_AT, "own.ckpt").lightning_module.model)
"""


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    """The folder of fairscale's shards, and the weights at which its run ended."""
    folder = tmp_path_factory.mktemp("old_run")

    def train(rank):
        exec(COMMON, scope := {})
        torch.manual_seed(0)
        model = prepared_fairscale().nn.FullyShardedDataParallel(scope["network"]())
        optimizer, scheduler = scope["trainers_of"](model)
        for step in range(STEPS):
            if step == SAVED_AT:
                saved = {"model": model.local_state_dict(), "metadata": model.local_metadata_dict(), "step": step}
                saved.update(optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict())
                torch.save(saved, folder / f"shard{dist.get_rank()}.pt")
            optimizer.zero_grad()
            scope["loss_of"](model, step).backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    return folder, run_ranks(train, 2)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "script", "strategy"),
    [
        ("accelerate", ACCELERATE, "nn.parallel.DistributedDataParallel"),
        ("accelerate", ALLOW_FSDP_ON_CPU + ACCELERATE, "dist.fsdp.FSDPModule"),
        ("lightning", LIGHTNING, "'ddp'"),
        ("lightning", LIGHTNING, "ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)"),
    ],
    ids=["accelerate-ddp", "accelerate-fully_shard", "lightning-ddp", "lightning-fully_shard"],
)
def test_the_run_ends_where_fairscales_did(old_run, tmp_path, name, script, strategy):
    folder, expected = old_run
    (tmp_path / "old_run").symlink_to(folder)

    def resume(rank):
        os.chdir(tmp_path)
        os.environ["ACCELERATE_USE_CPU"] = "1"
        exec(
            COMMON + script.format(recipe=block_named("recipes.md", name), strategy=strategy),
            scope := {"__name__": "train"},
        )
        return scope["resumed"]

    for resumed in run_ranks(resume, 2):
        torch.testing.assert_close(resumed, expected, atol=2e-6, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_drops_the_state_of_a_frozen_parameter_and_load_keeps_it(old_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("last").symlink_to(old_run[0])

    def steps_of_frozen_weight(code):
        exec(COMMON, scope := {"load": load})
        model = scope["model"] = scope["network"]()
        optimizer = scope["optimizer"] = scope["trainers_of"](model)[0]
        model[0].requires_grad_(False)
        exec(code, scope)
        assert optimizer.state[model[2].weight]["step"] == SAVED_AT
        return optimizer.state[model[0].weight].get("step")

    assert steps_of_frozen_weight(block_named("load_and_save.md", "stock")) is None
    assert steps_of_frozen_weight("load('last', model, optimizer)") == SAVED_AT
