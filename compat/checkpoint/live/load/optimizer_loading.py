"""Pair saved optimizer state with a live optimizer's parameters, and read this rank's pieces. It takes no step."""

import itertools
from typing import Any

import torch

from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState, step_of
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.optimizer import Entry, settings, state_fits
from compat.checkpoint.live.load.algorithm_fit import other_algorithm
from compat.checkpoint.live.load.fit import MISSHAPEN, MISSING_STATE, OPTIMIZER, UNEXPECTED_STATE, Fit
from compat.checkpoint.live.load.group_settings import restored_settings
from compat.checkpoint.live.load.weight_loading import WeightLoading
from compat.checkpoint.live.load.wrapper_state import saved_wrapper_state
from compat.checkpoint.live.view import pieces, values
from compat.checkpoint.live.view.model import LiveModel, LiveTensor
from compat.checkpoint.live.view.optimizer import SCALAR_STATE, LiveOptimizer
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor

# State that stays zero for as long as the gradient is.
_ZERO_UNTIL_USED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
_UNFLATTEN = "do not flatten them together (flatten_parameters=False, use_orig_params=True or fully_shard)"


def usable_state(checkpoint: Checkpoint, live: LiveOptimizer, fit: Fit) -> OptimizerState | None:
    """The checkpoint's optimizer state, if the live optimizer can take it. Otherwise `fit` gets the reason."""
    saved = checkpoint.optimizer
    if saved is None:
        why = f" ({checkpoint.origin.optimizer})" if checkpoint.origin.optimizer else ""
        fit.add(OPTIMIZER, f"the checkpoint has no optimizer state{why}; pass no optimizer to load the weights alone")
    elif live.surplus:
        fit.add(
            OPTIMIZER,
            f"its state dict has {listing(live.surplus)}, which belongs to no parameter and would not be restored; "
            "pass no optimizer, and use its own load_state_dict()",
        )
    elif saved.names is None:
        fit.add(
            OPTIMIZER,
            f"the saved state has no names, and its groups of {[group.size for group in saved.groups]} parameters do "
            f"not fit the sizes and shapes of this optimizer's {list(map(len, live.groups))}; build it as the saving "
            "run did, or describe that run with saved_model=",
        )
    elif (problem := other_algorithm(saved, live)) is not None:
        fit.add(OPTIMIZER, problem)
    else:
        _notice_surplus(checkpoint, live, fit)
        return saved
    return None


def _notice_surplus(checkpoint: Checkpoint, live: LiveOptimizer, fit: Fit) -> None:
    origin = checkpoint.origin.optimizer
    if origin is not None and (left := [key for key in origin.surplus if key not in live.wrapper_state]):
        names = listing(left)
        fit.notices.append(f"The optimizer did not get {names}, which belongs to no parameter. Take it from extra.")


