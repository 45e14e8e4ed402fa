"""One file for `torch.load`."""

from typing import Any

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile

_NAME = "checkpoint.pt"


def native_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": checkpoint.state_dict()}
    if (optimizer := checkpoint.optimizer) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=optimizer.positional, with_param_names=optimizer.positional)
    return tree | {"extra": checkpoint.extra}


def plan_pt(tree: Any) -> OutputPlan:
    archive = Archive(tree)
    return OutputPlan([PlannedFile(_NAME, archive.size, archive.extents, archive.frames)], _NAME, tree, is_folder=False)
