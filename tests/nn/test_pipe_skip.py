"""Skip connections in a Pipe and outside, against real fairscale and against a U-Net that is written by hand."""

import copy
import importlib
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn

from compat.nn import Pipe
from compat.nn.pipe import skip
from compat.nn.pipe.balance import balance_by_size, balance_by_time
from compat.nn.pipe.skip import Namespace, pop, skippable, stash, verify_skippables
from tests.nn.data_parallel.fsdp.harness import CLOSE, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fairscale.nn.Pipe has been upstreamed")


def u_net(library=skip):
    """Two levels whose skips have the same name. The outer one also carries a None."""

    @library.skippable(stash=["level", "nothing"])
    class Down(nn.Linear):
        def forward(self, inputs):
            hidden = super().forward(inputs)
            yield library.stash("level", hidden.sin())
            yield library.stash("nothing", None)
            return hidden.tanh()

    @library.skippable(pop=["level", "nothing"])
    class Up(nn.Linear):
        def forward(self, inputs):
            assert (yield library.pop("nothing")) is None
            return super().forward(inputs * (yield library.pop("level")))

    torch.manual_seed(0)
    outer, inner = library.Namespace(), library.Namespace()
    down, up = (
        [Down(3, 3).isolate(outer), Down(3, 3).isolate(inner)],
        [Up(3, 3).isolate(inner), Up(3, 3).isolate(outer)],
    )
    return nn.Sequential(*down, nn.Linear(3, 3), *up)


def by_hand(layers):
    def linear(index, inputs):
        layer = getattr(layers[index], "module", layers[index])
        return nn.functional.linear(inputs, layer.weight, layer.bias)

    def run(inputs):
        outer = linear(0, inputs)
        inner = linear(1, outer.tanh())
        return linear(4, linear(3, linear(2, inner.tanh()) * inner.sin()) * outer.sin())

    return run


def results(run, layers, device="cpu"):
    output = run(torch.linspace(-1, 1, 18).view(6, 3).to(device))
    output.square().sum().backward()
    return [tensor.cpu() for tensor in (output, *(parameter.grad for parameter in layers.parameters()))]


def expected():
    layers = u_net()
    return results(by_hand(layers), layers)


def test_a_sequential_and_its_copy_need_no_pipe():
    layers = u_net()
    verify_skippables(layers)
    for model in (copy.deepcopy(layers), layers):
        torch.testing.assert_close(results(model, model), expected(), **CLOSE)


def test_every_balance_gives_fairscales_results_and_keys():
    def check(rank):
        theirs = importlib.import_module("fairscale.nn").Pipe, importlib.import_module("fairscale.nn.pipe.skip")
        balances = [[5], [1, 4], [2, 1, 2], [1] * 5]
        for balance, checkpoint in itertools.product(balances, ["always", "except_last", "never"]):
            options = {"devices": ["cpu"] * 5, "chunks": 3, "checkpoint": checkpoint}
            pipes = [kind(u_net(library), balance, **options) for kind, library in ((Pipe, skip), theirs)]
            assert list(pipes[0].state_dict()) == list(pipes[1].state_dict())
            for pipe in pipes:
                torch.testing.assert_close(results(pipe, pipe), expected(), **CLOSE)

    on_ranks(check, 1)  # fairscale's threads can hang an exit


def test_skips_cross_devices(accelerators):
    def scenario(rank, device):
        pipe = Pipe(u_net(), [1, 3, 1], devices=[device, "cpu", "cpu"], chunks=2)
        torch.testing.assert_close(results(pipe, pipe, device), expected(), **CLOSE)

    accelerators.run(scenario, 1)


def test_balancing_measures_layers_with_skips():
    layers, sample = u_net(), torch.ones(2, 3)
    assert sum(balance_by_time(2, layers, sample, timeout=0, device="cpu")) == 5
    assert balance_by_size(5, layers, sample, device="cpu") == [1] * 5


def layer(*commands, **declared):
    """A skippable layer that yields these commands."""

    @skippable(**declared)
    class Layer(nn.Module):
        def forward(self, inputs):
            for command in commands:
                yield command(inputs)
            return inputs

    return Layer()


def stashing(name):
    return lambda inputs: stash(name, inputs + 1)


def popping(name):
    return lambda inputs: pop(name)


def test_a_pipe_keeps_no_skip_after_its_pass():
    stashed = []

    def noting(inputs):
        command = stash("a", inputs + 1)
        stashed.append(weakref.ref(command.tensor))
        return command

    layers = nn.Sequential(layer(noting, stash=["a"]), layer(popping("a"), pop=["a"]))
    Pipe(layers, [1, 1], devices=["cpu"] * 2, chunks=2)(torch.ones(2))
    assert [reference() for reference in stashed] == [None, None]


@pytest.mark.parametrize(
    ("layers", "error", "words"),
    [
        ([layer(stashing("a"))], RuntimeError, "'a' has not been declared as stashable"),
        ([layer(popping("a"))], RuntimeError, "'a' has not been declared as poppable"),
        ([layer(popping("b"), pop=["b"])], RuntimeError, "'b' has not been stashed"),
        ([layer(stash=["a"])], RuntimeError, "did not stash 'a'"),
        ([layer(stashing("a"), stash=["a"]), layer(pop=["a"])], RuntimeError, "did not pop 'a'"),
        ([layer(stashing("a"), stash=["a"]), layer(*[popping("a")] * 2, pop=["a"])], RuntimeError, "popped already"),
        ([layer(str)], TypeError, "may yield only stash"),
    ],
)
def test_a_layer_must_do_what_it_declares(layers, error, words):
    with pytest.raises(error, match=words):
        nn.Sequential(*layers)(torch.ones(1))


@pytest.mark.parametrize(
    ("declarations", "words"),
    [
        ([{"stash": ["a"]}], "no module declared 'a' as poppable"),
        ([{"pop": ["a"]}, {"stash": ["a"]}], "'0' declared 'a' as poppable but it was not stashed"),
        ([{"stash": ["a"], "pop": ["a"]}], "'0' declared 'a' both"),
        ([{"stash": ["a"]}, {"stash": ["a"]}, {"pop": ["a"]}], "'1' redeclared 'a' as stashable"),
        ([{"stash": ["a"]}, {"pop": ["a"]}, {"pop": ["a"]}], "'2' redeclared 'a' as poppable"),
    ],
)
def test_skips_that_do_not_pair_up_are_refused(declarations, words):
    layers = nn.Sequential(*(layer(**declared) for declared in declarations))
    for check in (verify_skippables, lambda module: Pipe(module, [len(module)], devices=["cpu"])):
        with pytest.raises(TypeError, match=words):
            check(layers)


def test_a_namespace_can_hold_only_some_skips_and_equals_its_copies():
    namespace = Namespace()
    assert namespace == pickle.loads(pickle.dumps(namespace)) != Namespace()
    first = layer(stash=["a", "b"]).isolate(namespace, only=["a"])
    verify_skippables(nn.Sequential(first, layer(pop=["a"]).isolate(copy.copy(namespace)), layer(pop=["b"])))
    with pytest.raises(TypeError, match="'a' as poppable but it was not stashed"):
        verify_skippables(nn.Sequential(first, layer(pop=["a", "b"])))
