"""Each kind of activation checkpointing leaves what a plain run leaves, whatever changes between its two runs."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from compat.utils.testing import DummyProcessGroup
from torch import nn

from compat.nn import FlattenParamsWrapper, FullyShardedDataParallel, Pipe, checkpoint_wrapper
from compat.nn.checkpoint import is_recomputing
from compat.nn.model_parallel.random import checkpoint
from tests.accelerator.harness import Accelerators

KINDS = {
    "checkpoint_wrapper": checkpoint_wrapper,
    "Pipe": lambda layer: Pipe(nn.Sequential(layer), [1], devices=["cpu"], checkpoint="always"),
    "model parallel": lambda layer: lambda inputs: checkpoint(layer, inputs),
}


class Averaging(nn.Linear):
    """Computes with a moving average of its inputs, and then updates it."""

    def __init__(self, update):
        super().__init__(3, 3)
        self._update = update
        self.register_buffer("mean", torch.ones(3))

    def forward(self, inputs):
        output = super().forward(inputs * self.mean.clone()).sin()
        if torch.is_grad_enabled():
            self._update(self, inputs.detach().mean(0))
        return output


class Caching(nn.Linear):
    """Grows a table when it needs to, as rotary embeddings do."""

    def __init__(self):
        super().__init__(3, 3)
        self.length = 0
        self.register_buffer("table", torch.zeros(0, 1))

    def forward(self, inputs):
        if len(inputs) > self.length:
            self.length = len(inputs)
            self.register_buffer("table", torch.linspace(1, 2, self.length)[:, None])
        return super().forward(inputs * self.table[: len(inputs)]).sin()


LAYERS = {
    "replaced": lambda: Averaging(lambda layer, mean: setattr(layer, "mean", layer.mean + mean)),
    "in place": lambda: Averaging(lambda layer, mean: layer.mean.add_(mean)),
    "through data": lambda: Averaging(lambda layer, mean: layer.mean.data.add_(mean)),
    "cache": Caching,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
}


def assert_like_a_plain_run(build, wrap, backward):
    results = []
    for prepare in (wrap, lambda layer: layer):
        torch.manual_seed(0)
        layer = build()
        inputs = torch.randn(4, 3, requires_grad=True)
        backward(prepare(layer), layer, inputs)
        results.append([inputs.grad, [parameter.grad for parameter in layer.parameters()], list(layer.buffers())])
    torch.testing.assert_close(*results)


def two_calls_twice_backward(run, layer, inputs):
    total = run(inputs[:2]).square().sum() + run(inputs).square().sum()
    total.backward(retain_graph=True)
    total.backward()


def frozen_for_one_call(run, layer, inputs):
    total = run(inputs).square().sum()
    layer.requires_grad_(False)
    total = total + run(inputs).sum()
    layer.requires_grad_(True)
    total.backward()


def evaluating_before_backward(run, layer, inputs):
    total = run(inputs).square().sum()
    layer.eval()
    total.backward()
    assert not layer.training


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_buffer_is_updated_once_and_both_runs_compute_with_the_same_values(kind, layer):
    assert_like_a_plain_run(LAYERS[layer], KINDS[kind], two_calls_twice_backward)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backward", [frozen_for_one_call, evaluating_before_backward])
def test_freezing_and_modes_count_as_they_were_in_the_forward_pass(kind, backward):
    assert_like_a_plain_run(lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh()), KINDS[kind], backward)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.temperature, self.context = 1.0, torch.ones(3)
        self.register_buffer("mask", torch.ones(3))

    def forward(self, inputs):
        return (super().forward(inputs * self.context) * self.mask / self.temperature).sin()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["temperature", "context", "mask"])
def test_an_attribute_or_buffer_that_is_assigned_between_two_calls_counts_as_it_was_in_each(kind, name):
    def backward(run, layer, inputs):
        total = run(inputs).square().sum()
        later_value = getattr(layer, name) * 3
        setattr(layer, name, later_value)
        (total + run(inputs).sum()).backward()
        assert getattr(layer, name) is later_value

    assert_like_a_plain_run(Scaled, KINDS[kind], backward)


@dataclasses.dataclass
class Features:
    maps: list


@dataclasses.dataclass(slots=True)
class SlottedFeatures:
    maps: list


class Dense(nn.Linear):
    """Reads all earlier layers' outputs, as a DenseNet's layer does."""

    def __init__(self):
        super().__init__(3, 3)

    def forward(self, state):
        maps = state["maps"] if isinstance(state, dict) else state.maps
        return super().forward(sum(maps)).sin()


@pytest.mark.parametrize("kind", ["checkpoint_wrapper", "model parallel"])
@pytest.mark.parametrize("container", [dict, Features, SlottedFeatures, types.SimpleNamespace])
@pytest.mark.parametrize("appends", [True, False])
def test_an_argument_that_the_script_changes_after_the_call_counts_as_it_was(kind, container, appends):
    def backward(run, layer, inputs):
        state = container(maps=[inputs])
        read, write = (dict.get, dict.__setitem__) if container is dict else (getattr, setattr)
        for _ in range(3):
            output = run(state)
            if appends:
                read(state, "maps").append(output)
            else:
                write(state, "maps", [*read(state, "maps"), output])
        output.square().sum().backward()
        assert len(read(state, "maps")) == 4

    assert_like_a_plain_run(Dense, KINDS[kind], backward)


def test_a_layer_changes_its_arguments_once():
    class Consuming(nn.Linear):
        def forward(self, inputs, scales):
            return (super().forward(inputs) * scales.pop()).sin()

    def backward(run, layer, inputs):
        scales = [1.0, 2.0, 3.0]
        run(run(inputs, scales), scales=scales).sum().backward()
        assert scales == [1.0]

    assert_like_a_plain_run(lambda: Consuming(3, 3), checkpoint_wrapper, backward)


def test_attributes_that_a_layer_assigns_itself_are_not_rewound():
    class Counting(nn.Linear):
        def forward(self, inputs):
            if is_recomputing():
                self.second_runs += 1
            if not self.is_ready:
                self.is_ready = True
                self.bias.data += 1
            return super().forward(inputs).sin()

    layer = checkpoint_wrapper(Counting(3, 3))
    layer.second_runs, layer.is_ready, bias = 0, False, layer.bias.detach().clone()
    layer(layer(layer(torch.ones(3)))).sum().backward()
    assert layer.second_runs == 3 and torch.equal(layer.bias, bias + 1)


def unflattened_on_one_rank(layer):
    return FullyShardedDataParallel(layer, DummyProcessGroup(0, 1), flatten_parameters=False)


@pytest.mark.parametrize("wrapper", [FlattenParamsWrapper, unflattened_on_one_rank])
def test_a_wrapper_that_gives_the_layer_views_may_be_frozen_for_one_call(wrapper):
    def wrap(model):
        checkpoint_wrapper(list(model.modules())[-1])
        return model

    assert_like_a_plain_run(lambda: wrapper(nn.Linear(3, 3)), wrap, frozen_for_one_call)


def test_a_lazy_layer_stays_built_in_the_second_run():
    norm = nn.LazyInstanceNorm1d()
    checkpoint_wrapper(nn.Sequential(norm))(torch.randn(2, 3, 4)).sum().backward()
    assert norm.bias.grad.tolist() == [8] * 3


def test_buffers_stay_cast_in_the_second_run_of_a_mixed_precision_wrapper():
    def build():
        return FullyShardedDataParallel(LAYERS["in place"](), DummyProcessGroup(0, 1), mixed_precision=True)

    assert_like_a_plain_run(build, checkpoint_wrapper, two_calls_twice_backward)


@dataclasses.dataclass
class Boxed:
    """An input in which torch finds no tensor, and so no device."""

    values: torch.Tensor


class Dropping(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.weight, self._generator = nn.Parameter(torch.ones(64)), generator

    def forward(self, boxed):
        return self.weight * (boxed.values * (torch.rand(64, generator=self._generator) < 0.5).to(boxed.values))


def test_the_devices_generator_is_rewound_whatever_the_inputs_are():
    def scenario(rank, device):
        generator, module = torch.Generator(), torch.get_device_module(device)  # the simulation has none of its own
        module.get_rng_state = lambda *_: generator.get_state()
        module.set_rng_state = lambda state, *_: generator.set_state(state)
        for kind in ("checkpoint_wrapper", "model parallel"):
            layer = Dropping(generator).to(device)
            output = KINDS[kind](layer)(Boxed(torch.ones(64, device=device)))
            torch.rand(1, generator=generator)
            before_backward = generator.get_state()
            output.sum().backward()
            assert torch.equal(layer.weight.grad, output) and torch.equal(generator.get_state(), before_backward)

    Accelerators(are_simulated=True).run(scenario, 1)


class Tuned(nn.Linear):
    of_the_class = 1.0

    def __init__(self):
        super().__init__(3, 3)
        self.scheduled, self.table, self.activation = np.float64(1), {"scale": 1.0}, lambda values: values.sin()

    def forward(self, inputs):
        return self.activation(super().forward(inputs) * self.of_the_class * self.scheduled * self.table["scale"])


@pytest.mark.parametrize(
    ("name", "later_value"),
    [
        ("of_the_class", 3.0),
        ("scheduled", np.float64(3)),
        ("table", {"scale": 3.0}),
        ("activation", lambda values: values.cos()),
    ],
)
def test_settings_of_other_kinds_count_as_they_were(name, later_value):
    def backward(run, layer, inputs):
        total = run(inputs).square().sum()
        setattr(layer, name, later_value)
        (total + run(inputs).sum()).backward()
        assert getattr(layer, name) is later_value

    assert_like_a_plain_run(Tuned, KINDS["checkpoint_wrapper"], backward)


GELU = """
def gelu(bias, values):
    x = bias + values
    return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))
