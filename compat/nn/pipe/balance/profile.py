"""Measure the time and the memory that each layer of a Sequential needs in training."""

import copy
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat.nn._containers import map_tensors, tensors_in
from compat.nn.pipe._batches import Batch, as_batch, moved, split, tensors_of
from compat.nn.pipe._partition import run_partition
from compat.nn.pipe.skip.tracker import Skips


def layerwise_sandbox(module: nn.Sequential, device: torch.device) -> Iterator[nn.Module]:
    """A copy of each layer in turn, on `device` and in training mode."""
    for layer in module:
        yield copy.deepcopy(layer).to(device).train()


@torch.enable_grad()
def profile_times(module: nn.Sequential, sample: Batch, timeout: float, device: torch.device) -> list[int]:
    """Each layer's nanoseconds in forward and backward passes, over as many rounds as start within `timeout`."""
    if any(parameter.grad is not None for parameter in module.parameters()):
        raise ValueError("some parameter already has gradient. Balance the model before training it.")
    times = [0] * len(module)
    deadline = time.monotonic() + timeout
    while True:
        batch = moved(as_batch(sample, "The sample"), device)
        skips: Skips = {}
        for index, layer in enumerate(layerwise_sandbox(module, device)):
            batch, skips = _cut_off((batch, skips))
            start = _clock(device)
            batch, skips = run_partition(layer, batch, skips, f"layer {index}")
            if outputs := [tensor for tensor in tensors_of(batch) if tensor.requires_grad]:
                torch.autograd.backward(outputs, [tensor.detach() for tensor in outputs])
            times[index] += _clock(device) - start
        if time.monotonic() >= deadline:
            return times


@torch.enable_grad()
def profile_sizes(
    module: nn.Sequential, input: Batch, chunks: int, param_scale: float, device: torch.device
) -> list[int]:
    """Each layer's bytes: what a forward pass of one micro-batch leaves behind, plus the scaled parameters."""
    batch = moved(split(as_batch(input, "The input"), chunks)[0], device)
    skips: Skips = {}
    sizes = []
    for index, layer in enumerate(layerwise_sandbox(module, device)):
        given, arriving = _cut_off((batch, skips))
        saved: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):  # never unpacked
            batch, skips = run_partition(layer, given, arriving, f"layer {index}")
        outputs, inputs = tensors_in([batch, skips]), tensors_in([given, arriving])
        existing = _storages([*inputs, *_leaves(inputs), *layer.parameters(), *layer.buffers()])
        kept = _storages([*outputs, *saved, *_leaves(outputs)])
        saved.clear()  # the graph refers to this list, and its members to the graph
        activations = sum(size for address, size in kept.items() if address not in existing)
        sizes.append(int(activations + param_scale * sum(_storages(layer.parameters()).values())))
    return sizes


def _cut_off(inputs: tuple[Batch, Skips]) -> tuple[Batch, Skips]:
    """A copy without the earlier layers' graph, which a layer may change in place."""
    return map_tensors(inputs, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad).clone())


def _clock(device: torch.device) -> int:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter_ns()


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """The bytes at each address, so that views count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _leaves(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that the outputs' graph keeps alive to give them gradients."""
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    nodes = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


mirror_fairscale(__name__)
