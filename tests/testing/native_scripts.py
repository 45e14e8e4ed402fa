"""Pairs of training code, before and after the move to plain torch.

recording-with-layouts.pt holds fairscale's run of `check_recorded_split`, and recording-with-groups.pt that of
`check_recorded_groups`. Never record them again.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from compat.testing import assert_same_training
from tests.testing.scripts import Report, adam, network, without_randomness


def sharded(model=None, **options):
    model = network() if model is None else model
    fully_shard(model[0], **options)
    fully_shard(model, **options)
    return model, adam(model.parameters())


def replicated(model=None, **options):
    model = DistributedDataParallel(network() if model is None else model, **options)
    return model, adam(model.parameters())


def zero(model=None):
    model = DistributedDataParallel(network() if model is None else model)
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)


def not_averaged():
    model = network()
    return model, adam(model.parameters())


def recorded_native():
    """The plain torch form of `scripts.recorded_build`."""
    teacher = DistributedDataParallel(network())
    return *sharded(), teacher, ZeroRedundancyOptimizer(teacher.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)


def split_layers(library):
    parallel = library.nn.model_parallel
    parallel.initialize_model_parallel(2)
    return nn.Sequential(
        parallel.VocabParallelEmbedding(10, 6),
        parallel.ColumnParallelLinear(6, 8, gather_output=False),
        nn.Tanh(),
        parallel.RowParallelLinear(8, 6, input_is_parallel=True),
        nn.LayerNorm(6),
    )


def whole_layers():
    return nn.Sequential(nn.Embedding(10, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6))


def parallelized():
    """The model with torch's tensor parallelism, and the mesh of its copies."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    return parallelize_module(whole_layers(), mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()}), mesh["dp"]


def momentum(model):
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def token_step(model, optimizer, index):
    """The two ranks of a model-parallel group get the same tokens."""
    tokens = (torch.arange(6) * 3 + index + dist.get_rank() // 2) % 10
    optimizer.zero_grad()
    loss = (model(tokens) - torch.arange(36.0).sin().view(6, 6)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def check_recorded_split(path):
    assert_same_training(
        lambda library: momentum(without_randomness(split_layers(library))),
        token_step,
        native=lambda: momentum(parallelized()[0]),
        steps=2,
        record=path,
    )


def grouped(model, decay_of_matrices, decay_of_vectors):
    return [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": decay_of_matrices},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": decay_of_vectors},
    ]


def check_recorded_groups(path, native_groups):
    """The decay is too small to show in the weights. SGD has no state, so the groups may come in any order."""

    def build(library):
        model = library.nn.FullyShardedDataParallel(without_randomness(network()), flatten_parameters=False)
        matrices = [model[0].weight, model[2].weight]
        groups = [{"params": matrices, "weight_decay": 1e-3}, {"params": [model[0].bias, model[2].bias]}]
        return model, torch.optim.SGD(groups, lr=1e-3)

    def native():
        model = DistributedDataParallel(network())
        return model, torch.optim.SGD(native_groups(model), lr=1e-3)

    def reporting_step(model, optimizer, index):
        optimizer.zero_grad()
        loss = model(torch.arange(5.0) + index + dist.get_rank() / 2).square().mean()
        loss.backward()
        optimizer.step()
        return Report(loss.item())

    def save(model, optimizer, folder):
        weights = model.state_dict()
        if dist.get_rank() == 0:
            torch.save(weights, folder / "weights.pt")

    def load(model, optimizer, folder):
        model.module.load_state_dict(torch.load(folder / "weights.pt"))

    assert_same_training(build, reporting_step, native=native, steps=2, save=save, load=load, record=path)
