"""Decide which of the found files hold the checkpoint's weights."""

from dataclasses import dataclass, replace

from compat.checkpoint import frameworks
from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import AmbiguousError, MissingError
from compat.checkpoint.options import Reading
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.discovery import filenames, hub_folder
from compat.checkpoint.sources.discovery.catalog import Catalog, Series, same_files
from compat.checkpoint.sources.discovery.companions import Companions
from compat.checkpoint.sources.discovery.filenames import FileSet, Role
from compat.checkpoint.sources.discovery.part_files import PartFiles, ranks_as_parts
from compat.checkpoint.sources.discovery.siblings import Choice, Siblings
from compat.checkpoint.sources.saved import children, keys
from compat.checkpoint.sources.saved.bundles import ranks_in
from compat.checkpoint.sources.saved.envelope import Envelope, explain_absence
from compat.checkpoint.sources.saved.split_files import join_key_files, join_split_files
from compat.checkpoint.stores import Location

_MOST_LISTED = 12


def select(catalog: Catalog, reading: Reading, findings: Findings, source: Location) -> Ranked[PartFiles]:
    return _Selection(catalog, reading, findings, source).parts()


@dataclass
class _Selection:
    catalog: Catalog
    reading: Reading
    findings: Findings
    source: Location

    def parts(self) -> Ranked[PartFiles]:
        self.catalog.raise_for_unreadable(self.catalog.all_series, needs_optimizer=not self.reading.weights_only)
        found, *supplements = self._weight_sets()
        choice = Choice(found, found) if supplements else self._siblings.choose(found)
        loaded = self._with_key_files_joined(self.catalog.load(choice.weights))
        for supplement in supplements:
            loaded = join_split_files(loaded, self.catalog.load(supplement))
        if not supplements:
            _refuse_experts_alone(loaded.first)
        if len(loaded) == 1 < len(loaded.first) and not loaded.is_numbered and self._are_parts(loaded.first.first):
            loaded = ranks_as_parts(loaded.first.map(lambda envelope: self.catalog.open(envelope.path)))
        parts = loaded.map(self._unbundled).map(self._part)
        parts.first.named = choice.named
        Companions(self.catalog, self.reading, self.findings, parts, choice.save).attach()
        return parts

    @property
    def _siblings(self) -> Siblings:
        return Siblings(self.catalog, self.reading, self.findings)

    def _with_key_files_joined(self, loaded: Ranked[Ranked[Envelope]]) -> Ranked[Ranked[Envelope]]:
        loaded = loaded.map(join_key_files)
        for files in loaded.values:
            if len(files) == 1 < (files.total or 0) and files.numbers[0] > 0 and not files.first.optimizers:
                raise replace(files, word="file").incomplete(files.total or 0)
        return loaded

    def _are_parts(self, sample: Envelope | None) -> bool:
        return self.catalog.are_parts(sample, has_plan=self.reading.tensor_parallel is not None)

    def _weight_sets(self) -> list[FileSet]:
        """The checkpoint's weights, followed by other files that hold more of the same weights."""
        all_series = self._series_with_weights()
        if not all_series:
            return [self._lone_optimizer()]
        sets: list[FileSet] = []
        for found in (found for series in all_series for found in self._sets_of(series)):
            if not any(same_files(found, other) for other in sets):
                sets.append(found)
        for found in list(sets):
            sets += self._supplements(found, sets)
        rivals = [found for found in sets if not any(_completes(found, other) for other in sets)]
        if len(rivals) == 1:
            return rivals + [found for found in sets if found is not rivals[0]]
        if (listed := self._as_listed(sets, all_series)) is not None:
            return [listed]
        if not self.catalog.named and (published := hub_folder.chosen(rivals, self.source)) is not None:
            self.findings.assume(
                f"The weights are those that transformers or torch opens in this folder: {published}. Name others to "
                f"take them."
            )
            return [published]
        raise AmbiguousError(
            f"holds {len(rivals)} checkpoints:",
            file=self.source,
            details=map(str, rivals),
            most_shown=_MOST_LISTED,
            advice="Name one of these files as the source: it brings in its siblings. If one is a stray copy, move it. "
            "If they are ranks of one save, rename them so that only the rank differs.",
        )

    def _sets_of(self, series: Series) -> list[FileSet]:
        sets = self.catalog.weight_sets(series, is_numbered=self._are_parts(series.sample))
        return [own for found in sets for own in self._siblings.separated(found)]

    def _series_with_weights(self) -> list[Series]:
        samples = [(series, series.sample) for series in self.catalog.all_series if series.sample is not None]
        holding = [(series, sample) for series, sample in samples if sample.weights]
        if self.reading.key is not None:
            holding = [(f, s) for f, s in holding if keys.matching(self.reading.key, s.weights)] or holding
        certain = [series for series, sample in holding if any(w.is_certain for w in sample.weights.values())]
        return certain or [series for series, sample in holding if not sample.optimizers or len(samples) == 1]

    def _supplements(self, found: FileSet, known: list[FileSet]) -> list[FileSet]:
        """Sets beside a named one that the framework says belong to it."""
        paths = {path for other in known for path in other.paths}
        nearby = filenames.group_by_series(path for path in self.catalog.found.nearby if path not in paths)
        sets = [other for names in nearby for other in Series(names).sets()]
        return [other for other in sets if _completes(other, found) or _completes(found, other)]

    def _as_listed(self, sets: list[FileSet], all_series: list[Series]) -> FileSet | None:
        """Shards whose names have no ranks are taken in the order in which the user names them."""
        paths = [found.paths[0] for found in sets]
        if any(len(found.names) > 1 or found.rank_at is not None for found in sets) or set(paths) - self.catalog.named:
            return None
        names = [filenames.parse_name(path) for path in self.catalog.found.named if path in paths]
        series = Series(names, all_series[0].sample)
        if not self._are_parts(series.sample) and not self.catalog.holds_shares(series):
            return None
        text = "The file names have no ranks, so the files are taken in the order given."
        self.findings.assume(text, as_notice_too=True)
        return FileSet(names, in_given_order=True)

    def _lone_optimizer(self) -> FileSet:
        """A named file of consolidated OSS state converts by itself."""
        samples = [series.sample for series in self.catalog.all_series if series.sample is not None]
        for sample in samples:
            if error := explain_absence(sample):
                raise error
        errors = [series.error for series in self.catalog.all_series if series.error and series.sample is None]
        holding = [sample for sample in samples if sample.optimizers]
        if len(holding) == 1 and self.catalog.named == {holding[0].path} and not self.reading.weights_only:
            name = filenames.parse_name(holding[0].path)
            is_gathered = any(saved.wrapper_of is not None for saved in holding[0].optimizers.values())
            if filenames.labelled([name], Role.RANK) is None and not is_gathered:
                self.findings.notice("The source holds optimizer state and no weights.")
                return FileSet([name])
        if holding:
            advice = "Name the files with the model's state dict as well, or the folder that has both."
            raise MissingError("holds optimizer state but no weights", file=holding[0].path, advice=advice)
        raise MissingError(
            "holds no checkpoint: no file has a model's state dict",
            file=self.source,
            details=[f"{error.file} {error.cause}" for error in errors],
            most_shown=3,
            advice="Name the folder or the files that the training run saved.",
        )

    def _unbundled(self, envelopes: Ranked[Envelope]) -> Ranked[Envelope]:
        first = envelopes.first
        is_alone = len(envelopes) == 1 and not envelopes.is_numbered and self.reading.key is None
        if not is_alone or (ranks := ranks_in(first)) is None or not self.catalog.is_shard(first):
            return envelopes
        text = f"The list of shards in {first.path} is taken as ranks 0 to {len(ranks) - 1}."
        self.findings.assume(text, as_notice_too=True)
        return ranks

    def _part(self, envelopes: Ranked[Envelope]) -> PartFiles:
        holder = next((envelope for envelope in envelopes.values if envelope.weights), None)
        if holder is None:
            return PartFiles(envelopes, None)
        if (child := children.chosen_child(holder, self.reading.key)) is not None:
            return PartFiles(
                children.only_child(envelopes, child, self.reading, self.findings), child.weights_at, child=child.path
            )
        return PartFiles(envelopes, keys.choose_weights(holder, self.reading.key))


def _completes(supplement: FileSet, main: FileSet) -> bool:
    return frameworks.main_file(supplement.paths[0]) == main.paths[0]


def _refuse_experts_alone(files: Ranked[Envelope]) -> None:
    """Refuse several ranks' expert files without the file of what they share."""
    shared = frameworks.main_file(files.files[0])
    names = [name for weights in files.first.weights.values() if weights.is_certain for name in weights.tensors]
    if shared is not None and len(files) > 1 and names and all("expert" in name for name in names):
        cause = f"holds only experts, and {shared.name} with the rest of the model is missing"
        raise MissingError(cause, file=files.files[0], advice="Put that file beside this one.")
