"""fairscale's state at one moment, in the form that a snapshot of the native run has."""

from typing import Any

import torch

from compat.testing._native import pieces
from compat.testing._native.names import names_in, renaming
from compat.testing._native.pieces import LayoutUnknown, Pieces
from compat.testing._native.snapshots import loose_key, state_key
from compat.testing._snapshots import Snapshot

_Place = tuple[str | None, str]  # a model and fairscale's name in it, or None and a position in the optimizer


class WholeReference:
    """The snapshots that all ranks took on fairscale, joined for comparing with one rank's native snapshot."""

    def __init__(self, snapshots: list[Snapshot], native: Snapshot, rank: int) -> None:
        self._snapshots, self._native, self._rank = snapshots, native, rank
        self._own = snapshots[rank]
        self.renamings = {
            model: renaming(names_in(snapshots, model), names_in([native], model)) for model in self._own["weights"]
        }

    def snapshot(self) -> Snapshot:
        """The joined snapshot. It raises `LayoutUnknown` where an early recording does not allow one."""
        state = dict(self._own["state"])
        state.update({name: self._optimizer(name) for name in self._native["trains"] if name in state})
        weights = {model: self._weights(model) for model in self.renamings}
        buffers = {model: self._buffers(model) for model in self.renamings}
        return {**self._own, "weights": weights, "buffers": buffers, "state": state}

    def _weights(self, model: str) -> dict[str, Any]:
        held: dict[str, Pieces] = {}
        for rank, snapshot in enumerate(self._snapshots):
            for name, piece in snapshot["weights"][model].items():
                held.setdefault(name, {})[rank] = piece
        weights = {self.renamings[model](name): self._joined(own, model, name) for name, own in held.items()}
        ties = self._native["ties"].get(model, {})
        by_first_name = {ties[name]: value for name, value in weights.items() if name in ties}
        # A flat shard has a tied weight under one name only.
        return {name: by_first_name[first] for name, first in ties.items() if first in by_first_name} | weights

    def _buffers(self, model: str) -> dict[str, Any]:
        return {self.renamings[model](name): value for name, value in self._own["buffers"][model].items()}

    def _joined(self, held: Pieces, model: str | None, name: str) -> Any:
        if model is not None and "layouts" in self._own:
            return pieces.joined(held, name, [snapshot["layouts"][model] for snapshot in self._snapshots], self._rank)
        like = None if model is None else self._native["weights"].get(model, {}).get(self.renamings[model](name))
        if isinstance(like, torch.Tensor):
            return pieces.joined_by_shape(held, name, list(like.shape), self._rank, len(self._snapshots))
        return held.get(self._rank, next(iter(held.values())))

    def _optimizer(self, optimizer: str) -> dict[str, Any]:
        held: dict[_Place, dict[str, Pieces]] = {}
        for rank, snapshot in enumerate(self._snapshots):
            for key, entry in snapshot["state"][optimizer]["state"].items():
                place = self._owner(snapshot, optimizer, key)
                for field, piece in entry.items():
                    held.setdefault(place, {}).setdefault(field, {})[rank] = piece
        own = self._own["state"][optimizer]
        state = {
            self._key(place, list(own["params"])): {field: self._joined(entry[field], *place) for field in entry}
            for place, entry in held.items()
        }
        return {"state": state, "param_groups": own["param_groups"], "params": dict(enumerate(own["params"].values()))}

    def _owner(self, snapshot: Snapshot, optimizer: str, key: str) -> _Place:
        if "owners" in snapshot:
            model, name = snapshot["owners"][optimizer][key]
            return model, name
        if key in map(str, snapshot["state"][optimizer]["params"]):
            return None, key
        candidates = [model for model in self.renamings if key in names_in(self._snapshots, model)]
        models = [model for model in candidates if model in self._native["trains"][optimizer]] or candidates
        if len(models) != 1:
            raise LayoutUnknown(f"to which model the state of {key} in {optimizer} belongs")
        return models[0], key

    def _key(self, place: _Place, loose_positions: list[int]) -> str:
        model, name = place
        if model is None:
            return loose_key(loose_positions.index(int(name)))
        name = self.renamings[model](name)
        return state_key(model, self._native["ties"].get(model, {}).get(name, name), len(self.renamings))
