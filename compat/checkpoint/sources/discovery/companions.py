"""Find the shard metadata, the optimizer state and the scheduler that go with the chosen weights."""

from collections.abc import Callable
from dataclasses import dataclass

from compat.checkpoint import assumptions
from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import AmbiguousError, MismatchError, listing
from compat.checkpoint.options import Reading, option
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.catalog import Catalog, Series
from compat.checkpoint.sources.discovery.filenames import FileSet
from compat.checkpoint.sources.discovery.part_files import PartFiles, Place, ranks_as_parts
from compat.checkpoint.sources.saved import keys
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.sources.saved.shard_signs import without_wrappers

_MOST_LISTED = 12


@dataclass
class Companions:
    catalog: Catalog
    reading: Reading
    findings: Findings
    parts: Ranked[PartFiles]
    chosen: FileSet  # the weights' files

    def attach(self) -> None:
        all_series, main = self._other_series(), self.parts.first.main
        has_layout = any(envelope.layouts for envelope in main.values)
        holding = [] if has_layout else [series for series in all_series if series.sample and series.sample.layouts]
        for part, envelopes in zip(self.parts.values, self._files_with("metadata", holding), strict=True):
            part.layout = self._layout(part, envelopes)
        if not self.reading.weights_only:
            self._attach_optimizer(all_series)
        self.parts.first.side_files = self._side_files(all_series)

    def _other_series(self) -> list[Series]:
        all_series = self.catalog.all_series
        if len(self.chosen.names) > 1 and self.catalog.named & set(self.chosen.paths):
            nearby = self.catalog.nearby_series(self.chosen)
            self.catalog.raise_for_unreadable(nearby, needs_optimizer=not self.reading.weights_only)
            all_series = all_series + nearby
        all_series = [f for f in all_series if f.sample and not any(w.is_certain for w in f.sample.weights.values())]
        return [series for series in all_series if set(self.chosen.paths).isdisjoint(n.path for n in series.names)]

    def _attach_optimizer(self, all_series: list[Series]) -> None:
        holding = [series for series in all_series if series.sample and self._has_optimizer(series.sample)]
        if any(map(self._has_optimizer, self.parts.first.main.values)):
            holding = [series for series in holding if any(name.path in self.catalog.named for name in series.names)]
        for part, envelopes in zip(self.parts.values, self._files_with("optimizer state", holding), strict=True):
            part.optimizer = self._optimizer(part, envelopes)
        found = self.catalog.found
        unused = [
            path
            for path in (*found.named, *found.searched, *found.nearby)
            if assumptions.OPTIMIZER_FILE.search(path.name)
        ]
        unused = [path for path in unused if path not in self.chosen.paths and path.suffix not in (".py", ".json")]
        if self.parts.first.optimizer is None and unused:
            self.findings.notice(
                f"No optimizer state is converted. If it is in {listing(unused, None)}, name that file as a second "
                "source."
            )

    def _has_optimizer(self, envelope: Envelope) -> bool:
        key = self.reading.optimizer_key
        return bool(envelope.optimizers if key is None else keys.matching(key, envelope.optimizers))

    def _layout(self, part: PartFiles, envelopes: Ranked[Envelope]) -> Place | None:
        holder = _first(envelopes, lambda envelope: envelope.layouts)
        owner = _first(part.main, lambda envelope: part.weights_at in envelope.weights)
        if holder is None or owner is None or part.weights_at is None:
            return None
        weights = without_wrappers(owner.weights[part.weights_at], self.catalog.model)
        try:
            at = keys.choose_layout(holder, weights, part.weights_at)
        except AmbiguousError:
            if self.catalog.model is None:
                raise
            return None
        return None if at is None else Place(envelopes, at)

    def _optimizer(self, part: PartFiles, envelopes: Ranked[Envelope]) -> Place | None:
        holder = _first(envelopes, lambda envelope: envelope.optimizers) or envelopes.first
        key, is_inside = self.reading.optimizer_key, envelopes is part.main
        if key is None and not is_inside and len(keys.model_paths(part.main.first)) > 1:
            raise AmbiguousError(
                f"may belong to any of the models in {part.main.files[0]}",
                file=holder.path,
                advice=f"Confirm it with {option('optimizer_key', dotted(next(iter(holder.optimizers), ())))}, or pass "
                f"{option('weights_only')}.",
            )
        at = keys.choose_optimizer(holder, key, part.weights_at if is_inside else None)
        return None if at is None else Place(envelopes, at)

    def _sets(self, series: Series) -> list[FileSet]:
        """A bare number is the rank if the weights' names do not need it to say which checkpoint they are."""
        sets, chosen = series.sets(), self.chosen
        if sets[0].rank_at is None and len(sets[0].identity(chosen).numbers) > len(chosen.identity(sets[0]).numbers):
            sets = series.sets(filenames.unlabelled_rank(series.names))
        return self.catalog.narrowed(sets) or [found for found in sets if found.is_named_like(chosen)]

    def _files_with(self, what: str, all_series: list[Series]) -> list[Ranked[Envelope]]:
        """For each part, the files to look in: those of one of the series, or else the weights' own."""
        sets = [found for series in all_series for found in self._sets(series)]
        if not sets:
            return [part.main for part in self.parts.values]
        loaded = self.catalog.load(self._only(what, sets))
        if len(loaded) == 1 < len(self.parts) and not loaded.is_numbered and len(loaded.first) == len(self.parts):
            return ranks_as_parts(loaded.first).values
        if loaded.numbers != self.parts.numbers:
            cause = f"has {what} for {len(loaded)} tensor-parallel parts, and the weights have {len(self.parts)}"
            raise MismatchError(
                cause, file=loaded.files[0], advice=f"Add the missing files, or pass {option('weights_only')}."
            )
        return loaded.values

    def _only(self, what: str, sets: list[FileSet]) -> FileSet:
        chosen = self.chosen
        named = [found for found in sets if self.catalog.named & set(found.paths)]
        sets = named or sets
        alike = [found for found in sets if found.is_named_like(chosen)]
        alike = [found for found in alike if found.identity(chosen) == chosen.identity(found)] or alike
        if len(alike) == 1 or len(named) == 1:
            return (alike or named)[0]
        if len(sets) == 1 and not sets[0].identity(chosen).contradicts(chosen.identity(sets[0])):
            self.findings.assume(f"The {what} is taken from {sets[0]}, the only one in the source.", as_notice_too=True)
            return sets[0]
        raise AmbiguousError(
            f"the names do not say which {what} belongs to it:",
            file=chosen.paths[0],
            details=map(str, sets),
            most_shown=_MOST_LISTED,
            advice="Name the file that does as a second source"
            + (f", or pass {option('weights_only')}." if what != "metadata" else "."),
        )

    def _side_files(self, all_series: list[Series]) -> dict[str, Envelope]:
        """A scheduler or a scaler in a file of its own, as transformers saves them."""
        side_files: dict[str, Envelope] = {}
        for series in all_series:
            match = assumptions.SIDE_FILE.match(series.names[0].path.name)
            if match and series.sample and not series.sample.optimizers:
                sets = [found for found in self._sets(series) if found.is_named_like(self.chosen, role=match[0])]
                side_files |= {match[0].lower(): self.catalog.open(found.paths[0]) for found in sets[:1]}
        return side_files


def _first(envelopes: Ranked[Envelope], holds: Callable[[Envelope], object]) -> Envelope | None:
    return next((envelope for envelope in envelopes.values if holds(envelope)), None)
