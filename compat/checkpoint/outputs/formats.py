"""Which format a destination gets, and the plan for it."""

from dataclasses import dataclass
from pathlib import Path

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.outputs.dcp import plan_dcp
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.pt import native_tree, plan_pt
from compat.checkpoint.outputs.safetensors import parse_size, plan_safetensors
from compat.checkpoint.sources.own_envelope import tree_in_own_envelope

FORMATS = ("pt", "safetensors", "dcp")
_BY_SUFFIX = {".pt": "pt", ".pth": "pt", ".ckpt": "pt", ".bin": "pt", ".safetensors": "safetensors"}


@dataclass(frozen=True)
class Output:
    format: str
    max_shard_size: int | None = None
    keep_layout: bool = False

    @classmethod
    def choose(
        cls, destination: Path, format: str | None, max_shard_size: int | str | None = None, keep_layout: bool = False
    ) -> "Output":
        """Raises ValueError for options that contradict each other."""
        implied = "pt" if keep_layout else "dcp" if max_shard_size is None else "safetensors"
        format = format or _BY_SUFFIX.get(destination.suffix.lower(), implied)
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
        if max_shard_size is not None and format != "safetensors":
            raise ValueError(f"--max-shard-size is for safetensors, and the format is {format}")
        if keep_layout and format != "pt":
            raise ValueError(f"--keep-layout writes pt, and the format is {format}")
        return cls(format, None if max_shard_size is None else parse_size(max_shard_size), keep_layout)

    def plan(self, checkpoint: Checkpoint) -> OutputPlan:
        if self.format == "safetensors":
            return plan_safetensors(checkpoint, self.max_shard_size)
        if self.format == "dcp":
            return plan_dcp(checkpoint)
        return plan_pt(tree_in_own_envelope(checkpoint) if self.keep_layout else native_tree(checkpoint))