class OptimizerLoading:
    """The optimizer's part of a load. The constructor notes what does not fit, and `apply` sets the state."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        saved: OptimizerState,
        live: LiveOptimizer,
        model: LiveModel,
        weights: WeightLoading,
        fit: Fit,
    ) -> None:
        self._live, self._model, self._fit = live, model, fit
        positions = self._positions(checkpoint, saved, weights)
        self._settings = restored_settings(saved, live, positions, fit)
        self._wrapper_state = saved_wrapper_state(checkpoint, saved, live, positions, fit)
        self._entries: dict[LiveTensor, Entry] = {}
        self._weight_dtypes: dict[LiveTensor, DType | None] = {}
        for tensor, position in positions.items():
            if tensor not in weights.misshapen:
                self._take(tensor, saved.entries[position], checkpoint.weights.get((saved.names or [])[position]))
        self._live_step = _example_of_a_step(live.inner)
        self._scalar_keys = SCALAR_STATE | self._keys_of_0_dim_state()
        self._members = {id(holder): self._members_with_state(holder) for holder in live.holders}

    def _positions(
        self, checkpoint: Checkpoint, saved: OptimizerState, weights: WeightLoading
    ) -> dict[LiveTensor, int]:
        """Where each live tensor is among the saved parameters. What is left on either side is a misfit."""
        position_of = {name: position for position, name in enumerate(saved.names or [])}
        positions, used = {}, set()
        for tensor in itertools.chain(*self._live.groups):
            candidates = [position_of[name] for name in weights.saved_names[tensor] if name in position_of]
            used.update(candidates)
            if candidates:
                positions[tensor] = candidates[0]
            elif tensor.holder.requires_grad:
                self._fit.add(MISSING_STATE, tensor.name + _untied_hint(tensor.name, checkpoint))
        used.update(position_of[name] for name in weights.names.not_for_this_rank if name in position_of)
        self._report_unexpected(saved, used)
        return positions

    def _take(self, tensor: LiveTensor, entry: Entry, weight: LazyTensor | None) -> None:
        """Keep a saved entry for a live tensor, if its shapes fit."""
        if not state_fits(entry, tensor.shape):
            self._fit.add(MISSHAPEN, f"the optimizer state of {tensor.name}")
            return
        self._entries[tensor] = entry if any(value is not None for value in entry.values()) else {}
        self._weight_dtypes[tensor] = None if weight is None else weight.dtype

    def _keys_of_0_dim_state(self) -> set[str]:
        """The keys that hold one number for a parameter of several."""
        keys: set[str] = set()
        for tensor, entry in self._entries.items():
            if tensor.shape:
                keys.update(key for key, value in entry.items() if isinstance(value, LazyTensor) and not value.shape)
        return keys

    def _report_unexpected(self, saved: OptimizerState, used: set[int]) -> None:
        for position, (name, entry) in enumerate(zip(saved.names or [], saved.entries, strict=True)):
            if position not in used and entry:
                tensor = self._model.named.get(name)
                if tensor is None or tensor.holder.requires_grad:
                    self._fit.add(UNEXPECTED_STATE, name)
                elif step_of(entry):
                    self._fit.notices.append(f"{name} is frozen now, so its saved optimizer state is not loaded.")

    def _is_elementwise(self, tensor: LiveTensor, key: str) -> bool:
        value = self._entries[tensor][key]
        return isinstance(value, LazyTensor) and value.shape == tensor.shape and key not in self._scalar_keys

    def _scalars(self, tensor: LiveTensor) -> Entry:
        """A tensor's saved entry with `...` for each elementwise value. Those in one holder must agree in it."""
        entry = self._entries[tensor]
        return {key: ... if self._is_elementwise(tensor, key) else value for key, value in entry.items()}

    def _members_with_state(self, holder: torch.Tensor) -> list[LiveTensor] | None:
        """The tensors whose saved state makes up the holder's. None to leave the holder's state as it is."""
        held = self._model.held_by(holder)
        if not any(tensor in self._entries for tensor in held) or held[0].is_idle:
            return None
        members = [tensor for tensor in held if self._entries.get(tensor)]
        members = [tensor for tensor in members if step_of(self._entries[tensor]) != 0] or members
        if not members or (len(held) == 1 and held[0].is_whole):
            return members
        problem = self._why_not_joined(members, [tensor for tensor in held if tensor not in members])
        if problem is not None:
            self._fit.add(OPTIMIZER, problem)
            return None
        return members

    def _why_not_joined(self, members: list[LiveTensor], unused: list[LiveTensor]) -> str | None:
        """Why these tensors' state cannot become that of one flat or sharded holder, or None if it can."""
        for tensor in members:
            for key, value in self._scalars(tensor).items():
                if isinstance(value, list | dict) or (isinstance(value, LazyTensor) and value.numel > 1):
                    return f"{key} of {tensor.name} is not elementwise, so it cannot be cut as this model is"
        first, scalars = members[0], self._scalars(members[0])
        if odd := [tensor.name for tensor in members[1:] if not same_value(self._scalars(tensor), scalars)]:
            return f"{first.name} and {odd[0]} were saved at different steps, and now have one state; {_UNFLATTEN}"
        if unused:
            names = listing(tensor.name for tensor in unused)
            if not {key for key in scalars if self._is_elementwise(first, key)} <= _ZERO_UNTIL_USED:
                return f"{first.name} has state and {names} none, and they now have one state; {_UNFLATTEN}"
            self._fit.notices.append(f"{names}: saved without state, and now at the step of {first.name}.")
        return None

    def apply(self) -> None:
        live = self._live
        state = {}
        for index, holder in enumerate(live.holders):
            entry = live.inner.state.pop(holder, None)
            if (members := self._members[id(holder)]) is not None:
                entry = None  # frees the old state before the new one is read
                entry = self._read(holder, members) if members else None
            if entry:
                state[index] = entry
        if live.is_partitioned:
            live.outer.load_state_dict({"state": {}, "param_groups": self._groups_for(live.outer)})
        live.inner.load_state_dict({"state": state, "param_groups": self._groups_for(live.inner)})
        for index, entry in state.items():
            _undo_conversions(live.inner.state[live.holders[index]], entry)
        for outer, inner in zip(live.outer.param_groups, live.inner.param_groups, strict=True):
            outer.update(settings(inner))
        if live.wrapper is not None:
            live.wrapper._load_wrapper_state(self._wrapper_state)

    def _groups_for(self, optimizer: Any) -> list[dict[str, Any]]:
        """The restored settings as the `param_groups` of a state dict for the outer or the inner optimizer."""
        groups, start = [], 0
        for restored, group in zip(self._settings, optimizer.param_groups, strict=True):
            groups.append({**restored, "params": list(range(start, start + len(group["params"])))})
            start += len(group["params"])
        return groups

    def _read(self, holder: torch.Tensor, members: list[LiveTensor]) -> Entry:
        """Read the state of one holder: this rank's pieces of all its members."""
        first = members[0]
        entry: Entry = {}
        is_covered = len(members) == 1 and pieces.cover(first.pieces, holder)
        new_like = torch.empty_like if is_covered else torch.zeros_like
        for key, value in self._entries[first].items():
            if self._is_elementwise(first, key):
                entry[key] = new_like(holder, dtype=self._dtype(first, value), requires_grad=False)
                for tensor in members:
                    pieces.fill(entry[key], tensor.pieces, self._entries[tensor][key])
            elif isinstance(value, LazyTensor) and value.shape:  # such as Adafactor's rows and columns
                entry[key] = holder.detach().new_zeros(value.shape, dtype=self._dtype(first, value))
                pieces.fill(entry[key], pieces.of_tensor(f"{key} of {first.name}", entry[key])[1], value)
            else:
                entry[key] = values.loaded(value)
        if "step" in entry:
            entry["step"] = self._step(entry["step"])
        return entry

    def _step(self, saved: Any) -> Any:
        """A step count in the type that the live optimizer uses. Where nothing shows that, it stays as it was saved."""
        example = self._live_step
        is_count = isinstance(saved, int | float) or (isinstance(saved, torch.Tensor) and saved.numel() == 1)
        if example is None or not is_count:
            return saved
        if isinstance(example, torch.Tensor):
            return torch.as_tensor(saved, dtype=example.dtype, device="cpu").reshape(example.shape)
        return type(example)(saved)

    def _dtype(self, tensor: LiveTensor, state: LazyTensor) -> torch.dtype:
        """The dtype for a tensor of state.

        torch's optimizers need the parameter's. Others may keep float32 moments of a float16 parameter.
        """
        is_torchs = type(self._live.inner).__module__.startswith("torch.optim.")
        follows = is_torchs or state.dtype == self._weight_dtypes[tensor]
        both_float = state.dtype.is_floating_point and tensor.holder.is_floating_point()
        return tensor.holder.dtype if follows and both_float else state.dtype.torch


