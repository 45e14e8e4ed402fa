"""A folder for `from_pretrained`: config.json, safetensors with each tie once, and the tokenizer."""

from collections.abc import Sequence
from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.containers import notes
from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import GivenConfig, entries_of
from compat.checkpoint.models.config_files import CONFIG
from compat.checkpoint.models.export import Export
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs import safetensors, side_files
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.sources.survey.listing import Folders
from compat.checkpoint.sources.survey.side_files import SideFiles
from compat.checkpoint.stores import Location

_SHARD_BYTES = 5 * 10**9


def export_of(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    beside_config = {} if given.folder is None else SideFiles(Folders()).in_folder(given.folder)
    return models.to_transformers(checkpoint, given, beside_config)


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    export, most = export_of(checkpoint, entries_of(writing.config)), writing.max_shard_size or _SHARD_BYTES
    size = sum(tensor.nbytes for tensor in export.checkpoint.weights.values())
    files = side_files.of_export(export, CONFIG)
    plan = safetensors.plan_weights(
        export.checkpoint, most if size > most else None, notes.of_side_files(files).as_json()
    )
    return side_files.added_to(plan, files)


def _files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """transformers prefers the single file to an index."""
    single = [safetensors.NAME] if safetensors.NAME in names else []
    return list(dict.fromkeys([*single, *safetensors.indexed_files_in(folder, names)]))


def _as_stored(source: Checkpoint, writing: Writing, stored: Container) -> tuple[Checkpoint, Writing]:
    """A config that came from elsewhere is taken from the output. The notes show whether it is still the same."""
    has_config = bool(writing.config) or source.origin.side_files.get(CONFIG) is not None
    config = stored.file.path.with_name(CONFIG)
    if has_config or models.translator(source, GivenConfig()) is not None or not config.exists():
        return source, writing
    if CONFIG not in stored.notes.side_files:
        source.findings.notice(f"The source has no {CONFIG}, so the output's is compared only with the tensors.")
    return source, replace(writing, config=entries_of(config_files.read_object(config)))


FORMAT = Format(
    name="transformers",
    options=("config", "max_shard_size"),
    plan=_plan,
    holds_only_weights=True,
    config_name=CONFIG,
    files_in=_files_in,
    as_stored=_as_stored,
)
