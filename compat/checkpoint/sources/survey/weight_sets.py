"""Cut a series of weights' files into saves: which number is the rank, and what a named file brings with it."""

from dataclasses import dataclass, field

from compat.checkpoint.errors import CheckpointError, listing
from compat.checkpoint.layouts.experts import lacks_experts
from compat.checkpoint.options import option
from compat.checkpoint.sources import evidence
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.shard_signs import wrapper_paths
from compat.checkpoint.sources.survey import filenames, likeness
from compat.checkpoint.sources.survey.file_sets import FileSet, split_into_sets
from compat.checkpoint.sources.survey.filenames import Name, Role
from compat.checkpoint.sources.survey.series import Sampler, Series
from compat.checkpoint.stores import Location


@dataclass(eq=False)
class Draft:
    """A save of which only the weights are known so far."""

    weights: FileSet
    series: Series
    experts: FileSet | None = None  # each rank's own
    replicas: FileSet | None = None  # the set of a named file that is read alone; its names lead to the optimizer's
    named: Location | None = None  # the one file with whole weights that the user named
    is_optimizer_alone: bool = False
    refusal: CheckpointError | None = None
    assumed: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def siblings(self) -> FileSet:
        """The weights' files of all ranks, whether they are read or not."""
        return self.replicas or self.weights


def drafts_of(series: Series, sampler: Sampler) -> list[Draft]:
    """The saves in a series that have a file which the user asked for."""
    sample = sampler.opened(series.sample)
    if sample is None:
        return [Draft(file_set, series) for file_set in sampler.narrowed(split_into_sets(series.names))]
    try:
        sets = sampler.narrowed(split_into_sets(series.names, _bare_rank(series.names, sample, sampler)))
    except CheckpointError as error:
        return [Draft(FileSet(series.names), series, refusal=error)]
    drafts = []
    for file_set in sets:
        wanted = [name for name in file_set.names if name.path in sampler.wanted]
        if len(wanted) == 1 and wanted[0].path in sampler.named:
            drafts.append(_NamedFile(wanted[0], file_set, sampler).draft(series))
        elif _are_different_saves(file_set, sample, sampler):
            drafts += [Draft(FileSet([name]), series) for name in file_set.names]
        else:
            drafts.append(Draft(file_set, series))
    return drafts


def _bare_rank(names: list[Name], sample: Envelope, sampler: Sampler) -> int | None:
    """The position of a rank that is not called one. It is a rank only in files that are not complete by themselves."""
    if len(names) == 1 or filenames.labelled(names, Role.RANK) is not None:
        return None
    part_at = filenames.labelled(names, Role.PART)
    if part_at is not None and filenames.unlabelled_rank(names) is None:
        # FSDP shards can be called consolidated.00.pth too. metaseq's model_part is always a part.
        is_shard = bool(sample.layouts) and evidence.is_shard(sample, sampler.reading.model)
        return part_at if is_shard and "model_part" not in names[0].template[part_at] else None
    are_parts = part_at is None and evidence.is_part(sample, sampler.reading)
    if filenames.labelled(names, Role.PIECE) is not None or not (are_parts or hold_shares(names, sample, sampler)):
        return None
    wanted = [name for name in names if name.path in sampler.wanted]
    if (rank_at := filenames.unlabelled_rank(wanted)) is not None and wanted[0].numbers[rank_at] == 0:
        return rank_at
    return filenames.unlabelled_rank(names)


def hold_shares(names: list[Name], sample: Envelope, sampler: Sampler) -> bool:
    """Whether the files hold shards, or else one model beside each rank's own optimizer state or experts."""
    if evidence.is_shard(sample, sampler.reading.model):
        return True
    pair = [name.path for name in names[:2]]
    are_wanted = sampler.wanted.issuperset(pair)
    may_hold_experts = are_wanted and any(map(lacks_experts, likeness.weight_shapes(sample)))
    if len(pair) < 2 or not (may_hold_experts or likeness.has_partial_state(sample)):
        return False
    if pair[0].parent != pair[1].parent and not are_wanted:
        return False  # more likely another run's folder
    first, second = map(sampler.opened, pair)
    if first is None or second is None:
        return False
    return likeness.have_same_weights(first, second) or (
        may_hold_experts and likeness.share_all_but_experts(first, second)
    )


def _is_asked_to_join(sampler: Sampler) -> bool:
    return sampler.reading.keep_experts or sampler.reading.tensor_parallel is not None


