"""Group the found files into sets, and tell what each set holds by opening one file of each series."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass

from compat.checkpoint import assumptions, models
from compat.checkpoint.containers.torch_file import NotACheckpointError
from compat.checkpoint.errors import CheckpointError, MismatchError
from compat.checkpoint.frameworks.other_systems import OtherSystemError
from compat.checkpoint.layouts.experts import parse_expert, partial_layers
from compat.checkpoint.layouts.optimizer import state_shape
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.filenames import FileSet, Name, Role
from compat.checkpoint.sources.discovery.search import Found
from compat.checkpoint.sources.saved.envelope import Envelope, Weights
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.saved.shard_signs import (
    has_flat_keys,
    is_conventional_parameter,
    is_known_buffer,
    without_wrappers,
    wrapper_paths,
)
from compat.checkpoint.sources.weights.schemes import needs_other_ranks
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import recorded_checksum, sample, view_of
from compat.checkpoint.tensors.lazy import LazyTensor

_TRIES_PER_SERIES = 3


@dataclass
class Series:
    """Files whose names differ only in numbers, and what one of them holds."""

    names: list[Name]
    sample: Envelope | None = None
    error: CheckpointError | None = None  # of the first file that could not be read

    def sets(self, rank_at: int | None = None) -> list[FileSet]:
        labelled = filenames.labelled(self.names, Role.RANK)
        return filenames.split_series(self.names, rank_at if labelled is None else labelled)


@dataclass
class Catalog:
    """The found files, by series."""

    found: Found
    model: PlainModel | None
    files: OpenedFiles

    def __post_init__(self) -> None:
        self.named = set(self.found.named)
        self.wanted = {*self.found.named, *self.found.searched}
        everything = filenames.group_by_series([*self.found.named, *self.found.searched, *self.found.nearby])
        self.all_series = [self._probe(names) for names in everything if self._has_wanted(names)]
        self._nearby = [names for names in everything if not self._has_wanted(names)]

    def _has_wanted(self, names: list[Name]) -> bool:
        return any(name.path in self.wanted for name in names)

    def open(self, path: Location) -> Envelope:
        return self.files.open(path)

    def _probe(self, names: list[Name]) -> Series:
        series = Series(names)
        named = [name.path for name in names if name.path in self.named]
        with contextlib.suppress(CheckpointError):
            if len(named) == 1 and self.holds_whole_model(self.open(named[0])):
                return Series(names, self.open(named[0]))  # its neighbours may be anything
        wanted_sets = [found for found in series.sets() if self._has_wanted(found.names)]
        for name in [name for found in wanted_sets for name in found.names][:_TRIES_PER_SERIES]:
            try:
                series.sample = self.open(name.path)
                break
            except CheckpointError as error:
                series.error = series.error or error
        return series

    def nearby_series(self, of: FileSet) -> list[Series]:
        """Series beside a named shard whose names differ from its own only in what they hold."""
        related = []
        for names in self._nearby:
            series = Series(names)
            rank_at = None if filenames.labelled(names, Role.RANK) is not None else len(names[0].numbers) - 1
            for found in (*series.sets(), *(series.sets(rank_at) if names[0].numbers else ())):
                if found.is_named_like(of):
                    series.names = found.names if len(found.names) > 1 or len(names) == 1 else names
                    try:
                        series.sample = self.open(found.paths[0])
                    except CheckpointError as error:
                        series.error = error
                    related.append(series)
                    break
        return related

    def weight_sets(self, series: Series, is_numbered: bool) -> list[FileSet]:
        """A bare number is a rank only in the names of files that are not complete by themselves."""
        names, held = series.names, series.sample
        if len(names) == 1 or filenames.labelled(names, Role.RANK) is not None:
            return self.narrowed(series.sets())
        part_at = filenames.labelled(names, Role.PART)
        if part_at is not None and filenames.unlabelled_rank(names) is None:
            # FSDP shards can be called consolidated.00.pth too. metaseq's model_part is always a part.
            is_rank = held is not None and bool(held.layouts) and self.is_shard(held)
            is_rank &= "model_part" not in names[0].template[part_at]
            return self.narrowed(series.sets(part_at if is_rank else None))
        if not (is_numbered and part_at is None) and not self.holds_shares(series):
            return self.narrowed(series.sets())
        if part_at is not None and held is not None and not _records_sharding(held):
            # A part that holds only vectors looks like a shard, and the next run's folder like its next rank's.
            folders = {name.path.parent for name in names if name.path in self.wanted}
            own = [name for name in names if name.path.parent in folders]
            if filenames.labelled(own, Role.PART) in filenames.varying(own) and filenames.unlabelled_rank(own) is None:
                return self.narrowed(series.sets())
        wanted = [name for name in names if name.path in self.wanted]
        beside = [name for name in names if name.path.parent == wanted[0].path.parent]
        for evidence in (wanted, beside):  # a folder with a similar name may be another run's
            if (rank_at := filenames.unlabelled_rank(evidence)) is not None and evidence[0].numbers[rank_at] == 0:
                return self.narrowed(series.sets(rank_at))
        return self.narrowed(series.sets(filenames.unlabelled_rank(names)))

    def are_parts(self, sample: Envelope | None, has_plan: bool) -> bool:
        """With a plan, numbered files of whole tensors are parts, whatever their names call them."""
        if sample is None or self.is_shard(sample):
            return False
        return has_plan or any(models.part_count(own.shapes) > 1 for own in sample.weights.values())

    def is_shard(self, envelope: Envelope) -> bool:
        models = [weights for weights in envelope.weights.values() if weights.is_certain]
        return any(needs_other_ranks(weights, envelope.layouts.values(), self.model) for weights in models)

    def holds_whole_model(self, envelope: Envelope) -> bool:
        """Whether a file's weights are neither a shard nor, as far as their shapes show, a tensor-parallel part."""
        held = models_in(envelope)
        if not held or self.is_shard(envelope):
            return False
        if self.model is None:
            return all(models.part_count(weights.shapes) == 1 for weights in held)
        return not all(_is_a_part_of(without_wrappers(weights, self.model), self.model) for weights in held)

    def holds_shares(self, series: Series) -> bool:
        """Whether the files hold shards, or else one model beside each rank's own optimizer state or experts."""
        if series.sample is None or self.is_shard(series.sample):
            return series.sample is not None
        pair = series.names[:2]
        may_hold_experts = all(name.path in self.wanted for name in pair) and _lacks_experts(series.sample)
        if len(pair) < 2 or not (may_hold_experts or has_partial_state(series.sample)):
            return False
        if pair[0].path.parent != pair[1].path.parent and not all(name.path in self.wanted for name in pair):
            return False  # more likely another run's folder
        try:
            first, second = (self.open(name.path) for name in pair)
        except CheckpointError:
            return False
        return have_same_weights(first, second) or (may_hold_experts and _share_all_but_experts(first, second))

    def narrowed(self, sets: list[FileSet]) -> list[FileSet]:
        """One file brings in its siblings. Several are taken as the user's own choice."""
        kept = []
        for found in sets:
            chosen = [name for name in found.names if name.path in self.wanted]
            if chosen:
                kept.append(FileSet(chosen, found.rank_at, found.part_at) if len(chosen) > 1 else found)
        return kept

    def raise_for_unreadable(self, all_series: list[Series], *, needs_optimizer: bool) -> None:
        """An unreadable file is passed over only when nothing suggests that it is part of the checkpoint."""
        for series in all_series:
            if series.sample is None and series.error is not None:
                path = next((name.path for name in series.names if str(name.path) == series.error.file), None)
                path = path or series.names[0].path
                is_unneeded = not needs_optimizer and "optim" in path.name.lower()
                is_alone = self.wanted == {path} and path in self.named
                if is_alone or (not is_unneeded and may_matter(path, series.error, path in self.named)):
                    raise series.error

    def load(self, found: FileSet) -> Ranked[Ranked[Envelope]]:
        """Every file of a set, by part and then by rank."""
        parts = []
        by_part: dict[int, list[Name]] = {}
        for name in sorted(found.names, key=found.rank):
            by_part.setdefault(found.part(name), []).append(name)
        for part, names in sorted(by_part.items()):
            ranks, paths = [found.rank(name) for name in names], [name.path for name in names]
            for position in range(1, len(names)):
                if ranks[position] == ranks[position - 1]:
                    cause = f"has the same number, {ranks[position]}, as {paths[position - 1]}"
                    raise MismatchError(cause, file=paths[position], advice="Move the copy out of the folder.")
            first = self.open(paths[0])
            envelopes = [first, *(self.files.open_slim(path, first) for path in paths[1:])]
            is_numbered = found.rank_at is not None or found.in_given_order
            parts.append((part, Ranked(envelopes, paths, ranks, found.total(found.rank_at), is_numbered)))
        numbers, values = [part for part, _ in parts], [ranked for _, ranked in parts]
        files = [ranked.files[0] for ranked in values]
        return Ranked(values, files, numbers, found.total(found.part_at), found.part_at is not None, "part")


