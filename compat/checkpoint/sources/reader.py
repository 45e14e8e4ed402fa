"""Read a `Save` as a `Checkpoint`. Structure is checked now; `Findings.run_checks` does what needs the values."""

import functools
from dataclasses import replace

from compat.checkpoint import models, transforms
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings, OptimizerForm, Origin, WeightsForm
from compat.checkpoint.errors import CheckpointError, blaming, owning_up
from compat.checkpoint.models import borrowed_files, config_files
from compat.checkpoint.models.family import Family
from compat.checkpoint.options import Reading
from compat.checkpoint.plumbing.garbage_collection import collector_paused
from compat.checkpoint.plumbing.progress import Advance, unobserved
from compat.checkpoint.sources import survey, wholeness
from compat.checkpoint.sources.model_factory import plain_model
from compat.checkpoint.sources.model_fit import compare_with_model
from compat.checkpoint.sources.named import Source, located
from compat.checkpoint.sources.opening import open_parts
from compat.checkpoint.sources.own_envelope import tree_in_own_envelope
from compat.checkpoint.sources.parts import read_parts
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.saved.part_files import PartFiles
from compat.checkpoint.sources.saved.saved_optimizer import separate_entries
from compat.checkpoint.sources.survey.listing import Listing, list_files
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.transforms import steps
from compat.checkpoint.transforms.overlay import laid_over


class OpenSource:
    """The files of a source. Each is listed and opened once, and `read` interprets them as often as needed."""

    def __init__(
        self,
        source: Source,
        *,
        exclude: Location | None = None,
        is_replaced: bool = False,
        alone: bool = False,
        advance: Advance = unobserved,
    ) -> None:
        """List a source. With `alone`, a named file brings in no siblings. `advance` counts the opened files.

        `exclude` is the destination, which is not searched. If it `is_replaced`, it is only passed over where it can
        be an earlier output of this source. Otherwise it is read, and so is known as a source.
        """
        self._source, self._advance = located(source), advance
        self._save_or_listing: Save | Listing = self._source.save or list_files(self._source.paths)
        if isinstance(self._save_or_listing, Listing):
            if exclude is not None and not (is_replaced and self._save_or_listing.has_a_checkpoint_at(exclude)):
                self._save_or_listing = self._save_or_listing.without_destination(exclude)
            if alone:
                self._save_or_listing = self._save_or_listing.alone()
        self.files = OpenedFiles(advance)
        self._base: OpenSource | None = None
        self._excluded_from_base = None if is_replaced else exclude

    def read(self, reading: Reading) -> Checkpoint:
        """Interpret the files under these options, and apply the transforms that they ask for."""
        findings = Findings(allows_partial=reading.partial)
        reading = replace(reading, model=plain_model(reading.model, findings))
        with blaming(self._save_or_listing.source), owning_up(), collector_paused():
            checkpoint = self._with_base(reading, findings) if reading.base else self._as_saved(reading, findings)
            if not checkpoint.origin.is_ours:  # it was whole, or taken as partial, when we wrote it
                wholeness.require_all_values(checkpoint)
            if reading.model is not None and reading.model.must_match and checkpoint.weights:
                compare_with_model(checkpoint, reading.model, reading.keep_experts)
            checkpoint = transforms.as_asked(checkpoint, reading)
        for store, paths in by_store([*checkpoint.origin.files, *checkpoint.origin.members]):
            store.expect_tensors(paths)
        return checkpoint

    def _as_saved(self, reading: Reading, findings: Findings, family: Family | None = None) -> Checkpoint:
        """The checkpoint of this source alone, without a base and before any transform."""
        listed = self._save_or_listing
        save = listed if isinstance(listed, Save) else survey.the_save(listed, reading, self.files)
        return read_save(save, reading, findings, self.files, family)

    def _with_base(self, reading: Reading, findings: Findings) -> Checkpoint:
        """The checkpoint of this source, laid over that of `reading.base`."""
        if self._base is None:
            source = located(reading.base, self._source.storage_options)
            self._base = OpenSource(source, exclude=self._excluded_from_base, advance=self._advance)
        with blaming(self._base._save_or_listing.source):
            base = self._base._as_saved(replace(reading, key=None, optimizer_key=None, weights_only=True), findings)
        family, model = models.recognise(base.shapes), reading.model
        if model is None and not self._can_read(reading, family):
            # Only the base's shapes show that a few trained vectors are whole, and no shards.
            helped = replace(reading, model=base.as_model())
            reading = helped if self._can_read(helped, family) else reading
        tuned = self._as_saved(reading, findings, family)
        whole = laid_over(replace(tuned, model=model), base, reading.rename or {}, config_files.config_beside)
        return borrowed_files.with_borrowed(whole, base.origin.side_files)

    def _can_read(self, reading: Reading, family: Family | None) -> bool:
        try:
            self._as_saved(reading, Findings(allows_partial=reading.partial), family)
        except CheckpointError:
            return False
        return True


