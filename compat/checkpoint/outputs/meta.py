"""A folder for Meta's Llama code: consolidated.NN.pth, params.json and tokenizer.model."""

import re
from dataclasses import replace

from compat.checkpoint.containers import kinds
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.models import config_files, new_parts
from compat.checkpoint.models.config import Entries
from compat.checkpoint.models.llama.params import PARAMS
from compat.checkpoint.models.llama.translation import to_meta
from compat.checkpoint.outputs import side_files
from compat.checkpoint.outputs.format import Expected, Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.pt import planned_archive
from compat.checkpoint.stores import Location
from compat.checkpoint.transforms.cutting import cut_into_parts

_PART = re.compile(r"consolidated\.[0-9]+\.pth")
_CHECKSUMS = "checklist.chk"  # Meta's list of the checksums of the files that are replaced


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    count = writing.parts or checkpoint.origin.parts
    export = to_meta(checkpoint, writing.config, count)
    # Meta's code gives the output projection its own values, and may split it on another dim than the embedding.
    whole = replace(export.checkpoint, ties={})
    parts = cut_into_parts(whole, new_parts.rules_for(whole, count), count)
    digits = max(len(str(count - 1)), 2)  # Meta's code sorts the names as text
    trees = {f"consolidated.{number:0{digits}}.pth": part.weights for number, part in enumerate(parts)}
    files = [planned_archive(name, tree, Writer.OWN_ENVELOPE) for name, tree in trees.items()]
    return OutputPlan(files + side_files.planned(export, PARAMS), trees, is_folder=True, content=whole)


def _replaces(folder: Location) -> set[str]:
    return {PARAMS, _CHECKSUMS, *filter(_PART.fullmatch, folder.names())}


def _opened_in(folder: Location) -> list[Location]:
    return [folder / name for name in folder.names() if _PART.fullmatch(name)] if (folder / PARAMS).is_file() else []


def _recognise(destination: Location, origin: Origin) -> bool:
    has_parts = origin.container == kinds.TORCH_ZIP and bool(_PART.fullmatch(origin.files[0].name))
    return has_parts and destination.is_folder() and (destination / PARAMS).is_file()


def _expected(source: Checkpoint, output: Checkpoint, given: Entries) -> Expected:
    source, folder = replace(source, module_state={}, extra={}), output.origin.files[0].parent
    theirs = config_files.beside(source.origin.files[0], PARAMS)
    is_copied = theirs is not None and config_files.read_bytes(theirs) == config_files.read_bytes(folder / PARAMS)
    has_metas_names = source.weights.keys() == output.weights.keys()
    if has_metas_names and not given and (is_copied or theirs is None) and source.shapes == output.shapes:
        return Expected(source)  # an output of --keep-layout, beside which the user has put params.json
    export = to_meta(source, given, output.origin.parts)
    return Expected(export.checkpoint, list(side_files.differences(export, PARAMS, folder)))


FORMAT = Format(
    name="meta",
    options=("config", "parts"),
    plan=_plan,
    holds_only_weights=True,
    keeps_names=False,
    recognise=_recognise,
    replaces=_replaces,
    opened_in=_opened_in,
    expected=_expected,
)
