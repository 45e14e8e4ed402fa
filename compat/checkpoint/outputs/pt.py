"""One file for `torch.load`."""

from typing import Any

from compat.checkpoint.containers import kinds
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.format import Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.sources.saved.plain_data import dotted

_NAME = "checkpoint.pt"


def planned_archive(name: str, tree: Any) -> PlannedFile:
    """The file that `torch.save` would write for a tree."""
    archive = Archive(tree)
    return PlannedFile(name, archive.size, archive.extents, archive.frames)


def _native_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": checkpoint.state_dict()}
    if (optimizer := checkpoint.optimizer) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=optimizer.positional, with_param_names=optimizer.positional)
    return tree | {"extra": checkpoint.extra}


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    origin = checkpoint.origin
    if writing.keep_layout and origin.in_own_envelope is not None:
        tree, key = origin.in_own_envelope(checkpoint), dotted(origin.weights_at)
    else:
        tree, key = _native_tree(checkpoint), None
    return OutputPlan([planned_archive(_NAME, tree)], {_NAME: tree}, is_folder=False, key=key)


FORMAT = Format(
    name="pt",
    suffixes=(".pt", ".pth", ".ckpt", ".bin"),
    options=("keep_layout",),
    plan=_plan,
    recognise=lambda origin: origin.container in (kinds.TORCH_ZIP, kinds.OLD_TORCH),
)
