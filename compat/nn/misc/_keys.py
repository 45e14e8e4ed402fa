"""Renaming the keys of a state dict, so that wrappers do not show in it."""

from collections.abc import Container, MutableMapping
from typing import Any


def replace_prefix(state: MutableMapping[str, Any], old: str, new: str, *, keep: Container[str] = ()) -> None:
    """Rename the keys that start with `old`, in place. The renamed keys move to the end, in their order."""
    moved = [(key, state.pop(key)) for key in list(state) if key.startswith(old) and key not in keep]
    state.update((new + key[len(old) :], value) for key, value in moved)


def rename_first_flat_key(state: MutableMapping[str, Any], prefix: str) -> None:
    """Give a wrapper's flat parameter its number, which it lacked up to fairscale 0.3.7."""
    if f"{prefix}flat_param" in state:
        state[f"{prefix}flat_param_0"] = state.pop(f"{prefix}flat_param")
