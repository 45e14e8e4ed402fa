"""Join fairscale's pieces of one moment into the form that a snapshot of the native run has."""

from typing import Any

import torch

from compat.testing._comparison import pieces
from compat.testing._comparison.names import names_in, renaming
from compat.testing._comparison.pieces import LayoutUnknown, PiecesByRank
from compat.testing._snapshots.format import Moment, OptimizerMember, Snapshot, state_key

_Owner = tuple[str | None, str]  # a model and fairscale's name in it, or None and a position in the optimizer


class WholeReference:
    """The snapshots that all ranks took on fairscale, joined for comparing with one rank's native snapshot.

    The runs may have different numbers of ranks. `rank` then counts round the shorter one again.
    """

    def __init__(self, moment: Moment, native_moment: Moment, rank: int) -> None:
        self._moment, self._rank = moment, rank % len(moment)
        self._local, self.native = moment[self._rank], native_moment[rank % len(native_moment)]
        self.renamings = {}
        self._on_other_stages = {}  # by model, what other ranks of a native pipeline hold in place of this one
        for model in self._local["weights"]:
            native_names = names_in(native_moment, model)
            self.renamings[model] = renaming(names_in(moment, model), native_names)
            self._on_other_stages[model] = set(native_names) - set(names_in([self.native], model))

    def snapshot(self) -> Snapshot:
        """The joined snapshot. It raises `LayoutUnknown` where an early recording does not allow one."""
        whole = {**self._local, "state": dict(self._local["state"])}
        whole.pop("owners", None)  # the keys of a whole snapshot's state name their parameters
        whole["weights"] = {model: self._by_parameter("weights", model) for model in self.renamings}
        if "gradients" in whole:
            of_models = {model: self._by_parameter("gradients", model) for model in self.renamings}
            whole["gradients"] = whole["gradients"] | of_models
        whole["buffers"] = {model: self._renamed(model, self._local["buffers"][model]) for model in self.renamings}
        for optimizer in self.native["trains"].keys() & whole["state"].keys():
            whole["state"][optimizer] = self._optimizer(optimizer)
        if "members" in whole:
            whole["members"] = {name: list(map(self._member, members)) for name, members in whole["members"].items()}
        return whole

    def _by_parameter(self, key: str, model: str) -> dict[str, Any]:
        """A model's whole "weights" or "gradients", under their native names."""
        held: dict[str, PiecesByRank] = {}
        for rank in self._ranks_with_peers_first(*self._local.get("peers", {})):
            for name, piece in self._moment[rank].get(key, {}).get(model, {}).items():
                held.setdefault(name, {})[rank] = piece
        tensors = self._renamed(model, {name: self._joined(by_rank, model, name) for name, by_rank in held.items()})
        ties = self.native["ties"].get(model, {})
        by_first_name = {ties[name]: value for name, value in tensors.items() if name in ties}
        # A flat shard has a tied weight under one name only.
        return {name: by_first_name[first] for name, first in ties.items() if first in by_first_name} | tensors

    def _ranks_with_peers_first(self, *optimizers: str) -> list[int]:
        """All ranks, and first those that share the state of these optimizers with this one."""
        peers: set[int] = set()
        for optimizer in optimizers:
            peers.update(self._local.get("peers", {}).get(optimizer, []))
        return sorted(range(len(self._moment)), key=lambda rank: rank not in peers)

    def _renamed(self, model: str, tensors: dict[str, Any]) -> dict[str, Any]:
        rename = self.renamings[model]
        return {rename(name): value for name, value in tensors.items() if not self._is_on_other_stage(model, name)}

    def _is_on_other_stage(self, model: str | None, name: str) -> bool:
        return model is not None and self.renamings[model](name) in self._on_other_stages[model]

    def _joined(self, held: PiecesByRank, model: str | None, name: str) -> Any:
        """The whole tensor from the ranks' pieces, by the recorded layouts or, without those, by the native shape."""
        if model is not None and "layouts" in self._local:
            layouts = [snapshot["layouts"].get(model, {"sharded": {}, "split": {}}) for snapshot in self._moment]
            return pieces.joined(held, name, layouts, self._rank)
        like = None if model is None else self.native["weights"].get(model, {}).get(self.renamings[model](name))
        if isinstance(like, torch.Tensor):
            return pieces.joined_by_shape(held, name, list(like.shape), self._rank, len(self._moment))
        return held.get(self._rank, next(iter(held.values())))

    def _optimizer(self, optimizer: str) -> dict[str, Any]:
        """An optimizer's joined state, under the keys that the native snapshot has."""
        local = self._local["state"][optimizer]
        loose_positions = list(local["params"])
        state = {}
        for (model, name), fields in self._state_by_owner(optimizer).items():
            if model is None and int(name) in loose_positions:
                key = state_key(None, str(loose_positions.index(int(name))), len(self.renamings))
            elif model is not None and model in self.renamings and not self._is_on_other_stage(model, name):
                key = state_key(model, self._native_name(model, name), len(self.renamings))
            else:
                continue
            state[key] = {field: self._joined(by_rank, model, name) for field, by_rank in fields.items()}
        loose = dict(enumerate(local["params"].values()))
        return {"state": state, "param_groups": local["param_groups"], "params": loose}

    def _state_by_owner(self, optimizer: str) -> dict[_Owner, dict[str, PiecesByRank]]:
        """All ranks' pieces of an optimizer's state."""
        held: dict[_Owner, dict[str, PiecesByRank]] = {}
        for rank in self._ranks_with_peers_first(optimizer):
            snapshot = self._moment[rank]
            for key, entry in snapshot["state"][optimizer]["state"].items():
                fields = held.setdefault(self._owner(snapshot, optimizer, key), {})
                for field, piece in entry.items():
                    fields.setdefault(field, {})[rank] = piece
        return held

    def _owner(self, snapshot: Snapshot, optimizer: str, key: str) -> _Owner:
        """The parameter behind a key of an optimizer's state."""
        if "owners" in snapshot:
            model, name = snapshot["owners"][optimizer][key]
            return model, name
        if key in map(str, snapshot["state"][optimizer]["params"]):
            return None, key
        candidates = [model for model in self.renamings if key in names_in(self._moment, model)]
        models = [model for model in candidates if model in self.native["trains"][optimizer]] or candidates
        if len(models) != 1:
            raise LayoutUnknown(f"to which model the state of {key} in {optimizer} belongs")
        return models[0], key

    def _member(self, member: OptimizerMember) -> OptimizerMember:
        model = member["model"]
        return member if model is None else {**member, "name": self._native_name(model, member["name"])}

    def _native_name(self, model: str, name: str) -> str:
        """The name under which the native optimizer knows a parameter: of a tie, the first."""
        name = self.renamings[model](name)
        return self.native["ties"].get(model, {}).get(name, name)
