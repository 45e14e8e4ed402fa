"""A folder for `from_pretrained`: config.json, safetensors with each tie once, and the tokenizer."""

from collections.abc import Sequence
from dataclasses import replace

from compat.checkpoint import models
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
from compat.checkpoint.stores import Location

_SHARD_BYTES = 5 * 10**9


def export_of(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    """The model as this format holds it, with the files from the folder of the user's config."""
    return models.to_transformers(checkpoint, given, side_files.beside_config(checkpoint, given))


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    given = entries_of(writing.config)
    export = export_of(checkpoint, given)
    files = side_files.of_export(export, CONFIG)
    limit = writing.max_shard_size or _SHARD_BYTES
    is_sharded = sum(tensor.nbytes for tensor in export.checkpoint.weights.values()) > limit
    written_with = side_files.notes_of(files, given).as_json()
    plan = safetensors.plan_weights(export.checkpoint, limit if is_sharded else None, written_with)
    return side_files.added_to(plan, files)


def _files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """The files of the weights in a folder. The single file comes first, as transformers prefers it to an index."""
    single = [safetensors.NAME] if safetensors.NAME in names else []
    return list(dict.fromkeys([*single, *safetensors.indexed_files_in(folder, names)]))


def _as_stored(source: Checkpoint, writing: Writing, stored: Container) -> tuple[Checkpoint, Writing]:
    """The options for `verify`, which takes the output's config if it is given none and the source has none.

    The notes then show whether that config is still as it was written.
    """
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
