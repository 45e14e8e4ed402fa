"""The flat items that a dcp folder stores for a checkpoint."""

from collections.abc import Iterator
from typing import Any

from compat.checkpoint.contents.checkpoint import RANK_EXTRAS, Checkpoint
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.outputs.dcp_optimizer import completed_for_dcp
from compat.checkpoint.tensors.lazy import LazyTensor

KeyPath = tuple[str | int, ...]
Items = dict[str, tuple[KeyPath, Any]]  # by name: a value's place in the tree, and the value


def dcp_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": dict(checkpoint.state_dict())}
    if (optimizer := completed_for_dcp(checkpoint)) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=False, with_param_names=True)
    return tree | checkpoint.extra_entries()


def dcp_items(tree: dict[str, Any]) -> Items:
    """What the folder stores under each name, with its place in the tree."""
    items: Items = {}
    for key, value in tree.items():
        for path, leaf in [((key,), value)] if key in ("extra", RANK_EXTRAS) else _leaves(value, (key,)):
            name = ".".join(map(str, path))
            if items.setdefault(name, (path, leaf))[0] != path:
                raise UnsupportedError(f"two items would both be called {name} in dcp", advice="Convert to pt.")
    return items


def stored_items(tree: dict[str, Any]) -> Items:
    return dcp_items(tree) | _unflattened(tree)


def _unflattened(tree: dict[str, Any]) -> Items:
    """A value that flattening would change goes in once more, as one item. Stock `dcp.load` passes over it."""
    holders: dict[KeyPath, dict[str, Any]] = {("model",): tree["model"]}
    if (optimizer := tree.get("optimizer")) is not None:
        holders |= {("optimizer", "state", name): entry for name, entry in optimizer["state"].items()}
        holders |= {("optimizer", "param_groups", i): group for i, group in enumerate(optimizer["param_groups"])}
    items = (((*path, str(key)), value) for path, holder in holders.items() for key, value in holder.items())
    # Under its plain name, stock `dcp.load` would take the folder for one of torch 2.3.
    return {".".join(map(str, path)) + " (whole)": (path, value) for path, value in items if _is_changed(value)}


def _is_changed(value: Any) -> bool:
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, str) and not key.lstrip("-").isdecimal() for key in value)
        return type(value) is not dict or not value or not has_plain_keys or any(map(_is_changed, value.values()))
    return isinstance(value, list) and any(map(_is_changed, value))


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """As torch flattens a state dict: through every dict, and through lists that hold tensors or dicts."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, (*path, str(key)))
    elif isinstance(value, list) and _is_nested(value):
        for position, member in enumerate(value):
            yield from _leaves(member, (*path, position))
    else:
        yield path, value


def _is_nested(values: list) -> bool:
    return any(isinstance(v, dict | LazyTensor) or (isinstance(v, list) and _is_nested(v)) for v in values)
