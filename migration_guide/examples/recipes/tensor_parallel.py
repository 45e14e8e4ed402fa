"""Model-parallel layers become torch.nn's own with a plan, and their groups a device mesh.

The layers start from other random values: fairscale's default is `xavier_normal_` and a zero bias. A layer with a
`stride` holds several fused projections. Make those separate layers. recipes.md adds FSDP and clipping.
"""

import torch
import torch.distributed as dist
from fairscale.nn import model_parallel as mpu
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from toy import batch

TOKENS = torch.arange(6) * 3 % 10


def cosines(weight):
    """The same start for both sides, which no order of drawing can change."""
    weight.detach().copy_(torch.arange(weight.numel()).cos().view_as(weight) / 2)


def before_layers():
    mpu.initialize_model_parallel(2)
    model = nn.Sequential(
        mpu.VocabParallelEmbedding(10, 8, init_method=cosines),
        mpu.ColumnParallelLinear(8, 16, gather_output=False, init_method=cosines),
        nn.Tanh(),
        mpu.RowParallelLinear(16, 8, input_is_parallel=True, init_method=cosines),
    )
    positions = mpu.layers.ParallelEmbedding(6, 8, init_method=cosines)
    head = mpu.ColumnParallelLinear(8, 10, gather_output=False, init_method=cosines)
    optimizer = torch.optim.SGD(nn.ModuleList([model, positions, head]).parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        logits = head(model(TOKENS) + positions(torch.arange(6)))
        loss = mpu.vocab_parallel_cross_entropy(logits, TOKENS.flip(0)).mean()
        loss.backward()
        optimizer.step()
    weight = model[1].get_master_weight()
    mpu.destroy_model_parallel()
    return loss.detach(), weight


def after_layers():
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    positions, head = nn.Embedding(6, 8), nn.Linear(8, 10)
    layers = nn.ModuleList([model, positions, head])
    for name, parameter in layers.named_parameters():
        (nn.init.zeros_ if name.endswith("bias") else cosines)(parameter)
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(), "3": RowwiseParallel()}
    parallelize_module(model, mesh, plan)
    parallelize_module(positions, mesh, ColwiseParallel(output_layouts=Replicate()))
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        logits = head(model(TOKENS) + positions(torch.arange(6)))
        with loss_parallel():  # around the backward pass too
            loss = nn.functional.cross_entropy(logits, TOKENS.flip(0))
            loss.backward()
        optimizer.step()
    return loss.full_tensor().detach(), model[1].weight.full_tensor().detach()


def before_groups():
    mpu.initialize_model_parallel(2)
    assert mpu.initialize.model_parallel_is_initialized()
    groups = [mpu.get_data_parallel_group(), mpu.get_pipeline_parallel_group(), mpu.get_model_parallel_group()]
    places = [mpu.get_data_parallel_rank(), mpu.get_model_parallel_rank(), mpu.get_model_parallel_src_rank()]
    sizes = [mpu.get_data_parallel_world_size(), mpu.get_model_parallel_world_size()]
    stages = mpu.get_pipeline_parallel_ranks()
    mpu.destroy_model_parallel()
    return [dist.get_process_group_ranks(group) for group in groups], places, sizes, stages


def after_groups():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 1, 2), mesh_dim_names=("dp", "pp", "tp"))
    groups = [mesh.get_group("dp"), mesh.get_group("pp"), mesh.get_group("tp")]
    places = [mesh.get_local_rank("dp"), mesh.get_local_rank("tp"), dist.get_global_rank(mesh.get_group("tp"), 0)]
    sizes = [mesh["dp"].size(), mesh["tp"].size()]
    stages = mesh["pp"].mesh.tolist()
    return [dist.get_process_group_ranks(group) for group in groups], places, sizes, stages


def output_and_gradient(copy, reduce, scatter, gather):
    """Pass a tensor through all four mappings, with a factor of each rank's own inside the parallel regions."""
    inputs, factor = batch(0, rank=0).requires_grad_(), 2 + dist.get_rank()
    output = gather(scatter(reduce(copy(inputs) * factor)) * factor)
    output.square().mean().backward()
    return output.detach(), inputs.grad


def before_mappings():
    mpu.initialize_model_parallel(2)
    result = output_and_gradient(
        mpu.copy_to_model_parallel_region,
        mpu.mappings.reduce_from_model_parallel_region,
        mpu.mappings.scatter_to_model_parallel_region,
        mpu.gather_from_model_parallel_region,
    )
    mpu.destroy_model_parallel()
    return result


def after_mappings():
    mesh = init_device_mesh("cpu", (2,))
    return output_and_gradient(
        lambda x: DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()]),
        lambda x: DTensor.from_local(x, mesh, [Partial()]).full_tensor(),
        lambda x: DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(x.dim() - 1)]).to_local(),
        lambda x: DTensor.from_local(x, mesh, [Shard(x.dim() - 1)]).full_tensor(),
    )
