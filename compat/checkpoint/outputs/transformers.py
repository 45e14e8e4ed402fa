"""A folder for `from_pretrained`: config.json, safetensors with each tie once, and the tokenizer."""

import contextlib
import re
from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.containers import kinds
from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.any_transformers import CONFIG, TOKENIZER_FILES
from compat.checkpoint.models.config import Entries
from compat.checkpoint.models.export import OUR_TOKENIZER
from compat.checkpoint.outputs import safetensors, side_files
from compat.checkpoint.outputs.format import Expected, Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.sources.discovery import hub_folder
from compat.checkpoint.stores import Location

_SHARD_BYTES = 5 * 10**9
_WEIGHTS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    export, most = models.to_transformers(checkpoint, writing.config), writing.max_shard_size or _SHARD_BYTES
    size = sum(tensor.nbytes for tensor in export.checkpoint.weights.values())
    plan = safetensors.plan_weights(export.checkpoint, most if size > most else None)
    files = plan.files + side_files.planned(export, CONFIG)
    outdates = () if export.tokenizer.keys().isdisjoint(TOKENIZER_FILES) else TOKENIZER_FILES
    return replace(plan, files=files, is_folder=True, outdates=outdates)


def _replaces(folder: Location) -> set[str]:
    """The weights, the config, and a tokenizer that we wrote. The user's own stays, unless there is a new one."""
    names = {CONFIG, *filter(_WEIGHTS.fullmatch, folder.names())}
    with contextlib.suppress(CheckpointError):
        if OUR_TOKENIZER.items() <= config_files.read_object(folder / "tokenizer_config.json").items():
            names.update(TOKENIZER_FILES)
    return names


def _recognise(destination: Location, origin: Origin) -> bool:
    return origin.container == kinds.SAFETENSORS and destination.is_folder() and (destination / CONFIG).is_file()


def _expected(source: Checkpoint, output: Checkpoint, given: Entries) -> Expected:
    source, folder = replace(source, module_state={}), output.origin.files[0].parent
    has_config = bool(given) or config_files.beside(source.origin.files[0], CONFIG) is not None
    if source.weights.keys() == output.weights.keys() and not has_config:
        return Expected(replace(source, extra={}))  # plain safetensors, beside which the user has put a config
    if models.recognise(source.shapes) is None and not has_config:
        source.findings.notice(f"The source has no {CONFIG}, so the output's is not checked. For that, pass --config.")
        given = config_files.read_object(folder / CONFIG)
    export = models.to_transformers(source, given)
    return Expected(export.checkpoint, list(side_files.differences(export, CONFIG, folder)))


FORMAT = Format(
    name="transformers",
    options=("config", "max_shard_size"),
    plan=_plan,
    holds_only_weights=True,
    keeps_names=False,
    recognise=_recognise,
    replaces=_replaces,
    opened_in=hub_folder.opened_in,
    expected=_expected,
)
