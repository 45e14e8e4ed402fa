"""Whether files that each hold a whole model are ranks of one save. Their names only suggest it."""

from dataclasses import dataclass
from typing import NamedTuple

from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import CheckpointError, listing
from compat.checkpoint.layouts.experts import parse_expert, partial_layers
from compat.checkpoint.layouts.optimizer import state_shape
from compat.checkpoint.options import Reading, option
from compat.checkpoint.sources.discovery.catalog import (
    Catalog,
    fingerprint,
    has_partial_state,
    have_same_weights,
    models_in,
)
from compat.checkpoint.sources.discovery.filenames import FileSet, Name
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.shard_signs import wrapper_paths
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import same_value


class Choice(NamedTuple):
    weights: FileSet  # the files to read
    save: FileSet  # those of the same save, whose names lead to its optimizer's files
    named: Location | None = None  # the one file with whole weights that the user named


@dataclass
class Siblings:
    catalog: Catalog
    reading: Reading
    findings: Findings

    def separated(self, found: FileSet, stand_in: Envelope | None = None) -> list[FileSet]:
        """The set, or each of its files if they are whole models from different saves, such as sft_r1 and sft_r2.

        Where a file is unreadable, `stand_in` shows what it held, and the names decide.
        """
        if len(found.names) == 1 or found.part_at is not None or self._is_asked_to_join() or self._named(found):
            return [found]
        first, second = (self._opened(name.path) for name in found.names[:2])
        if first is None or second is None:
            first, second = stand_in, None
        if first is None or not self.catalog.holds_whole_model(first) or _has_some_experts(first):
            return [found]
        may_be_ranks = found.total(found.rank_at) or (found.rank(found.names[0]) == 0 and not first.is_native)
        if may_be_ranks or found.is_named_as_ranks or (second is not None and _adds_no_weights(second, first)):
            return [found]
        return [FileSet([name]) for name in found.names]

    def choose(self, found: FileSet) -> Choice:
        """A named file with whole weights gives its own. Its siblings are read only for what it lacks."""
        name = self._named(found)
        own = None if name is None else self._opened(name.path)
        if name is None or own is None or not self.catalog.holds_whole_model(own):
            return Choice(found, found)
        if found.is_named_as_parts or (found.total(found.rank_at) and _divides_keys(own, self._sibling(found, name))):
            return Choice(found, found)
        if self._is_asked_to_join() or (len(found.names) > 1 and self._needs_siblings(found, name, own)):
            return Choice(found, found, name.path)
        is_share = found.is_named_as_ranks and not own.is_native and has_partial_state(own)
        alone = FileSet([name], found.rank_at if is_share and len(found.names) == 1 else None)
        if found.part_at is not None and len(found.names) > 1:
            others = listing((path for path in found.paths if path != name.path), None)
            self.findings.assume(
                f"{name.path} is taken for a whole model. If it is a tensor-parallel part, with {others}, pass "
                f"{option('tensor_parallel')}."
            )
        return Choice(alone, found if self._are_replicas(found, name, own) else alone, name.path)

    def _is_asked_to_join(self) -> bool:
        return self.reading.keep_experts or self.reading.tensor_parallel is not None

    def _named(self, found: FileSet) -> Name | None:
        wanted = [name for name in found.names if name.path in self.catalog.wanted]
        return wanted[0] if len(wanted) == 1 and wanted[0].path in self.catalog.named else None

    def _opened(self, path: Location) -> Envelope | None:
        try:
            return self.catalog.open(path)
        except CheckpointError:
            return None

    def _sibling(self, found: FileSet, name: Name) -> Envelope | None:
        return next((self._opened(other.path) for other in found.names if other != name), None)

    def _needs_siblings(self, found: FileSet, name: Name, own: Envelope) -> bool:
        if found.rank_at is None:
            return False
        if _has_some_experts(own):
            return True
        sibling = self._sibling(found, name)
        if sibling is not None and found.is_named_as_ranks and _differ_as_experts_do(own, sibling):
            return True
        if self.reading.weights_only or own.is_native or not has_partial_state(own):
            return False
        return self._are_replicas(found, name, own) or (sibling is None and found.rank(found.names[0]) == 0)

    def _are_replicas(self, found: FileSet, name: Name, own: Envelope) -> bool:
        sibling = self._sibling(found, name) if found.rank_at is not None else None
        if sibling is None or own.is_native:
            return False
        if _adds_no_weights(sibling, own):
            return True
        # OSS with broadcast_fp16 leaves the ranks' weights a little apart.
        counts_from_0 = found.rank(found.names[0]) == 0
        has_other_state = bool(own.optimizers and sibling.optimizers) and _state_shapes(own) != _state_shapes(sibling)
        has_signs = found.is_named_as_ranks or has_other_state
        return counts_from_0 and has_signs and _shapes(own) == _shapes(sibling)


def _adds_no_weights(sibling: Envelope, own: Envelope) -> bool:
    """Whether the sibling has the same weights, or none, as where only rank 0 saves them."""
    names = set().union(*_shapes(own))
    has_a_model = any(weights.is_certain or not names.isdisjoint(weights.tensors) for weights in models_in(sibling))
    return not has_a_model or have_same_weights(own, sibling)


def _shapes(envelope: Envelope) -> list[dict[str, tuple[int, ...]]]:
    return [weights.shapes for weights in models_in(envelope)]


def _state_shapes(envelope: Envelope) -> list[list[tuple[int, ...] | None]]:
    return [list(map(state_shape, saved.entries)) for saved in envelope.optimizers.values()]


def _divides_keys(own: Envelope, sibling: Envelope | None) -> bool:
    return sibling is None or set().union(*_shapes(own)).isdisjoint(set().union(*_shapes(sibling)))


def _has_some_experts(envelope: Envelope) -> bool:
    return any(partial_layers(shapes) or all(map(parse_expert, shapes)) for shapes in _shapes(envelope) if shapes)


def _differ_as_experts_do(own: Envelope, sibling: Envelope) -> bool:
    """Whether two state dicts that FSDP gathered at one step have some weights in common, and not all."""
    has_inner_wrappers = any(any(wrapper_paths(weights)) for weights in own.weights.values())
    if not has_inner_wrappers or _shapes(own) != _shapes(sibling) or not same_value(own.counters, sibling.counters):
        return False
    return {ours == theirs for ours, theirs in zip(fingerprint(own), fingerprint(sibling), strict=True)} == {
        True,
        False,
    }
