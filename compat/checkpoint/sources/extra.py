"""Build `extra`: the rest of rank 0's envelope and the counters beside it, without any one rank's shard."""

from typing import Any

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import RANK_EXTRAS, Checkpoint, RankExtras
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.experts import parse_expert
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.part_files import PartFiles
from compat.checkpoint.sources.saved.plain_data import KeyPath, PlainData, dotted, prefixes
from compat.checkpoint.sources.saved.rank_differences import differing_paths
from compat.checkpoint.sources.saved.shard_signs import is_local
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import is_cut

_ONE_SHARD = "only one rank's shard of it"


def report_differences(checkpoint: Checkpoint, envelopes: Ranked[Envelope]) -> None:
    """Name the values that the other files have differently, since the output has only the first one's."""
    paths = list(envelopes.first.differs_at)  # among the ranks of a dcp folder
    for other in envelopes.values[1:]:
        paths += other.differs_at if other.is_slim else [*other.differs_at, *differing_paths(envelopes.first, other)]
    shards = set(checkpoint.origin.shard_paths) | _state_of_numbered_experts(checkpoint, envelopes.first)
    names = [dotted(path) for path in dict.fromkeys(paths) if shards.isdisjoint(prefixes(path))]
    if names:
        word, first = envelopes.word, envelopes.numbers[0]
        why = f"the other {word}s' values, which differ from {word} {first}'s"
        checkpoint.findings.drop(listing(names, None), why, in_any_envelope=True)


def _state_of_numbered_experts(checkpoint: Checkpoint, first: Envelope) -> set[KeyPath]:
    """The paths of the experts' extra state, if the output has that of every rank."""
    held = []
    for at, weights in first.weights.items():
        held += [(*at, key) for key in weights.others if parse_expert(key)]
    return set(held) if len(list(filter(parse_expert, checkpoint.module_state))) > len(held) else set()


def read_extra(checkpoint: Checkpoint, part: PartFiles, shard_sizes: set[int], is_one_of_parts: bool) -> dict[Any, Any]:
    """Collect all that is neither weights nor optimizer state. `shard_sizes` are the lengths of the weights' shards."""
    extra: dict[Any, Any] = {}
    findings = checkpoint.findings
    for envelopes in part.file_sets:
        exclude = _Exclusions(part, envelopes, shard_sizes, is_one_of_parts)
        rest = PlainData(findings, exclude, takes_first_ranks=True).convert(envelopes.first.tree, ())
        if envelopes is part.main:
            checkpoint.origin.shard_paths = exclude.shard_paths
        report_differences(checkpoint, envelopes)
        if envelopes is part.main and envelopes.first.has_native_keys:
            rest = _unpack_native_extra(checkpoint, rest, envelopes.first)
        _add_keys(extra, rest, envelopes)
    if part.optimizer is not None and (surplus := part.optimizer.saved_optimizer.plain_surplus):
        key = dotted(part.optimizer.at) if part.optimizer.at else "optimizer"
        extra[key] = PlainData(findings).convert(surplus, (key,))
    for key, envelopes in part.state.items():
        is_merged_in = key.startswith("(")
        state = PlainData(findings).convert(envelopes.first.tree, () if is_merged_in else (key,))
        _add_keys(extra, state if is_merged_in else {key: state}, envelopes)
        report_differences(checkpoint, envelopes)
    return extra


def _unpack_native_extra(checkpoint: Checkpoint, rest: dict[Any, Any], envelope: Envelope) -> dict[Any, Any]:
    """A file in our own form has its values under the key "extra", and each rank's beside that."""
    if not envelope.tree.get("model"):
        rest.pop("model", None)
    checkpoint.rank_extras = RankExtras.parse(rest.pop(RANK_EXTRAS, None))
    return {**(rest.pop("extra", None) or {}), **rest}


def _add_keys(extra: dict[Any, Any], content: Any, envelopes: Ranked[Envelope]) -> None:
    """A key that an earlier file has with another value gets the name of this one."""
    if not isinstance(content, dict):
        content = {"items": content} if content else {}
    for key, value in content.items():
        is_taken = key in extra and not same_value(extra[key], value)
        extra[f"{key} ({envelopes.files[0].name})" if is_taken else key] = value


class _Exclusions:
    """Tells `PlainData` which values of an envelope to leave out of `extra`.

    A call gives None to keep a value, "" for one that is converted elsewhere, and otherwise the reason for the report.
    """

    def __init__(
        self, part: PartFiles, envelopes: Ranked[Envelope], shard_sizes: set[int], is_one_of_parts: bool
    ) -> None:
        self._envelopes, self._envelope, self._is_one_of_parts = envelopes, envelopes.first, is_one_of_parts
        self._shard_sizes = shard_sizes
        self.shard_paths: list[KeyPath] = []
        self._optimizer_at = part.optimizer.at if part.optimizer and part.optimizer.envelopes is envelopes else None
        self._weights_at = part.weights_at if envelopes is part.main else None

    def __call__(self, path: KeyPath, value: Any) -> str | None:
        envelope = self._envelope
        if envelope.is_native and path[:1] in (("extra",), (RANK_EXTRAS,)) and not self._is_chosen(path):
            return None
        if path in envelope.optimizers and (path == self._optimizer_at or not envelope.is_in_native_extra(path)):
            return "" if path == self._optimizer_at else "this optimizer's state, which was not asked for"
        if path and path[:-1] in envelope.layouts and path[-1] in ("param_metadata", "buffer_names"):
            return ""
        if path and path[:-1] == self._weights_at:
            chosen = envelope.weights[path[:-1]]
            return "" if path[-1] in chosen.tensors or path[-1] in chosen.others else None
        if path != self._weights_at and path in envelope.weights and self._is_shard(path):
            self.shard_paths.append(path)
            return f"{_ONE_SHARD} is in a file; convert it with {option('key', dotted(path))}"
        if isinstance(value, LazyTensor) and self._is_loose_shard(path, value):
            self.shard_paths.append(path)
            return f"{_ONE_SHARD} is in a file"
        return None

    def _is_chosen(self, path: KeyPath) -> bool:
        return path == self._optimizer_at or path[:-1] == self._weights_at

    def _is_shard(self, path: KeyPath) -> bool:
        weights = self._envelope.weights[path]
        layouts: list[Layout | None] = [*self._envelope.layouts.values()] or [None]
        if weights.is_certain and (self._is_one_of_parts or any(is_local(weights, layout, None) for layout in layouts)):
            return True
        return any(self._is_loose_shard((*path, key), tensor) for key, tensor in weights.tensors.items())

    def _is_loose_shard(self, path: KeyPath, tensor: LazyTensor) -> bool:
        """Such as an fp32 master copy: as long as a shard of the weights, and different on the next rank."""
        if is_cut(tensor):
            return True
        if len(tensor.shape) != 1 or tensor.numel not in self._shard_sizes or not tensor.dtype.is_floating_point:
            return False
        if len(self._envelopes) == 1:
            return True
        other = self._envelopes.values[1]
        there = other.weights[path[:-1]].tensors.get(path[-1]) if path[:-1] in other.weights else other.loose.get(path)
        return not same_value(tensor, there)
