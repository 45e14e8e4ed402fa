"""Experts are whole on every rank, under the same names and with other values. Each needs a name of its own."""

from collections.abc import Mapping
from dataclasses import replace

from compat.checkpoint.combining import replicas
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, listing
from compat.checkpoint.layouts.experts import gate_rows, in_expert_order, parse_expert, partial_layers
from compat.checkpoint.layouts.names import innermost
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.schemes.scheme import RankWeights
from compat.checkpoint.stores import Location


class Experts:
    """The output's names for the ranks' experts: by their numbers where the files show those, or else by rank.

    `shapes` are those of one rank's plain model. A set of files that lacks experts is refused here.
    """

    def __init__(self, saved: RankWeights, shapes: dict[str, tuple[int, ...]], findings: Findings) -> None:
        self._ranks, self._keeps_ranks, self._findings = saved.ranks, saved.keep_experts, findings
        self.by_local_name: dict[str, tuple[str, ...]] = {}  # the names that were handed out, for each rank in turn
        _require_same_count(shapes, saved.expert_count, saved.ranks.files[0])
        self._layers = partial_layers(shapes, saved.expert_count)
        if len(saved.ranks) == 1 and not saved.ranks.first.per_rank:
            self._require_any(shapes, saved.expert_count)
            self._layers = {}  # a lone file keeps its own numbers, and is refused as a whole model later
        for path, layer in self._layers.items():
            if len(saved.ranks) < layer.holders:
                findings.lack(
                    saved.ranks.incomplete(layer.holders, f" {path} has {layer.total} experts, {layer.local} a rank.")
                )
                self._layers[path] = layer._replace(total=layer.local * len(saved.ranks))
            replace(saved.ranks, total=None).require_complete()

    def _require_any(self, shapes: dict[str, tuple[int, ...]], count: int | None) -> None:
        """fairseq's file of what the ranks share has the gates, and its settings say that there are experts."""
        if count is not None and gate_rows(shapes) and not any(map(parse_expert, shapes)):
            cause = f"has none of the {count} experts that its settings state, so the files of each rank are missing"
            self._findings.lack(MissingError(cause, file=self._ranks.files[0], advice="Put them beside this one."))

    def notice_sharded(self, checkpoint: Checkpoint, keys: list[str]) -> None:
        """Say that experts were not wrapped by themselves, so that FSDP made one set of all ranks' own."""
        checkpoint.origin.has_all_experts = True
        self._findings.notice(
            f"The experts in {listing(keys, None)} were sharded like other parameters, so all ranks shared one set, "
            "and the output has fewer experts than the gate has rows."
        )

    def is_numbered(self, name: str) -> bool:
        """Whether the files show that this is an expert's tensor, and which number it has on each rank."""
        expert = parse_expert(name) if self._layers and not self._keeps_ranks else None
        return expert is not None and expert.layer in self._layers

    def names(self, name: str, path: str) -> tuple[str, ...]:
        """A tensor's name for each rank in turn, without the ranks that only hold copies. `path` is its expert."""
        expert = parse_expert(name)
        if expert is not None and self.is_numbered(name):
            layer = self._layers[expert.layer]
            names = tuple(layer.name_on(rank, expert) for rank in range(layer.holders))
        else:
            names = tuple(replicas.expert_name(name, path, number) for number in self._ranks.numbers)
        self.by_local_name[name] = names
        return names

    def compare_copies(self, key: str, holders: int) -> None:
        """With more ranks than experts, the later ranks repeat the earlier ones. `key` is in the state dicts."""
        tensors = self._ranks.map(lambda weights: weights.tensors)
        for first in range(min(holders, len(tensors) - holders)):
            copies = tensors.at(range(first, len(tensors), holders))
            replicas.compare_weights(copies, [key], self._findings, assumptions.REPLICA_DRIFT, _not_a_copy)

    def put_in_order(self, checkpoint: Checkpoint) -> None:
        """Sort the experts by their numbers, as the model on one GPU has them."""
        if self._layers and not self._keeps_ranks:
            order = in_expert_order(checkpoint.weights, self._layers, behind_gates=bool(self._ranks.first.per_rank))
            checkpoint.weights = {name: checkpoint.weights[name] for name in order}


def with_numbered_modules(weights: Weights, ranks: list[Weights], experts: Mapping[str, tuple[str, ...]]) -> Weights:
    """One rank's state dict, with the versions and the extra state of all ranks' numbered experts."""
    paths = {}  # for an expert's module in the files, that of each rank in the output
    for name, by_rank in experts.items():
        if by_rank[0] == name:
            paths[_expert_path(name)] = list(map(_expert_path, by_rank))
    others, versions = dict(weights.others), dict(weights.versions)
    for key in weights.others:
        if (path := innermost(key, paths)) is not None:
            for new_path, rank in zip(paths[path], ranks, strict=False):
                if key in rank.others:
                    others[new_path + key[len(path) :]] = rank.others[key]
    for key, version in weights.versions.items():
        if (path := innermost(key, paths)) is not None:
            versions |= {new_path + key[len(path) :]: version for new_path in paths[path]}
    return replace(weights, others=others, versions=versions)


def _expert_path(name: str) -> str:
    expert = parse_expert(name)
    return name if expert is None else str(expert._replace(rest=""))


def _require_same_count(shapes: dict[str, tuple[int, ...]], count: int | None, file: Location) -> None:
    for path, rows in gate_rows(shapes).items():
        if count not in (None, rows):
            cause = f"says in its settings that there are {count} experts, and the gate of {path} has {rows}"
            raise MismatchError(cause, file=file, advice="Use the files of one save.")


def _not_a_copy(name: str, file: Location, first: Location) -> CheckpointError:
    return MismatchError(
        f"has more ranks than experts, so {name} should be a copy of that in {first}, and it differs",
        file=file,
        advice=f"If the ranks were grouped in another way, pass {option('keep_experts')}. Otherwise use the files of "
        f"one save.",
    )
