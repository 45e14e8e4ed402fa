"""Train under torch's first FSDP, and save each rank's files beside what torch itself gathers.

`python -m tests.checkpoint.sources.torch_fsdp.runs FOLDER` wrote the fixtures.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

from compat.testing import run_ranks
from tests.checkpoint.sources.torch_fsdp import nets

BLOCKS = ("blocks.0", "blocks.1", "")


@dataclass(frozen=True)
class Run:
    kind: str  # "local", "sharded", "dtensor" or "full"
    orig: bool = False
    named: bool = False  # the state comes from FSDP.optim_state_dict
    apart: bool = False  # in verl's files, and not in dinov2's
    wrapped: tuple[str, ...] = BLOCKS  # the innermost first
    frozen: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    optimizer: Callable = nets.adamw
    hybrid: bool = False
    bf16: bool = False
    checkpointed: bool = False
    steps: int = 2
    model: Callable = nets.Net

    def plain(self):
        return nets.net(self.frozen, self.model)

    def plain_with_optimizer(self):
        model = self.plain()
        return model, self.optimizer(model)


def _options(run):
    options = {"device_id": torch.device("cpu"), "use_orig_params": run.orig}
    if run.bf16:
        options["mixed_precision"] = fsdp.MixedPrecision(param_dtype=torch.bfloat16)
    if run.hybrid:
        mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard"))
        groups = mesh.get_group("shard"), mesh.get_group("replicate")
        options |= {"device_mesh": mesh} if run.kind == "dtensor" else {"process_group": groups}
        options["sharding_strategy"] = fsdp.ShardingStrategy.HYBRID_SHARD
    elif run.kind == "dtensor":
        options["device_mesh"] = init_device_mesh("cpu", (dist.get_world_size(),))
    return options


def wrap(run):
    model, options = run.plain(), _options(run)
    ignored = [model.get_parameter(name) for name in run.ignored]
    for path in run.wrapped:
        module = model.get_submodule(path)
        inner = checkpoint_wrapper(module) if run.checkpointed and path else module
        wrapper = fsdp.FullyShardedDataParallel(inner, ignored_states=ignored or None, **options)
        if not path:
            return wrapper
        model.set_submodule(path, wrapper)
    return model


def train(model, optimizer, steps):
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(11, (4, 3), generator=generator)).float().square().mean().backward()
        optimizer.step()


def state_of(model, optimizer, kind, named):
    wrapper = fsdp.FullyShardedDataParallel
    # On CPU ranks, offloading copies nothing, and torch then gathers all moments into one buffer.
    config = getattr(fsdp, f"{kind.title()}OptimStateDictConfig")(offload_to_cpu=False)
    with wrapper.state_dict_type(model, fsdp.StateDictType[f"{kind.upper()}_STATE_DICT"], None, config):
        state = wrapper.optim_state_dict(model, optimizer) if named else optimizer.state_dict()
        return {"model": model.state_dict(), "optimizer": state}


def save(run, folder):
    """On every rank. The files go to `folder/input`, and torch's whole state to `folder/expected.pt`."""
    rank, world_size, files = dist.get_rank(), dist.get_world_size(), folder / "input"
    files.mkdir(parents=True, exist_ok=True)
    model = wrap(run)
    optimizer = run.optimizer(model)
    train(model, optimizer, run.steps)
    saved = state_of(model, optimizer, run.kind.replace("dtensor", "sharded"), run.named)
    if run.apart:
        extra = {"lr_scheduler": {"last_epoch": run.steps}, "rng": {"cpu": torch.tensor([rank], dtype=torch.uint8)}}
        for role, content in (("model", saved["model"]), ("optim", saved["optimizer"]), ("extra_state", extra)):
            torch.save(content, files / f"{role}_world_size_{world_size}_rank_{rank}.pt")
    else:
        torch.save({**saved, "iteration": run.steps}, files / f"model_0000001.rank_{rank}.pth")
    for group in optimizer.param_groups:
        group.pop("param_names", None)
    whole = state_of(model, optimizer, "full", named=True)
    if rank == 0:
        weights = {name: tensor.clone() for name, tensor in whole["model"].items()}
        torch.save({"model": weights, "optimizer": whole["optimizer"]}, folder / "expected.pt")


def save_all(runs, world_size, folder):
    def work(rank):
        warnings.simplefilter("ignore")  # it is deprecated
        for name, run in runs.items():
            save(run, folder / name)

    run_ranks(work, world_size, timeout=300)


if __name__ == "__main__":
    torch.set_num_threads(1)
    fixtures = Path(sys.argv[1])
    verl = Run("dtensor", apart=True, hybrid=True)
    save_all({"verl-hybrid": verl}, 4, fixtures)
    dinov2 = Run("local", orig=True, bf16=True, optimizer=nets.two_groups)
    save_all({"dinov2": dinov2, "local": Run("local"), "named": Run("sharded", named=True)}, 3, fixtures)
