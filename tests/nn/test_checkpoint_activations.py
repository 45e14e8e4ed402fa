"""checkpoint_wrapper against the same module without it."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat.nn import FlattenParamsWrapper, checkpoint_wrapper
from compat.nn.checkpoint import is_checkpointing, is_recomputing
from compat.nn.checkpoint.checkpoint_activations import disable_checkpointing
from compat.nn.checkpoint.checkpoint_utils import patch_batchnorm
from tests.accelerator.harness import Accelerators


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        self.runs = []

    def forward(self, x, *, debug=1):  # torch's checkpoint has a keyword of this name too
        self.runs.append((is_checkpointing(), is_recomputing()))
        return {"value": self.body(x) * debug, "label": "text"}


def train(model, device):
    torch.manual_seed(1)
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        total = sum(model(torch.randn(4, 3, device=device), debug=scale)["value"].square().sum() for _ in range(2))
    total.backward(retain_graph=True)
    total.backward()
    return scale.grad, [parameter.grad for parameter in model.parameters()], dict(model.state_dict()), torch.rand(1)


def assert_training_is_unchanged(device, offload):
    layer = Layer().to(device)
    assert checkpoint_wrapper(layer, offload_to_cpu=offload) is layer
    torch.testing.assert_close(train(layer, device), train(Layer().to(device), device), rtol=0, atol=0)
    assert layer.runs == [(True, False)] * 2 + [(False, True)] * 4


@pytest.mark.parametrize("offload", [False, True])
def test_gradients_statistics_and_random_numbers_are_unchanged(offload):
    assert_training_is_unchanged("cpu", offload)


@pytest.mark.parametrize("offload", [False, True])
def test_the_same_on_a_gpu(offload):
    """The simulated accelerator has no autocast, and no generator of its own."""
    Accelerators(are_simulated=False).run(lambda rank, device: assert_training_is_unchanged(device.type, offload), 1)


def test_only_the_inputs_are_kept():
    def saved_by(layer):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
            layer(x=torch.randn(4, 3))
        return [shape for shape in shapes if shape.numel()]

    assert saved_by(checkpoint_wrapper(Layer())) == [(4, 3)]
    assert saved_by(checkpoint_wrapper(Layer(), offload_to_cpu=True)) == []  # its own hooks took them


def test_a_module_runs_once_where_nothing_needs_recomputing():
    frozen, flattened = (FlattenParamsWrapper(checkpoint_wrapper(Layer())) for _ in range(2))
    flattened(frozen.requires_grad_(False)(torch.randn(4, 3))["value"])["value"].sum().backward()
    assert (len(frozen.runs), len(flattened.runs)) == (1, 2)
    layer = checkpoint_wrapper(Layer())
    with disable_checkpointing():
        layer(torch.randn(4, 3))["value"].sum().backward()
    with torch.no_grad():
        layer(torch.randn(4, 3))
    assert layer.runs == [(False, False)] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_its_own_weights_and_the_original_is_freed_at_once(duplicate):
    layer = checkpoint_wrapper(Layer())
    twin, reference = duplicate(layer), weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert reference() is None
    finally:
        gc.enable()
    twin(torch.randn(4, 3))["value"].sum().backward()
    assert len(twin.runs) == 2


class Counting(nn.Linear):
    def __init__(self, counts_now):
        super().__init__(3, 3)
        self.counts_now = counts_now
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        result = super().forward(x)
        if self.counts_now():
            self.count += 1
        return result


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("counts_now", [is_checkpointing, is_recomputing, torch.is_grad_enabled])
def test_an_update_after_the_last_activation_happens_once(counts_now):
    layer = checkpoint_wrapper(Counting(counts_now))
    (layer(torch.ones(3)) + layer(torch.ones(3))).sum().backward()
    assert layer.count == 2


def test_patch_batchnorm_counts_a_batch_once_under_reentrant_checkpointing():
    norm = nn.BatchNorm1d(3)
    handles = patch_batchnorm(norm)
    checkpoint(norm, torch.randn(4, 3, requires_grad=True), use_reentrant=True).sum().backward()
    assert norm.num_batches_tracked == 1 and norm.track_running_stats
    for handle in handles:
        handle.remove()
    checkpoint(norm, torch.randn(4, 3, requires_grad=True), use_reentrant=True).sum().backward()
    assert norm.num_batches_tracked == 3