def may_matter(path: Location, error: CheckpointError, is_named: bool) -> bool:
    """Whether an unreadable file's name, or the reason why it is unreadable, suggests a checkpoint."""
    has_word = bool(assumptions.CHECKPOINT_WORD.search(path.name))
    has_suffix = bool(assumptions.CHECKPOINT_SUFFIX.search(path.name)) or (has_word and path.suffix.lower() == ".bin")
    if isinstance(error, NotACheckpointError):
        return has_suffix and (has_word or is_named)
    return has_suffix or isinstance(error, OtherSystemError) or bool(assumptions.METADATA_FILE.search(path.name))


def _records_sharding(envelope: Envelope) -> bool:
    has_signs = any(has_flat_keys(weights) or wrapper_paths(weights) for weights in envelope.weights.values())
    return has_signs or bool(envelope.layouts) or has_partial_state(envelope)


def _is_a_part_of(weights: Weights, model: PlainModel) -> bool:
    shapes = model.shapes
    cut = [(held, shapes[name]) for name, held in weights.shapes.items() if shapes.get(name, held) != held]
    return bool(cut) and all(0 < math.prod(held) < math.prod(whole) for held, whole in cut)


def models_in(envelope: Envelope) -> list[Weights]:
    """The state dicts of a file. Where no name or record shows one, a dict of tensors with a matrix in it counts."""
    held = [weights for weights in envelope.weights.values() if weights.tensors]
    certain = [weights for weights in held if weights.is_certain]
    if certain or envelope.layouts:
        return certain
    return [weights for weights in held if any(len(shape) > 1 for shape in weights.shapes.values())]


