"""One file for `torch.load`."""

import os
import re
from typing import Any

from compat.checkpoint.containers import kinds
from compat.checkpoint.containers.torch_file import Writer, writer_of
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.models import new_parts
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.format import Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.storage import SourceFile
from compat.checkpoint.transforms.cutting import cut_into_parts

_NAME = "checkpoint.pt"
_PART_NUMBER = re.compile(r"(model_part-|mp_rank_|consolidated\.)(?P<number>[0-9]+)(-of-(?P<total>[0-9]+))?")


def planned_archive(name: str, tree: Any, writer: Writer) -> PlannedFile:
    """The file that `torch.save` would write for a tree."""
    archive = Archive(tree, writer=writer)
    return PlannedFile(name, archive.size, archive.extents, archive.frames)


def _native_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": checkpoint.state_dict()}
    if (optimizer := checkpoint.optimizer) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=optimizer.positional, with_param_names=optimizer.positional)
    return tree | {"extra": checkpoint.extra}


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    if writing.keep_layout:
        return _plan_own_envelope(checkpoint, writing.parts)
    tree = checkpoint.state_dict() if writing.bare else _native_tree(checkpoint)
    writer = Writer.BARE if writing.bare else Writer.NATIVE
    return OutputPlan([planned_archive(_NAME, tree, writer)], {_NAME: tree}, is_folder=False, content=checkpoint)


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
    files = [planned_archive(name, tree, Writer.OWN_ENVELOPE) for name, tree in trees.items()]
    key = dotted(origin.weights_at)
    return OutputPlan(files, trees, is_folder=count is not None, content=checkpoint, key=key, tensor_parallel=plan)


def _name_of_part(source: str, number: int, count: int) -> str:
    """The name of the source's first file with another part's number, or else metaseq's name for a part."""
    name = re.sub(r"-shard[0-9]+|-shared|-rank-[0-9]+", "", source)
    match = _PART_NUMBER.search(name)
    if match is None:
        stem, suffix = os.path.splitext(name)
        return f"{stem}-model_part-{number}{suffix if suffix in FORMAT.suffixes else '.pt'}"
    total = f"-of-{count:0{len(match['total'])}}" if match["total"] else ""
    return f"{name[: match.start('number')]}{number:0{len(match['number'])}}{total}{name[match.end() :]}"


def _files_in(folder: Location) -> set[str]:
    """The parts that one earlier run wrote."""
    names = [name for name in folder.names() if _PART_NUMBER.search(name) and (folder / name).is_file()]
    is_one_set = len({_PART_NUMBER.sub("", name) for name in names}) == 1
    are_ours = is_one_set and all(_writer(folder / name) is Writer.OWN_ENVELOPE for name in names)
    return set(names) if are_ours else set()


def _writer(path: Location) -> Writer:
    file = SourceFile(path)
    return writer_of(file.read(0, min(file.size, 64)))


def _review_name(name: str, checkpoint: Checkpoint, writing: Writing) -> None:
    is_wrapped = bool(checkpoint.origin.weights_at) if writing.keep_layout else not writing.bare
    if name.lower() == "pytorch_model.bin" and is_wrapped:
        checkpoint.findings.notice(
            "transformers takes a file of this name for a bare state dict, and would load nothing from this one. "
            "Convert with --bare for that."
        )


FORMAT = Format(
    name="pt",
    suffixes=(".pt", ".pth", ".ckpt", ".bin"),
    options=("keep_layout", "bare", "parts"),
    plan=_plan,
    files_in=_files_in,
    is_bare=lambda origin: _writer(origin.files[0]) is Writer.BARE,
    review_name=_review_name,
    recognise=lambda destination, origin: origin.container in (kinds.TORCH_ZIP, kinds.OLD_TORCH),
)