def read(
    source: Source, reading: Reading, *, exclude: Location | None = None, advance: Advance = unobserved
) -> Checkpoint:
    """Read a source once. `exclude` is a destination, which is not searched."""
    return OpenSource(source, exclude=exclude, advance=advance).read(reading)


def read_save(
    save: Save, reading: Reading, findings: Findings, files: OpenedFiles, family: Family | None = None
) -> Checkpoint:
    """The checkpoint under the names in its files.

    `reading.model` is a `PlainModel` or None. `family` is that of a base: a few trained tensors may not show it.
    """
    weights = wholeness.require_files(save, reading, findings)
    parts = open_parts(save, weights, files, reading, findings)
    if family is not None and len(parts) > 1 and reading.tensor_parallel is None:
        reading = replace(reading, tensor_parallel=family.name)
    checkpoint = read_parts(parts, save, reading, findings)
    if checkpoint.optimizer is not None:
        separate_entries(checkpoint.optimizer)
    if parts.first.main.first.notes.has_int_steps:
        checkpoint = steps.as_ints(checkpoint)
    _record_origin(checkpoint, parts, save)
    checkpoint.origin.md5 = dict(save.checklist.md5) if reading.checklist else {}
    if any(file.piece for file in weights.files) and not save.cuts_rows:
        wholeness.require_last_piece(checkpoint)
    return checkpoint


def _record_origin(checkpoint: Checkpoint, parts: Ranked[PartFiles], save: Save) -> None:
    """Note the files that were read, and their form, for the report and for the checks of their bytes."""
    origin, first = checkpoint.origin, parts.first.main.first
    file_sets = [*(ranks for part in parts.values for ranks in part.file_sets), *parts.first.state.values()]
    envelopes = [envelope for ranks in file_sets for envelope in ranks.values]
    origin.parts, origin.weights_at = len(parts), parts.first.weights_at or ()
    origin.files = list(dict.fromkeys(path for envelope in envelopes for path in (envelope.path, *envelope.joined)))
    origin.members = [path for envelope in envelopes for path in envelope.members]
    origin.storages = [storage for envelope in envelopes for storage in envelope.storages]
    used = set(origin.files)
    origin.ignored = [path for path in dict.fromkeys([*save.ignored, *save.paths]) if path not in used]
    origin.trainer, origin.is_ours = parts.first.trainer.name if parts.first.trainer else None, first.is_ours
    origin.without_fairscale = first.trainer.without_fairscale if first.trainer else None
    if first.writers > 1:
        origin.ranks, origin.weights_form = first.writers, WeightsForm.DCP_SHARDS
    origin.settings, origin.keeps_types = parts.first.settings, not first.is_native
    origin.in_own_envelope = functools.partial(tree_in_own_envelope, parts.first)
    saved = first.weights.get(origin.weights_at)
    origin.is_native = saved is not None and saved.tensors.keys() == checkpoint.weights.keys() and _is_plain(origin)


def _is_plain(origin: Origin) -> bool:
    """Whether the weights and the optimizer state have forms that stock torch writes too."""
    forms = (WeightsForm.WHOLE, WeightsForm.GATHERED, WeightsForm.DCP_SHARDS)
    is_whole = origin.parts == 1 and origin.weights_form in forms
    return is_whole and origin.optimizer_form in (None, OptimizerForm.BY_NAME, OptimizerForm.BY_POSITION)
