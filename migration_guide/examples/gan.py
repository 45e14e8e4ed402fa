"""A generator and a discriminator, each with its own optimizer, in three kinds of sharded training.

    torchrun --nproc-per-node 2 gan.py --mode fsdp --steps 20 --folder run

Run it again with more steps, and it resumes from the folder. It runs on the CPU.
The files hold two models, so converting them takes keys:

    python -m compat.migrate convert run -o generator.pt --key generator.model --optimizer-key generator.optimizer
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

from compat.nn import FullyShardedDataParallel, ShardedDataParallel
from compat.optim import OSS

MODES = ("oss", "sharded_ddp", "fsdp")
NOISE, BATCH = 5, 16
ADAM = {"lr": 0.002, "betas": (0.5, 0.999)}


def generator() -> nn.Sequential:
    return nn.Sequential(nn.Linear(NOISE, 17), nn.Tanh(), nn.Linear(17, 2))


def discriminator() -> nn.Sequential:
    return nn.Sequential(nn.Linear(2, 13), nn.LeakyReLU(0.2), nn.Linear(13, 1))


class Network:
    """One model with its optimizer."""

    def __init__(self, model: nn.Sequential, mode: str) -> None:
        self.is_fsdp = mode == "fsdp"
        if self.is_fsdp:
            model[0] = FullyShardedDataParallel(model[0])
            self.model = FullyShardedDataParallel(model)
            self.optimizer = torch.optim.Adam(self.model.parameters(), **ADAM)  # after wrapping: it gets the shards
        else:
            self.optimizer = OSS(model.parameters(), optim=torch.optim.Adam, **ADAM)
            self.model = DistributedDataParallel(model) if mode == "oss" else ShardedDataParallel(model, self.optimizer)

    def descend(self, loss: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def state(self) -> dict | None:
        """What this rank saves. Every rank must call this."""
        if self.is_fsdp:
            return {
                "model": self.model.local_state_dict(),
                "metadata": self.model.local_metadata_dict(),  # lets the converter merge the shards
                "optimizer": self.optimizer.state_dict(),
            }
        self.optimizer.consolidate_state_dict()
        if dist.get_rank() != 0:
            return None
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict) -> None:
        (self.model.load_local_state_dict if self.is_fsdp else self.model.load_state_dict)(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def train_step(forger: Network, critic: Network, step: int) -> float:
    # Data that depends on the step alone lets a resumed run see what an uninterrupted one sees.
    random = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    real = torch.randn(BATCH, 2, generator=random) * 0.3 + 1
    fake = forger.model(torch.randn(BATCH, NOISE, generator=random))

    on_real, on_fake = critic.model(torch.cat([real, fake.detach()])).chunk(2)
    critic.descend(softplus(-on_real).mean() + softplus(on_fake).mean())
    loss = softplus(-critic.model(fake)).mean()
    forger.descend(loss)
    return loss.item()


def run(mode: str, steps: int, folder: Path) -> None:
    torch.manual_seed(0)  # every rank builds the same weights
    networks = {"generator": Network(generator(), mode), "discriminator": Network(discriminator(), mode)}
    file = folder / (f"rank{dist.get_rank()}.pt" if mode == "fsdp" else "last.pt")

    done = 0
    if file.exists():
        saved = torch.load(file)
        done = saved["step"]
        for name, network in networks.items():
            network.load(saved[name])

    for step in range(done, steps):
        loss = train_step(networks["generator"], networks["discriminator"], step)
        if dist.get_rank() == 0:
            print(f"step {step + 1}: generator loss {loss:.4f}")

    states = {name: network.state() for name, network in networks.items()}
    if None not in states.values():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({**states, "step": max(done, steps)}, file)
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small GAN, and resume it if the folder has a checkpoint.")
    parser.add_argument("--mode", choices=MODES, required=True)
    parser.add_argument("--steps", type=int, default=20, help="in all, those of earlier runs included")
    parser.add_argument("--folder", type=Path, required=True)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    run(arguments.mode, arguments.steps, arguments.folder)
    dist.destroy_process_group()
