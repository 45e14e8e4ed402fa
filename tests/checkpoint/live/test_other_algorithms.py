"""The state of another algorithm is refused by `load`, and not by the next step."""

import pytest
import torch
from torch import nn, optim

from compat.checkpoint import MismatchError, load
from tests.checkpoint import support


class Signed(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99), "clip": 1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            average = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
            parameter.data -= 0.1 * average.add_(parameter.grad).sign()


class Peaked(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "decay": 0.9})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not self.state[parameter]:
                self.state[parameter]["peak"] = parameter.grad.abs()
            parameter.data -= 0.1 * parameter.grad / self.state[parameter]["peak"]


class LoggingAdamax(optim.Adamax):
    pass


def momentum(parameters):
    return optim.SGD(parameters, momentum=0.9)


ALGORITHMS = [
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD, optim.Muon, optim.NAdam),
    *(optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, momentum, Signed, Peaked, LoggingAdamax),
]
KIN = [{optim.SGD, momentum}, {optim.Adamax, LoggingAdamax}]


def built(algorithm, steps):
    model = nn.Linear(3, 3, bias=False)
    return support.trained(model, algorithm(model.parameters()), steps)


@pytest.mark.parametrize("saved", ALGORITHMS, ids=lambda algorithm: algorithm.__name__)
@pytest.mark.parametrize("steps", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_state_loads_only_into_its_own_algorithm(steps, saved, tmp_path):
    model, optimizer = built(saved, 1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    accepted = set()
    for live in ALGORITHMS:
        model, optimizer = built(live, steps)
        before = model.weight.clone()
        try:
            load(tmp_path / "last.pt", model, optimizer)
        except MismatchError:
            assert torch.equal(model.weight, before)
        else:
            accepted.add(live)
            support.trained(model, optimizer)
    assert accepted == next((kin for kin in KIN if saved in kin), {saved})