def _tensors(envelope: Envelope) -> list[tuple[str, LazyTensor]]:
    return [item for weights in models_in(envelope) for item in weights.tensors.items()]


def _trained(envelope: Envelope) -> list[LazyTensor]:
    tensors = _tensors(envelope)
    return [tensor for name, tensor in tensors if is_conventional_parameter(name)] or [t for _, t in tensors]


def _print_of(tensor: LazyTensor) -> object:
    return recorded_checksum(tensor) or sample(tensor)


def fingerprint(envelope: Envelope) -> list[object]:
    """Enough of a file's trained weights to tell them from any others."""
    return list(map(_print_of, _trained(envelope)))


def have_same_weights(first: Envelope, second: Envelope) -> bool:
    """Whether two files hold one model. What differs is taken for buffers, unless the optimizer has only that."""
    if fingerprint(first) != fingerprint(second):
        return False
    theirs = dict(_tensors(second))
    others = [(name, own) for name, own in _tensors(first) if name in theirs and not is_known_buffer(name)]
    differing = Counter(own.shape for name, own in others if _print_of(own) != _print_of(theirs[name]))
    entries = [entry for saved in first.optimizers.values() for entry in saved.entries]
    optimized = Counter(filter(None, map(state_shape, entries)))
    return not optimized or not optimized <= differing  # two runs that train adapters share all frozen weights


def _lacks_experts(envelope: Envelope) -> bool:
    return any(partial_layers(weights.shapes) for weights in models_in(envelope))


def _share_all_but_experts(first: Envelope, second: Envelope) -> bool:
    ours, theirs = ({n: own for n, own in _tensors(e) if is_conventional_parameter(n)} for e in (first, second))
    shared = [name for name in ours if not parse_expert(name)]
    return ours.keys() == theirs.keys() and all(_print_of(ours[name]) == _print_of(theirs[name]) for name in shared)


def has_partial_state(envelope: Envelope) -> bool:
    """Whether an optimizer has fewer ids than there are parameters, or state in shapes that none has."""
    shapes = [tensor.shape for tensor in _trained(envelope)]
    held = [list(map(state_shape, saved.entries)) for saved in envelope.optimizers.values() if saved.wrapper_of is None]
    return any(
        len(own) < len(set(map(view_of, _trained(envelope)))) or set(filter(None, own)) - set(shapes) for own in held
    )


def same_files(first: FileSet, second: FileSet) -> bool:
    """Whether two sets are the same files, as when `last.ckpt` is a link to the newest save."""
    return [path.resolved() for path in first.paths] == [path.resolved() for path in second.paths]
