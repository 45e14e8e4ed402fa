"""Load one rank's share of a whole optimizer state dict."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from compat._torch.optim import load_state_dict_hooks
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.layouts import oss as layout
from compat.checkpoint.layouts.optimizer import Entry, entries, parameter_ids, settings, state_fits, state_shape
from compat.internal.containers import apply_to_tensors

Group = dict[str, Any]


def described(groups: list[Group]) -> list[list[layout.Parameter]]:
    """The groups' parameters as the rules of fairscale's partition take them."""
    descriptions = []
    for group in groups:
        descriptions.append([layout.Parameter(tuple(member.shape), member.requires_grad) for member in group["params"]])
    return descriptions


def load_share(optimizer: Optimizer, groups: list[Group], saved: Mapping[str, Any]) -> None:
    """Give a rank's optimizer its part of `saved`, which covers `groups`.

    Every rank checks all of `saved` before it changes anything, so all refuse alike without communicating.
    """
    saved = _in_plain_layout(saved, groups)
    _check_groups(saved, groups)
    by_parameter = dict(zip(_members(groups), entries(saved), strict=True))
    _check_shapes(by_parameter, optimizer)

    owned = _members(optimizer.param_groups)
    state = {}
    for index, parameter in enumerate(owned):
        if by_parameter[parameter]:
            state[index] = _copy_for(parameter, by_parameter[parameter])
    ids = set(parameter_ids(saved))
    shared = {key: value for key, value in saved["state"].items() if isinstance(key, str) and key not in ids}
    # What the ranks disagree on is in no state dict. As in fairscale, a load leaves it as it is.
    unsaved = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    optimizer.load_state_dict(
        {
            **apply_to_tensors(torch.clone, rest),
            "state": {**state, **unsaved, **apply_to_tensors(torch.clone, shared)},
            "param_groups": _groups_to_load(groups, saved["param_groups"], optimizer.param_groups),
        }
    )
    for index, entry in state.items():
        _undo_casts(optimizer.state[owned[index]], entry)


def check_own_share(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """A hook on one rank's optimizer, which refuses the share of another rank or of another world size."""
    if len(load_state_dict_hooks(optimizer)[0]) > 1:  # a later hook may make it fit
        return
    try:
        if _sizes(saved["param_groups"]) != _sizes(optimizer.param_groups):
            raise ValueError("The groups have other sizes.")
        _check_shapes(dict(zip(_members(optimizer.param_groups), entries(saved), strict=True)), optimizer)
    except ValueError as error:
        raise ValueError(
            "This state does not fit the parameters that this rank updates. It is another rank's, or was saved at "
            "another world size. Give OSS a consolidated state dict, or read all ranks' files with "
            "compat.checkpoint.load."
        ) from error


def _groups_to_load(groups: list[Group], saved_groups: list[Group], shares: list[Group]) -> list[Group]:
    """The saved groups, numbered for this rank's members. Settings that an old file lacks keep their live values."""
    loaded, start = [], 0
    for live, saved, share in zip(groups, saved_groups, shares, strict=True):
        stop = start + len(share["params"])
        loaded.append({**settings(live), **settings(saved), "params": list(range(start, stop))})
        start = stop
    return loaded


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _members(groups: list[Group], key: str = "params") -> list[Any]:
    """The parameters of all groups in order, or with `key` their names."""
    return list(itertools.chain.from_iterable(group.get(key, ()) for group in groups))


def _in_plain_layout(saved: Mapping[str, Any], groups: list[Group]) -> Mapping[str, Any]:
    """The state dict of any release of OSS, in the layout of a plain optimizer."""
    if not isinstance(saved, Mapping) or not saved.keys() & {"state", "states"}:
        raise ValueError("This is not an optimizer's state dict. Every rank must be given the whole dict.")
    if "param_id_map" in saved:
        raise ValueError(
            "This state was gathered by FSDP, which numbers parameters in another order. "
            "Convert it first: python -m compat.migrate convert"
        )
    generation = layout.generation(saved)
    if generation == 4:
        return saved
    try:
        return layout.merge_for(layout.split_ranks(saved), described(groups), old=generation < 3)
    except CheckpointError as error:
        raise ValueError(str(error)) from error


def _check_groups(saved: Mapping[str, Any], groups: list[Group]) -> None:
    """Raise unless the saved groups have the live groups' sizes, and their order where names show it."""
    stored_sizes, sizes = _sizes(saved.get("param_groups", [])), _sizes(groups)
    if stored_sizes != sizes:
        raise ValueError(
            f"The state dict has groups of {stored_sizes} parameters, and this optimizer has groups of {sizes}. "
            "Build the optimizer as the saving run did. If the dict is one rank's own state, "
            "load it on that rank with `optimizer.optim.load_state_dict`."
        )
    known = {*parameter_ids(saved), *range(sum(sizes))}
    if strays := [key for key in saved["state"] if not isinstance(key, str) and key not in known]:
        raise ValueError(f"The state dict has state for parameter {strays[0]!r}, which is in none of its groups.")
    stored_names, names = _members(saved["param_groups"], "param_names"), _members(groups, "param_names")
    if stored_names != names and sorted(stored_names) == sorted(names):
        raise ValueError("The state dict lists the parameters in another order. Give them to OSS in that order.")


def _check_shapes(by_parameter: dict[torch.Tensor, Entry], optimizer: Optimizer) -> None:
    """Raise if a parameter's saved state belongs to a parameter of another shape."""
    # Other libraries' optimizers may factor their state. There, only the shape of a similar parameter is suspect.
    is_torchs = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)
    shapes = {tuple(parameter.shape) for parameter in by_parameter}
    for position, (parameter, entry) in enumerate(by_parameter.items()):
        if state_fits(entry, tuple(parameter.shape)):
            continue
        saved_shape = state_shape(entry) or ()
        if is_torchs or (saved_shape in shapes and len(saved_shape) == parameter.dim()):
            raise ValueError(
                f"Parameter {position} has the shape {tuple(parameter.shape)}, and its saved state has {saved_shape}. "
                "Give OSS the parameters of the saving run, in the same order."
            )


def _copy_for(parameter: torch.Tensor, entry: Entry) -> Entry:
    """A copy of a parameter's saved state, on that parameter's device."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is torch.Tensor and tensor.dim() and tensor.shape == parameter.shape and not tensor.is_sparse:
            # Fused optimizers need the parameter's strides.
            return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach())
        return tensor.detach().to(parameter.device if tensor.dim() else tensor.device, copy=True)

    return apply_to_tensors(copy, entry)


def _undo_casts(loaded: Entry, given: Entry) -> None:
    """Restore what torch cast to the parameter's dtype, such as the float32 moments of a float16 parameter."""
    for key in (loaded.keys() & given.keys()) - {"step"}:
        if torch.is_tensor(given[key]) and torch.is_tensor(loaded[key]):
            loaded[key] = given[key].to(loaded[key].device)
        elif isinstance(given[key], str | list | tuple | dict):
            loaded[key] = given[key]