def _are_different_saves(file_set: FileSet, sample: Envelope, sampler: Sampler) -> bool:
    """Whether files that are numbered a little like ranks are whole models of their own, such as sft_r1 and sft_r2."""
    is_plain = file_set.is_named_as_ranks or file_set.total(file_set.rank_at) or file_set.part_at is not None
    if len(file_set) == 1 or file_set.piece_at is not None or is_plain or _is_asked_to_join(sampler):
        return False
    if evidence.is_shard(sample, sampler.reading.model):
        return False
    first, second = map(sampler.opened, file_set.paths[:2])
    if first is None or second is None:
        first, second = sample, None
    if not evidence.is_whole_model(first, sampler.reading.model) or likeness.has_some_experts(first):
        return False
    if file_set.first_rank == 0 and not first.is_native:
        return False
    return second is None or not likeness.adds_no_weights(second, first)


@dataclass
class _NamedFile:
    """A named file with whole weights gives its own. Its siblings are read only for what it lacks."""

    name: Name
    file_set: FileSet  # the named file with its siblings
    sampler: Sampler

    def draft(self, series: Series) -> Draft:
        """Decide whether the save is this file alone, or its whole set."""
        file_set, path = self.file_set, self.name.path
        envelope = self.sampler.opened(path)
        if envelope is None or not evidence.is_whole_model(envelope, self.sampler.reading.model):
            return Draft(file_set, series)
        if file_set.is_named_as_parts or file_set.piece_at is not None or self._holds_some_of_the_keys(envelope):
            return Draft(file_set, series)
        if _is_asked_to_join(self.sampler) or self._needs_siblings(envelope):
            return Draft(file_set, series, named=path)
        is_share = len(file_set) == 1 and file_set.is_named_as_ranks and self._has_partial_state(envelope)
        draft = Draft(FileSet([self.name], file_set.rank_at if is_share else None), series, named=path)
        if self._are_replicas(envelope):
            draft.replicas = file_set
            if (sibling := self._sibling()) is not None and likeness.adds_no_weights(sibling, envelope):
                return draft
        if len(file_set) > 1 and (file_set.part_at is not None or self._counts_like_ranks()):
            others = listing((other for other in file_set.paths if other != path), None)
            draft.assumed.append(
                f"{path} is taken for a whole model. If it is a tensor-parallel part, with {others}, pass "
                f"{option('tensor_parallel')}."
            )
        return draft

    def _sibling(self) -> Envelope | None:
        """One other file of the set, which stands for all of them."""
        return self.sampler.opened(next((path for path in self.file_set.paths if path != self.name.path), None))

    def _counts_like_ranks(self) -> bool:
        return self.file_set.is_named_as_ranks and self.file_set.first_rank == 0

    def _holds_some_of_the_keys(self, envelope: Envelope) -> bool:
        """Whether it is the first of N files, and nothing shows that the others are copies of it."""
        if not self.file_set.total(self.file_set.rank_at):
            return False
        sibling = self._sibling()
        return sibling is None or likeness.divide_keys(envelope, sibling)

    def _has_partial_state(self, envelope: Envelope) -> bool:
        return not envelope.is_native and likeness.has_partial_state(envelope)

    def _needs_siblings(self, envelope: Envelope) -> bool:
        """Whether the other ranks' files have experts, weights or optimizer state that this one lacks."""
        if self.file_set.rank_at is None or len(self.file_set) == 1:
            return False
        if likeness.has_some_experts(envelope):
            return True
        sibling = self._sibling()
        has_inner_wrappers = any(any(wrapper_paths(weights)) for weights in envelope.weights.values())
        are_ranks = self._counts_like_ranks() or (self.file_set.is_named_as_ranks and has_inner_wrappers)
        if sibling is not None and are_ranks and likeness.share_some_weights(envelope, sibling):
            return True
        if self.sampler.reading.weights_only or not self._has_partial_state(envelope):
            return False
        return self._are_replicas(envelope) or (sibling is None and self.file_set.first_rank == 0)

    def _are_replicas(self, envelope: Envelope) -> bool:
        """Whether the other ranks' files have the same weights as this one, or none."""
        sibling = self._sibling() if self.file_set.rank_at is not None else None
        if sibling is None or envelope.is_native:
            return False
        if likeness.adds_no_weights(sibling, envelope):
            return True
        # OSS with broadcast_fp16 leaves the ranks' weights a little apart.
        states = likeness.state_shapes(envelope), likeness.state_shapes(sibling)
        has_signs = self.file_set.is_named_as_ranks or (all(states) and states[0] != states[1])
        has_same_shapes = likeness.weight_shapes(envelope) == likeness.weight_shapes(sibling)
        return self.file_set.first_rank == 0 and has_signs and has_same_shapes
