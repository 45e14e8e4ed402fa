"""The private names behind the state dicts of modules and of the gradient scaler."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch


def module_records(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a module's state dict records of each submodule, by its path: the version, at least."""
    return getattr(state, "_metadata", {})


def with_module_records(state: Mapping[str, Any], records: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict like a module's own, whose `module_records` are `records`."""
    recorded: Any = OrderedDict(state)
    recorded._metadata = OrderedDict(records)
    return recorded


def make_growth_count_a_tensor(scaler: Any) -> None:
    """Give a scaler's count of good steps the type that its `state_dict` needs."""
    scaler._growth_tracker = torch.as_tensor(scaler._growth_tracker)
