"""torch's optimizers, as their saved settings show them. No state dict records its class."""

from typing import Any, NamedTuple

DECOUPLED = "decoupled_weight_decay"
_EVERY = {"maximize": False, "foreach": None, "differentiable": False}
_CAPTURABLE = {**_EVERY, "capturable": False}


class Algorithm(NamedTuple):
    """One of torch's optimizers, by the keys of its groups."""

    name: str
    oldest_keys: set[str]  # the settings that tell it from those below it
    later_keys: dict[str, Any]  # the settings that later releases added, with the values that change nothing


ADAM = Algorithm("Adam or AdamW", {"betas", "eps", "amsgrad"}, {**_CAPTURABLE, "fused": None, DECOUPLED: False})
SGD = Algorithm("SGD", {"momentum", "dampening", "nesterov"}, {**_EVERY, "fused": None})
ALGORITHMS = (
    Algorithm("NAdam", {"betas", "momentum_decay"}, {**_CAPTURABLE, DECOUPLED: False}),
    ADAM,
    SGD,
    Algorithm("RMSprop", {"momentum", "alpha", "centered"}, _CAPTURABLE),
    Algorithm("Adagrad", {"lr_decay", "initial_accumulator_value"}, {**_EVERY, "fused": None}),
    Algorithm("Adadelta", {"rho", "eps"}, _CAPTURABLE),
    Algorithm("ASGD", {"lambd", "t0"}, _CAPTURABLE),
    Algorithm("Rprop", {"etas", "step_sizes"}, _CAPTURABLE),
    Algorithm("Adafactor", {"beta2_decay", "d"}, {}),
    Algorithm("Muon", {"ns_steps", "ns_coefficients"}, {}),
    Algorithm("RAdam, Adamax or an Adam from outside torch", {"betas", "eps"}, {**_CAPTURABLE, DECOUPLED: False}),
)
_UNKNOWN = Algorithm("an optimizer from outside torch", set(), {})


def algorithm_of(settings: dict[str, Any]) -> Algorithm:
    """The optimizer that has a group with these settings."""
    return next((algorithm for algorithm in ALGORITHMS if algorithm.oldest_keys <= settings.keys()), _UNKNOWN)
