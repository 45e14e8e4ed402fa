"""Under which names a checkpoint has this rank's tensors. Only experts have other names there than in the model."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from compat.checkpoint import models
from compat.checkpoint.combining.replicas import expert_name
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts.experts import partial_layers
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.live.load.fit import EXPERTS, Fit
from compat.checkpoint.live.view.model import LiveModel, LiveTensor
from compat.checkpoint.ranks.team import Team


class SavedNames:
    """The checkpoint's names for each live tensor, in `of`, and the names that this rank passes over."""

    def __init__(self, checkpoint: Checkpoint, model: LiveModel, team: Team, keep_experts: bool, fit: Fit) -> None:
        self._weights, self._experts, self._team = checkpoint.weights, model.experts, team
        self.not_for_this_rank: set[str] = set()  # other ranks' experts, and what the model computes for itself
        # A file with as many experts as this rank has may be its own. One that several ranks read cannot be.
        self._lone_layers = partial_layers(checkpoint.shapes).keys() & model.experts.layers.keys()
        for path in sorted(self._lone_layers):
            if team.size > 1 or (model.experts.ranks.get(path) and not keep_experts):
                fit.add(EXPERTS, _lone_file_problem(path, team))
        self.of = {tensor: self._names_of(tensor) for tensor in model.tensors}
        self.not_for_this_rank.difference_update(*self.of.values())
        self._pass_over_derived(checkpoint, model, fit)

    def _names_of(self, tensor: LiveTensor) -> list[str]:
        by_rank = tensor.expert_names(self._team.index)
        if any(name in self._weights for name in by_rank):
            return by_rank
        layer = self._experts.layer_of(tensor.name)
        if layer is None or layer in self._lone_layers:
            return tensor.names
        if dist.is_initialized() and (kept := self._kept_by_rank(tensor, dist.get_rank()))[0] in self._weights:
            for rank in range(dist.get_world_size()):
                self.not_for_this_rank.update(self._kept_by_rank(tensor, rank))
            return kept
        for name in tensor.names:
            self.not_for_this_rank.update(self._experts.names_on_all_ranks(name))
        return list(map(self._experts.whole_name, tensor.names))

    def with_local_module_state(self, checkpoint: Checkpoint, model: LiveModel) -> Checkpoint:
        """The checkpoint with the extra state of only this rank's experts, under the names that they have here."""
        on_all_ranks = {name: set(self._experts.names_on_all_ranks(name)) for name in model.stateful}
        numbered = {name: names for name, names in on_all_ranks.items() if names <= checkpoint.module_state.keys()}
        taken = set().union(*numbered.values())

        def local(state: dict[str, Any]) -> dict[str, Any]:
            local_state = {name: value for name, value in state.items() if name not in taken}
            for name in numbered:
                if (whole_name := self._experts.whole_name(name)) in state:
                    local_state[name] = state[whole_name]
            return local_state

        origin = replace(checkpoint.origin, module_state=local(checkpoint.origin.module_state))
        return replace(checkpoint, module_state=local(checkpoint.module_state), origin=origin)

    @staticmethod
    def _kept_by_rank(tensor: LiveTensor, rank: int) -> list[str]:
        """The names that `keep_experts` gives an expert that had no wrapper."""
        return [expert_name(name, parent(name), rank) for name in tensor.names]

    def _pass_over_derived(self, checkpoint: Checkpoint, model: LiveModel, fit: Fit) -> None:
        """Leave out what a known family computes for itself, such as Llama's `rope.freqs`, if the model lacks it."""
        family = models.recognise(checkpoint.shapes)
        endings = tuple(f".{name}" for name in family.derived) if family else ()
        for name in checkpoint.weights:
            if f".{name}".endswith(endings) and name not in model.named:
                self.not_for_this_rank.add(name)
                fit.notices.append(f"{name} is not loaded: the model computes it for itself.")


def _lone_file_problem(path: str, team: Team) -> str:
    problem = f"the checkpoint has only one rank's experts of {path}; load all ranks' files"
    return problem if team.size > 1 else f"{problem}, or pass keep_experts=True if this file is this rank's own"
