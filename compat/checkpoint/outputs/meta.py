"""A folder for Meta's Llama code: consolidated.NN.pth, params.json and tokenizer.model."""

import re
from collections.abc import Sequence
from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import new_parts
from compat.checkpoint.models.config import entries_of
from compat.checkpoint.models.config_files import PARAMS
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs import side_files
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.pt import planned_archive
from compat.checkpoint.stores import Location
from compat.checkpoint.transforms.cutting import cut_into_parts

_PART = re.compile(r"consolidated\.[0-9]+\.pth")
_CHECKSUMS = "checklist.chk"  # Meta's list of the checksums of the files that are replaced


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    count = writing.parts or checkpoint.origin.parts
    given = entries_of(writing.config)
    export = models.to_meta(checkpoint, given, side_files.beside_config(checkpoint, given), count)
    # Meta's code gives the output projection its own values, and may split it on another dim than the embedding.
    whole = replace(export.checkpoint, ties={})
    parts = cut_into_parts(whole, new_parts.rules_for(whole, count), count)
    digits = max(len(str(count - 1)), 2)  # Meta's code sorts the names as text
    trees = {f"consolidated.{number:0{digits}}.pth": part.weights for number, part in enumerate(parts)}
    others = side_files.of_export(export, PARAMS)
    written_with = side_files.notes_of(others, given)
    files = [planned_archive(name, tree, Writer.OWN_ENVELOPE, written_with) for name, tree in reversed(trees.items())]
    return side_files.added_to(OutputPlan(files, trees, content=whole), others)


def _files_in(folder: Location, names: Sequence[str]) -> list[str]:
    return sorted(filter(_PART.fullmatch, names))


FORMAT = Format(
    name="meta",
    options=("config", "parts"),
    plan=_plan,
    holds_only_weights=True,
    config_name=PARAMS,
    files_in=_files_in,
    entries=lambda names: names,
    outdates=(_CHECKSUMS,),
    is_in_the_way=lambda name: name.endswith(".pth"),  # Meta's code takes each for a part
    options_shown=lambda containers, writing: replace(writing, parts=len(containers)),
)
