"""torch does not choose a pipeline's stages. Print the balance that the old code finds, and keep it as a constant.

The names in a Pipe's files depend on it. For a new model, this cuts the layers by their numbers of parameters.
"""

import itertools

import torch
from fairscale.nn.pipe.balance import balance_by_size, balance_by_time, blockpartition, profile
from torch import nn
from toy import batch


def balance_of(costs, stages):
    """The numbers of layers in the stages, such that the costliest stage is as cheap as it can be."""

    def highest_cost(edges):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise(edges))

    cuts = itertools.combinations(range(1, len(costs)), stages - 1)
    edges = min(([0, *cut, len(costs)] for cut in cuts), key=highest_cost)
    return [stop - start for start, stop in itertools.pairwise(edges)]


def layers():
    return nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8), nn.Linear(8, 8), nn.Linear(8, 8))


def before():
    cpu = torch.device("cpu")
    sizes = profile.profile_sizes(layers(), batch(0), chunks=1, param_scale=2, device=cpu)
    times = profile.profile_times(layers(), batch(0), timeout=0.01, device=cpu)
    assert len(times) == len(list(profile.layerwise_sandbox(layers(), cpu)))
    assert balance_by_time(4, layers(), batch(0), timeout=0.01, device=cpu) == [1, 1, 1, 1]
    return balance_by_size(2, layers(), batch(0), device=cpu), [len(b) for b in blockpartition.solve(sizes, 2)]


def after():
    sizes = [sum(map(torch.numel, layer.parameters())) for layer in layers()]  # or times, from torch.profiler
    return balance_of(sizes, 2), balance_of(sizes, 2)
