"""Open a source as a `Checkpoint`. Structure is checked now; `Findings.run_checks` does what needs the values."""

import functools
from dataclasses import replace

from compat.checkpoint import transforms
from compat.checkpoint.collector import collector_paused
from compat.checkpoint.contents import Checkpoint, Findings, OptimizerForm, Origin, WeightsForm
from compat.checkpoint.errors import blaming, owning_up
from compat.checkpoint.options import Reading
from compat.checkpoint.progress import Advance, unobserved
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.discovery.catalog import Catalog
from compat.checkpoint.sources.discovery.part_files import PartFiles
from compat.checkpoint.sources.discovery.search import Found, Source, find_files, find_files_alone, source_paths
from compat.checkpoint.sources.discovery.selection import select
from compat.checkpoint.sources.model_factory import plain_model
from compat.checkpoint.sources.model_fit import compare_with_model
from compat.checkpoint.sources.own_envelope import tree_in_own_envelope
from compat.checkpoint.sources.parts import read_parts
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.saved.saved_optimizer import separate_entries
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.transforms import steps


class OpenSource:
    """The files of a source. Each is opened once, and `read` interprets them as often as needed."""

    def __init__(
        self, source: Source, *, exclude: Location | None = None, alone: bool = False, advance: Advance = unobserved
    ) -> None:
        """`exclude` is not searched: it is the destination. `alone` brings in no siblings. `advance` counts files."""
        paths = source_paths(source)
        self._found = find_files_alone(paths) if alone else find_files(paths, exclude)
        self._place = paths[0].parent if paths[1:] and paths[0].is_file() else paths[0]
        self.files = OpenedFiles(advance)

    def read(self, reading: Reading) -> Checkpoint:
        findings = Findings()
        model = plain_model(reading.model, findings)
        with blaming(self._place), owning_up(), collector_paused():
            catalog = _follow_indexes(Catalog(self._found, model, self.files))
            parts = select(catalog, reading, findings, self._place)
            checkpoint = read_parts(parts, model, reading, findings)
            if model is not None and model.must_match and checkpoint.weights:
                compare_with_model(checkpoint, model, reading.keep_experts)
            if checkpoint.optimizer is not None:
                separate_entries(checkpoint.optimizer)
            if parts.first.main.first.notes.has_int_steps:
                checkpoint = steps.as_ints(checkpoint)
            _record_origin(checkpoint, parts, catalog.found)
            checkpoint = transforms.as_asked(checkpoint, reading)
        for store, paths in by_store([*checkpoint.origin.files, *checkpoint.origin.members]):
            store.expect_tensors(paths)
        return checkpoint


def read(
    source: Source, reading: Reading, *, exclude: Location | None = None, advance: Advance = unobserved
) -> Checkpoint:
    return OpenSource(source, exclude=exclude, advance=advance).read(reading)


def _follow_indexes(catalog: Catalog) -> Catalog:
    """A file that only lists shards stands for them."""
    listed: dict[Location, list[Location]] = {}
    for series in catalog.all_series:
        if series.sample is not None and series.sample.framework is not None and not series.sample.weights:
            for path in (name.path for name in series.names if name.path in catalog.named):
                listed[path] = series.sample.framework.listed_files(catalog.open(path).tree, path)
    if not any(listed.values()):
        return catalog
    named = [shard for path in catalog.found.named for shard in listed.get(path) or [path]]
    nearby = sorted(set(catalog.found.nearby).difference(named))
    return replace(catalog, found=replace(catalog.found, named=named, nearby=nearby))


def _record_origin(checkpoint: Checkpoint, parts: Ranked[PartFiles], found: Found) -> None:
    origin, first = checkpoint.origin, parts.first.main.first
    envelopes = [envelope for part in parts.values for ranked in part.file_sets for envelope in ranked.values]
    envelopes += parts.first.side_files.values()
    origin.parts, origin.container, origin.weights_at = len(parts), first.container, parts.first.weights_at or ()
    origin.files = list(dict.fromkeys(path for envelope in envelopes for path in (envelope.path, *envelope.joined)))
    origin.members = [path for envelope in envelopes for path in envelope.members]
    origin.storages = [storage for envelope in envelopes for storage in envelope.storages]
    used = set(origin.files)
    origin.ignored = [path for path in (*found.named, *found.searched) if path not in used]
    if first.framework is not None:
        origin.framework, origin.without_fairscale = first.framework.name, first.framework.without_fairscale
    origin.settings, origin.keeps_types = parts.first.settings, not first.is_native
    origin.in_own_envelope = functools.partial(tree_in_own_envelope, parts.first)
    saved = first.weights.get(origin.weights_at)
    origin.is_native = saved is not None and saved.tensors.keys() == checkpoint.weights.keys() and _is_plain(origin)


def _is_plain(origin: Origin) -> bool:
    """Whether the weights and the optimizer state have forms that stock torch writes too."""
    is_whole = origin.parts == 1 and origin.weights_form in (WeightsForm.WHOLE, WeightsForm.GATHERED)
    return is_whole and origin.optimizer_form in (None, OptimizerForm.BY_NAME, OptimizerForm.BY_POSITION)
