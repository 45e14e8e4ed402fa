"""One file for `torch.load`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.notes import Notes
from compat.checkpoint.containers.torch_file import Writer, writer_of
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import new_parts
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.storage import SourceFile
from compat.checkpoint.transforms import steps
from compat.checkpoint.transforms.cutting import cut_into_parts

_NAME = "checkpoint.pt"
_PART_NUMBER = re.compile(r"(model_part-|mp_rank_|consolidated\.)(?P<number>[0-9]+)(-of-(?P<total>[0-9]+))?")


def planned_archive(name: str, tree: Any, writer: Writer, notes: Notes | None = None) -> PlannedFile:
    """The file that `torch.save` would write for a tree."""
    archive = Archive(tree, writer=writer, notes="" if notes is None else notes.as_json())
    return PlannedFile(name, archive.size, archive.extents, archive.frames)


def _native_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": checkpoint.state_dict()}
    if (optimizer := checkpoint.optimizer) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=optimizer.positional, with_param_names=optimizer.positional)
    return tree | checkpoint.extra_entries()


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    if writing.keep_layout:
        return _plan_own_envelope(checkpoint, writing.parts)
    notes = None
    if checkpoint.origin.files:  # a running optimizer's steps are saved as it has them
        notes = Notes(has_int_steps=steps.are_ints(checkpoint.optimizer))
        checkpoint = steps.as_tensors(checkpoint)
    tree = checkpoint.state_dict() if writing.bare else _native_tree(checkpoint)
    file = planned_archive(_NAME, tree, Writer.BARE if writing.bare else Writer.NATIVE, notes)
    return OutputPlan([file], {_NAME: tree}, content=checkpoint)


def _plan_own_envelope(checkpoint: Checkpoint, count: int | None) -> OutputPlan:
    origin = checkpoint.origin
    assert origin.in_own_envelope is not None  # only `convert` has this option, and it reads a source
    parts, plan = {_NAME: checkpoint}, None
    if count is not None:
        new_parts.require_whole_heads(checkpoint, count)
        rules = new_parts.rules_for(checkpoint, count) if count > 1 else {}
        cut = cut_into_parts(checkpoint, rules, count) if count > 1 else [checkpoint]
        parts = {_name_of_part(origin.files[0].name, number, count): part for number, part in enumerate(cut)}
        plan = new_parts.as_plan(rules) or None
    trees = {name: origin.in_own_envelope(part) for name, part in parts.items()}
    if origin.weights_at and origin.parts != (count or 1):
        checkpoint.findings.notice(
            f"The configuration in the file is unchanged: load it with a model-parallel size of {count or 1}."
        )
    # The first part appears last, so that a reader of some parts can tell that others are missing.
    files = [planned_archive(name, tree, Writer.OWN_ENVELOPE) for name, tree in reversed(trees.items())]
    key = dotted(origin.weights_at)
    return OutputPlan(files, trees, content=checkpoint, key=key, tensor_parallel=plan)


def _name_of_part(source: str, number: int, count: int) -> str:
    """The name of the source's first file with another part's number, or else metaseq's name for a part."""
    name = re.sub(r"-shard[0-9]+|-shared|-rank-[0-9]+", "", source)
    match = _PART_NUMBER.search(name)
    if match is None:
        stem, suffix = os.path.splitext(name)
        return f"{stem}-model_part-{number}{suffix if suffix in FORMAT.suffixes else '.pt'}"
    total = f"-of-{count:0{len(match['total'])}}" if match["total"] else ""
    return f"{name[: match.start('number')]}{number:0{len(match['number'])}}{total}{name[match.end() :]}"


def _files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """The parts that one earlier run wrote."""
    parts = [name for name in names if _PART_NUMBER.search(name) and writer_at(folder / name) is Writer.OWN_ENVELOPE]
    is_one_set = len({_PART_NUMBER.sub("", name) for name in parts}) == 1
    return sorted(parts, key=lambda name: (len(name), name)) if is_one_set else []


def writer_at(path: Location) -> Writer:
    """Who wrote a file. Only our zips show that they are ours."""
    if not path.is_file():
        return Writer.TORCH
    file = SourceFile(path)
    return writer_of(file.read(0, min(file.size, 64)))


def _options_shown(containers: Sequence[Container], writing: Writing) -> Writing:
    writer, tree = containers[0].writer, containers[0].tree
    if writer is Writer.NATIVE and not (isinstance(tree, dict) and {"model", "extra"} <= tree.keys()):
        writer = Writer.OWN_ENVELOPE  # the outputs of 0.5.0 all have one mark
    parts = len(containers) if len(containers) > 1 else None
    return replace(writing, bare=writer is Writer.BARE, keep_layout=writer is Writer.OWN_ENVELOPE, parts=parts)


FORMAT = Format(
    name="pt",
    suffixes=(".pt", ".pth", ".ckpt", ".bin"),
    options=("keep_layout", "bare", "parts"),
    plan=_plan,
    is_folder=lambda writing: writing.parts is not None,
    files_in=_files_in,
    entries=lambda names: names,
    options_shown=_options_shown,
)