def _example_of_a_step(optimizer: torch.optim.Optimizer) -> torch.Tensor | int | float | None:
    """A value of the type in which an optimizer counts: known for torch's, and otherwise seen in its state."""
    for entry in optimizer.state.values():
        if isinstance(entry, dict) and isinstance(entry.get("step"), torch.Tensor | int | float):
            return entry["step"]
    if isinstance(optimizer, torch.optim.SparseAdam):
        return 0  # the one optimizer of torch that counts without a tensor
    if not type(optimizer).__module__.startswith("torch.optim."):
        return None
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _untied_hint(name: str, checkpoint: Checkpoint) -> str:
    owner = checkpoint.ties.get(name)
    return "" if owner is None else f" (the saving run tied it to {owner}; to_empty() undoes ties, so tie them again)"


def _undo_conversions(loaded: Entry, given: Entry) -> None:
    """Undo the casts of `load_state_dict`, which also garbles text. The devices that it chose stay."""
    for key in (given.keys() & loaded.keys()) - {"step"}:
        if isinstance(given[key], torch.Tensor) and isinstance(loaded[key], torch.Tensor):
            if loaded[key].dtype != given[key].dtype:
                loaded[key] = given[key].to(loaded[key].device)
        elif isinstance(given[key], str):
            loaded[key] = given[key]
