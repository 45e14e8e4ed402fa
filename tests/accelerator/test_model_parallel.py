"""The tensor-parallel layers on accelerators, against plain layers on the CPU."""

import torch
import torch.distributed as dist
from torch import nn

from compat.nn import model_parallel as parallel
from compat.nn.model_parallel.layers import ParallelEmbedding


def test_layers_and_cross_entropy(accelerators):
    def scenario(rank, device):
        parallel.initialize_model_parallel(dist.get_world_size())
        tokens = torch.tensor([0, 5, 7, 2])
        for embedding in (parallel.VocabParallelEmbedding, ParallelEmbedding):
            torch.manual_seed(0)
            plain = nn.Sequential(
                nn.Embedding(8, 4), nn.Linear(4, 6, False), nn.Linear(6, 4, False), nn.Linear(4, 8, False)
            )
            fills = [lambda weight, layer=layer: weight.data.copy_(layer.weight.data) for layer in plain]
            model = nn.Sequential(
                embedding(8, 4, init_method=fills[0]),
                parallel.ColumnParallelLinear(4, 6, False, gather_output=False, init_method=fills[1]),
                parallel.RowParallelLinear(6, 4, False, input_is_parallel=True, init_method=fills[2]),
                parallel.ColumnParallelLinear(4, 8, False, gather_output=False, init_method=fills[3]),
            ).to(device)
            ours = parallel.vocab_parallel_cross_entropy(model(tokens.to(device)), tokens.to(device)).mean()
            theirs = nn.functional.cross_entropy(plain(tokens), tokens)
            (ours.cpu() + theirs).backward()
            torch.testing.assert_close(ours.cpu(), theirs)
            torch.testing.assert_close(model[1].weight.grad.cpu(), plain[1].weight.grad.chunk(2)[rank])

    accelerators.run(scenario, selects_device=False)


def test_dropout_differs_only_inside_the_region(accelerators):
    def scenario(rank, device):
        parallel.initialize_model_parallel(dist.get_world_size())
        torch.manual_seed(0)
        parallel.model_parallel_cuda_manual_seed(0)
        with parallel.get_cuda_rng_tracker().fork():
            inside = torch.rand(4, device=device)
        return inside.tolist(), torch.rand(4, device=device).tolist()

    (inside, outside), (other_inside, other_outside) = accelerators.run(scenario)
    assert inside != other_inside and outside == other_outside
