"""Open the files of a `Save`, and choose the keys under which they have the weights, the metadata and the optimizer."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from compat.checkpoint import trainers
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import AmbiguousError, MismatchError, MissingError, listing
from compat.checkpoint.options import Reading, option
from compat.checkpoint.sources import evidence
from compat.checkpoint.sources.save import Companion, Save, SavedFile, SavedFiles
from compat.checkpoint.sources.saved import children, keys, same_save
from compat.checkpoint.sources.saved.bundles import ranks_in
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.saved.part_files import PartFiles, SavedAt
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.sources.saved.shard_signs import without_wrappers
from compat.checkpoint.sources.saved.split_files import divide_keys, join_pieces, join_split_files
from compat.checkpoint.stores import Location

Grid = Ranked[Ranked[Envelope]]  # by part, and then by rank


def open_parts(
    save: Save, weights: SavedFiles, files: OpenedFiles, reading: Reading, findings: Findings
) -> Ranked[PartFiles]:
    """Open a save's files, and say for each part where its structures are.

    `reading.model` is a `PlainModel` or None.
    """
    opener = _Opener(save, files, reading, findings)
    parts = opener.weights(weights).map(opener.part)
    if save.trainer is not None and parts.first.main.first.is_native:
        save = opener.save = _without_the_trainers_files(save, findings)
    parts.first.named = save.named
    for part in parts.values:
        part.trainer = trainers.named(save.trainer) or part.main.first.trainer
        part.cuts_rows, part.side_files = save.cuts_rows, save.side_files
    opener.add_metadata(parts)
    if not reading.weights_only:
        opener.add_optimizer(parts)
    for part in parts.values:
        writer = part.optimizer.envelopes.first.trainer if part.optimizer else None
        if writer is not None and writer.as_trained is not None:  # its state needs that, wherever the weights now lie
            part.trainer = writer
    parts.first.state = {key: opener.state(state) for key, state in save.state.items()}
    return parts


def _without_the_trainers_files(save: Save, findings: Findings) -> Save:
    """An output of ours has replaced a trainer's weights, so the trainer's other files are those of the older save."""
    left_over = [path for files in save.state.values() for path in files.paths]
    if left_over:
        findings.notice(f"These files are of an older save of {save.trainer}, and are not read: {listing(left_over)}.")
    return replace(save, trainer=None, state={})


@dataclass
class _Opener:
    """Opens the sets of files of one save."""

    save: Save
    files: OpenedFiles
    reading: Reading
    findings: Findings

    def weights(self, saved: SavedFiles) -> Grid:
        """Open the files of the weights. Files that divide one rank's state dict become one envelope."""
        grid = self._grid(saved)
        if self.save.experts is not None:
            grid = join_split_files(grid, self._grid(self.save.experts))
        else:
            grid = grid.map(self._with_keys_joined)
            self._refuse_experts_alone(grid.first)
        ranks = grid.first
        if ranks.first.is_of_one_rank:
            cause = "has one rank's slices from torch's HuggingFaceStorageWriter, and the whole tensors are missing"
            advice = "Name the consolidated files, which torch's consolidate_safetensors_files makes from these."
            self.findings.lack(MissingError(cause, file=ranks.files[0], advice=advice))
        if len(grid) == 1 < len(ranks) and not grid.is_numbered and evidence.is_part(ranks.first, self.reading):
            grid = _ranks_as_parts(ranks.map(lambda envelope: self.files.open(envelope.path)))
        return grid.map(self._unbundled)

    def _grid(self, saved: SavedFiles) -> Grid:
        """Open a set of files, by part and by rank."""
        by_part = {part: list(files) for part, files in itertools.groupby(saved.files, lambda file: file.part)}
        parts = [self._ranks(files, saved) for files in by_part.values()]
        first_files = [ranks.files[0] for ranks in parts]
        grid = Ranked(parts, first_files, list(by_part), saved.parts.total, saved.parts.is_numbered, "part")
        same_save.require_saved_order(grid.map(lambda ranks: ranks.first))
        same_save.require_saved_names([envelope for ranks in parts for envelope in ranks.values])
        return grid

    def _ranks(self, files: list[SavedFile], saved: SavedFiles) -> Ranked[Envelope]:
        """Open the files of one part."""
        for file, following in itertools.pairwise(files):
            if file[:3] == following[:3]:
                cause = f"has the same number, {file.rank}, as {file.path}"
                raise MismatchError(cause, file=following.path, advice="Move the copy out of the folder.")
        by_rank: dict[int, list[Location]] = {}
        for file in files:
            by_rank.setdefault(file.rank, []).append(file.path)
        envelopes: list[Envelope] = []
        for paths in by_rank.values():
            if len(paths) > 1:
                envelopes.append(join_pieces([self.files.open(path) for path in paths]))
            elif envelopes:
                envelopes.append(self.files.open_slim(paths[0], envelopes[0]))
            else:
                envelopes.append(self.files.open(paths[0], self.save.members.get(paths[0], ())))
        paths = [envelope.path for envelope in envelopes]
        ranks = Ranked(envelopes, paths, list(by_rank), saved.ranks.total, saved.ranks.is_numbered)
        same_save.require_saved_order(ranks)
        return ranks

    def _with_keys_joined(self, ranks: Ranked[Envelope]) -> Ranked[Envelope]:
        """Files that are numbered "N of M" are ranks, or else they divide the keys of one state dict."""
        if ranks.total is None or evidence.is_shard(ranks.first, self.reading.model):
            return ranks
        are_pieces = divide_keys(ranks.values)
        if (refusal := replace(ranks, word="file" if are_pieces else "rank").refusal_of_gaps()) is not None:
            self.findings.lack(refusal)
        if not are_pieces:
            return ranks
        joined = join_pieces([self.files.open(path) for path in ranks.files])
        return Ranked([joined], ranks.files[:1], [0])

    def _refuse_experts_alone(self, ranks: Ranked[Envelope]) -> None:
        shared = self.save.shared_file
        models = [weights for weights in ranks.first.weights.values() if weights.is_certain]
        names = [name for weights in models for name in weights.tensors]
        if shared is not None and names and all("expert" in name for name in names):
            cause = f"holds only experts, and {shared.name} with the rest of the model is missing"
            self.findings.lack(MissingError(cause, file=ranks.files[0], advice="Put that file beside this one."))

    def _unbundled(self, envelopes: Ranked[Envelope]) -> Ranked[Envelope]:
        """Take a single file with a list of every rank's shards for those ranks' files."""
        first = envelopes.first
        is_alone = len(envelopes) == 1 and not envelopes.is_numbered and self.reading.key is None
        if not is_alone or (ranks := ranks_in(first)) is None or not evidence.is_shard(first, self.reading.model):
            return envelopes
        text = f"The list of shards in {first.path} is taken as ranks 0 to {len(ranks) - 1}."
        self.findings.assume(text, as_notice_too=True)
        return ranks

    def part(self, envelopes: Ranked[Envelope]) -> PartFiles:
        """Choose the model among the state dicts in one part's files."""
        holder = _first(envelopes, lambda envelope: envelope.weights)
        if holder is None and not self.save.is_optimizer_alone:
            cause = "has no model's state dict, as the files that are named like it have"
            raise MissingError(cause, file=envelopes.files[0], advice=ONE_SAVE)
        if holder is None:
            self.findings.notice("The source holds optimizer state and no weights.")
            return PartFiles(envelopes, None)
        if (child := children.chosen_child(holder, self.reading.key)) is not None:
            narrowed = children.only_child(envelopes, child, self.reading, self.findings)
            return PartFiles(narrowed, child.weights_at, child=child.path)
        return PartFiles(envelopes, keys.choose_weights(holder, self.reading.key))

    def state(self, saved: SavedFiles) -> Ranked[Envelope]:
        """A scheduler or counters, from each rank of the first part."""
        if (path := saved.paths[0]).suffix == ".json":
            return Ranked([self.files.open_json(path)], [path], [0])
        return self._ranks([file for file in saved.files if file.part == saved.files[0].part], saved)

    def add_metadata(self, parts: Ranked[PartFiles]) -> None:
        """Find each part's shard metadata: in the weights' files, or else in its companion."""
        is_inside = any(envelope.layouts for envelope in parts.first.main.values)
        holders = self._holders(parts, Companion() if is_inside else self.save.metadata, "metadata")
        for part, envelopes in zip(parts.values, holders, strict=True):
            part.layout = self._layout(part, envelopes)

    def add_optimizer(self, parts: Ranked[PartFiles]) -> None:
        """Find each part's optimizer state: in a file that the user named, in the weights', or in a companion."""
        companion, key = self.save.optimizer, self.reading.optimizer_key
        is_inside = any(keys.has_optimizer(envelope, key) for envelope in parts.first.main.values)
        holders = self._holders(
            parts, Companion() if is_inside and not companion.is_named else companion, "optimizer state"
        )
        for part, envelopes in zip(parts.values, holders, strict=True):
            part.optimizer = self._optimizer(part, envelopes)
        if parts.first.optimizer is None and companion.absence is not None:
            self.findings.notice(companion.absence)

    def _holders(self, parts: Ranked[PartFiles], companion: Companion, what: str) -> list[Ranked[Envelope]]:
        """For each part, the files to look in: the companion's, or else the weights' own."""
        if companion.refusal is not None:
            raise companion.refusal.again()
        if companion.files is None:
            return [part.main for part in parts.values]
        if companion.assumed is not None:
            self.findings.assume(companion.assumed, as_notice_too=True)
        grid = self._grid(companion.files)
        if len(grid) == 1 < len(parts) and not grid.is_numbered and len(grid.first) == len(parts):
            return _ranks_as_parts(grid.first.map(lambda envelope: self.files.open(envelope.path))).values
        if grid.numbers != parts.numbers:
            cause = f"has {what} for {len(grid)} tensor-parallel parts, and the weights have {len(parts)}"
            advice = f"Add the missing files, or pass {option('weights_only')}."
            raise MismatchError(cause, file=grid.files[0], advice=advice)
        return grid.values

    def _layout(self, part: PartFiles, envelopes: Ranked[Envelope]) -> SavedAt | None:
        holder = _first(envelopes, lambda envelope: envelope.layouts)
        owner = _first(part.main, lambda envelope: part.weights_at in envelope.weights)
        if holder is None or owner is None or part.weights_at is None:
            return None
        weights = without_wrappers(owner.weights[part.weights_at], self.reading.model)
        try:
            at = keys.choose_layout(holder, weights, part.weights_at)
        except AmbiguousError:
            if self.reading.model is None:
                raise
            return None
        return None if at is None else SavedAt(envelopes, at)

    def _optimizer(self, part: PartFiles, envelopes: Ranked[Envelope]) -> SavedAt | None:
        holder = _first(envelopes, lambda envelope: envelope.optimizers) or envelopes.first
        key, is_inside = self.reading.optimizer_key, envelopes is part.main
        if key is None and not is_inside and len(keys.model_paths(part.main.first)) > 1:
            confirmed = option("optimizer_key", dotted(next(iter(holder.optimizers), ())))
            raise AmbiguousError(
                f"may belong to any of the models in {part.main.files[0]}",
                file=holder.path,
                advice=f"Confirm it with {confirmed}, or pass {option('weights_only')}.",
            )
        at = keys.choose_optimizer(holder, key, part.weights_at if is_inside else None)
        return None if at is None else SavedAt(envelopes, at)


def _ranks_as_parts(ranks: Ranked[Envelope]) -> Grid:
    """Take files that are numbered like ranks for tensor-parallel parts, of one rank each."""
    return replace(ranks.map(lambda envelope: Ranked([envelope], [envelope.path], [0])), word="part")


def _first(envelopes: Ranked[Envelope], holds: Callable[[Envelope], object]) -> Envelope | None:
    return next((envelope for envelope in envelopes.values if holds(envelope)), None)