"""


class Scripted(nn.Linear):
    """Has a function that TorchScript has never run, as Megatron's fused GELU in a first step."""

    def __init__(self):
        super().__init__(3, 3)
        self.gelu = torch.jit.CompilationUnit(GELU).gelu

    def forward(self, inputs):
        return self.gelu(torch.ones(3), super().forward(inputs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("calls_before", [0, 1, 3])
@pytest.mark.parametrize("calls_between", [0, 2])
@pytest.mark.parametrize("is_bias_trained_outside", [True, False])
def test_a_scripted_function_has_the_right_gradient(kind, calls_before, calls_between, is_bias_trained_outside):
    def backward(run, layer, inputs):
        torch._C._jit_set_profiling_mode(True)  # as in a new process
        for _ in range(calls_before):
            layer.gelu(torch.ones(3, requires_grad=is_bias_trained_outside), inputs)
        output = run(inputs)
        for _ in range(calls_between):
            output = layer.gelu(torch.ones(3), output)
        output.square().sum().backward()

    assert_like_a_plain_run(Scripted, KINDS[kind], backward)


class Renorm(nn.BatchNorm1d):
    """Computes with its running statistics while it trains."""

    def forward(self, inputs):
        scale = inputs.detach().std(0) / self.running_var.sqrt()
        return super().forward(inputs) * scale


def evaluating_then_training(run, layer, inputs):
    layer.eval()
    teacher = run(inputs)
    layer.train()
    if "forward" not in vars(layer):  # a plain backward pass would read the statistics as the next call leaves them
        layer[1].running_mean, layer[1].running_var = layer[1].running_mean.clone(), layer[1].running_var.clone()
    (run(inputs * 3) - teacher).square().sum().backward()


@pytest.mark.parametrize("norm", [Renorm, nn.BatchNorm1d])
@pytest.mark.parametrize("backward", [two_calls_twice_backward, evaluating_then_training])
def test_a_batch_norms_second_run_has_the_statistics_of_its_first(norm, backward):
    assert_like_a_plain_run(lambda: nn.Sequential(nn.Linear(3, 3), norm(3), nn.Tanh()), checkpoint_wrapper, backward)


@pytest.mark.parametrize("outer", KINDS)
def test_a_checkpointed_batch_norm_counts_once_inside_other_checkpointing(outer):
    def wrap(layer):
        checkpoint_wrapper(layer[1])
        return KINDS[outer](layer)

    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nn.Tanh())

    assert_like_a_plain_run(build, wrap, two_calls_twice_backward)


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_in_a_layers_dict_counts_as_it_was(kind):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.scaling = {"default": 0.5}

        def forward(self, inputs):
            return (super().forward(inputs) * self.scaling["default"]).tanh()

    def backward(run, layer, inputs):
        output = run(inputs)
        layer.scaling["default"] = 1.0
        output.square().sum().backward()
        assert layer.scaling == {"default": 1.0}

    assert_like_a_plain_run(Adapted, KINDS[kind], backward)


def test_a_slot_that_the_layer_fills_is_empty_again_in_the_second_run():
    @dataclasses.dataclass(slots=True)
    class Context:
        cache: torch.Tensor = dataclasses.field(init=False)

    class Filling(nn.Linear):
        def forward(self, inputs, context):
            if not hasattr(context, "cache"):
                context.cache = inputs.exp()
            return super().forward(inputs) * context.cache

    def backward(run, layer, inputs):
        context = Context()
        run(inputs, context).sum().backward()
        assert context.cache.shape == inputs.shape

    assert_like_a_plain_run(lambda: Filling(3, 3), checkpoint_wrapper, backward)


@pytest.mark.parametrize("mode", ["always", "except_last", "never"])
def test_a_deferred_batch_norm_counts_the_same_under_checkpoint_wrapper(mode):
    results = []
    for wrap in (checkpoint_wrapper, lambda block: block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))))
        pipe = Pipe(model, [2], devices=["cpu"], chunks=3, checkpoint=mode, deferred_batch_norm=True)
        for _ in range(2):
            pipe(torch.randn(9, 3)).square().sum().backward()
        results.append(pipe.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
