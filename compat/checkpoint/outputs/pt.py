"""One file for `torch.load`."""

from typing import Any

from compat.checkpoint.containers import kinds
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.format import Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.sources.saved.plain_data import dotted

_NAME = "checkpoint.pt"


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
    origin = checkpoint.origin
    if writing.keep_layout and origin.in_own_envelope is not None:
        tree, key, writer = origin.in_own_envelope(checkpoint), dotted(origin.weights_at), Writer.OWN_ENVELOPE
    else:
        tree, key, writer = _native_tree(checkpoint), None, Writer.NATIVE
    files = [planned_archive(_NAME, tree, writer)]
    return OutputPlan(files, {_NAME: tree}, is_folder=False, content=checkpoint, key=key)


def _review_name(name: str, checkpoint: Checkpoint, writing: Writing) -> None:
    is_wrapped = bool(checkpoint.origin.weights_at) or not writing.keep_layout
    if name.lower() == "pytorch_model.bin" and is_wrapped:
        checkpoint.findings.notice(
            "transformers takes a file of this name for a bare state dict, and would load nothing from this one. "
            "Convert with --bare for that."
        )


FORMAT = Format(
    name="pt",
    suffixes=(".pt", ".pth", ".ckpt", ".bin"),
    options=("keep_layout",),
    plan=_plan,
    review_name=_review_name,
    recognise=lambda origin: origin.container in (kinds.TORCH_ZIP, kinds.OLD_TORCH),
)
