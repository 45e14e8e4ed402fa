"""The state dict of a plain torch optimizer, which all of fairscale's optimizer formats are made of."""

import re
from collections.abc import Mapping
from typing import Any

Entry = dict[str, Any]  # one parameter's state

_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "variance", "ax", "prev"}
_FACTORED = re.compile(r"(^|_)(row|col)(_|$)")  # Adafactor's, which for a square matrix look like a vector's state


def parameter_ids(saved: Mapping[str, Any]) -> list[Any]:
    return [key for group in saved["param_groups"] for key in group["params"]]


def entries(saved: Mapping[str, Any]) -> list[Entry]:
    """The state of each parameter, in the order of the groups. A parameter without state has an empty entry."""
    state, keys = saved["state"], parameter_ids(saved)
    positions = range(len(keys))
    if not any(key in state for key in keys) and any(position in state for position in positions):
        keys = list(positions)  # OSS under torch 1.5: the groups list addresses, the state is keyed by position
    return [dict(state.get(key) or {}) for key in keys]


def settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its members."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def state_shape(entry: Entry) -> tuple[int, ...] | None:
    """The parameter's shape as its state shows it, or None where the state does not tell."""
    shapes = {key: tuple(value.shape) for key, value in entry.items() if key != "step" and hasattr(value, "shape")}
    if "func_evals" in entry or any(_FACTORED.search(str(key)) for key in shapes):  # L-BFGS's spans all parameters
        return None
    arrays = set(shapes.values()) - {()}
    if arrays <= {(1,)} and {shapes[key] for key in shapes.keys() & _ELEMENTWISE} == {()}:
        return ()  # beside its moments, a vector of one element is a counter or a scale
    return arrays.pop() if len(arrays) == 1 else None


def state_fits(entry: Entry, shape: tuple[int, ...]) -> bool:
    """Whether the state can belong to a parameter of this shape. Scalars alone fit any."""
    return state_shape(entry) in (None, (), shape)
