"""The output formats, and which one a destination gets. A new one is a module with a `Format`, listed here."""

import difflib
from dataclasses import dataclass, fields, replace
from typing import Any

from compat.checkpoint import limits, models
from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.models.config import entries_of
from compat.checkpoint.outputs import dcp, meta, pt, safetensors, transformers
from compat.checkpoint.outputs.format import Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.stores import Location
from compat.checkpoint.units import parse_size

FORMATS = {
    format.name: format for format in (pt.FORMAT, safetensors.FORMAT, dcp.FORMAT, transformers.FORMAT, meta.FORMAT)
}
_DEFAULT = dcp.FORMAT
_OTHER_TOOLS_SUFFIXES = (".gguf", ".onnx")


@dataclass(frozen=True)
class Output:
    """A destination, with its format and that format's options."""

    destination: Location
    format: Format
    writing: Writing

    @classmethod
    def choose(
        cls,
        destination: Location,
        format: str | None = None,
        *,
        keep_layout: bool = False,
        max_shard_size: int | str | None = None,
        bare: bool = False,
        parts: int | None = None,
        config: Any = None,
    ) -> "Output":
        """Raises ValueError for options that contradict each other."""
        size = None if max_shard_size is None else parse_size(max_shard_size)
        if parts is not None and (type(parts) is not int or not 0 < parts <= limits.RANKS):
            raise ValueError(f"--parts must be a number from 1 to {limits.RANKS:,}")
        writing = Writing(
            keep_layout=keep_layout, max_shard_size=size, bare=bare, parts=parts, config=entries_of(config)
        )
        given = [option.name for option in fields(writing) if getattr(writing, option.name)]
        chosen = _named(format) if format else _implied(destination, given)
        for option in given:
            if option not in chosen.options:
                takers = listing([own.name for own in FORMATS.values() if option in own.options], None)
                raise ValueError(f"--{option.replace('_', '-')} is for {takers}, and the format is {chosen.name}")
        if keep_layout and bare:
            raise ValueError("--bare leaves out the envelope that --keep-layout keeps")
        if parts is not None and not keep_layout and "keep_layout" in chosen.options:
            raise ValueError("--parts needs --keep-layout or --format meta.")
        return cls(destination, chosen, writing)

    @property
    def holds_only_weights(self) -> bool:
        return self.format.holds_only_weights or self.writing.bare

    def plan(self, checkpoint: Checkpoint) -> OutputPlan:
        self.format.review_name(self.destination.name, checkpoint, self.writing)
        if self.format.keeps_names:
            models.notice_next_step(checkpoint)
        elif not checkpoint.origin.files:
            advice = "Save as pt, safetensors or dcp, and convert that."
            raise UnsupportedError(f"cannot be saved as {self.format.name} from a running model", advice=advice)
        if self.holds_only_weights:
            checkpoint = self._only_weights(checkpoint)
        plan = self.format.plan(checkpoint, self.writing)
        return replace(plan, carried=lambda: self._other_names(plan))

    def _only_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        state = {} if self.format.holds_only_weights else checkpoint.module_state
        holder = self.format.name if self.format.holds_only_weights else "a bare output"
        why = f"{holder} holds only weights; pt and dcp keep this"
        for left_out in ([name for name in checkpoint.module_state if name not in state], checkpoint.extra):
            if left_out:
                checkpoint.findings.drop(listing(left_out, None), why)
        extra = {} if self.format.keeps_names else checkpoint.extra  # a model's config is derived from it
        return replace(checkpoint, module_state=state, extra=extra, optimizer=None)

    def _other_names(self, plan: OutputPlan) -> list[str]:
        if self.format.replaces is None or not self.destination.is_folder():
            return []
        replaced = {*self.format.replaces(self.destination), *plan.outdates, *(file.name for file in plan.files)}
        return [name for name in self.destination.names() if name not in replaced]


def format_of(destination: Location, origin: Origin) -> Format:
    """The format of an output that was read. The later formats are the more particular ones."""
    return next((format for format in reversed(FORMATS.values()) if format.recognise(destination, origin)), pt.FORMAT)


def _named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def _implied(destination: Location, options: list[str]) -> Format:
    """The format of the destination's suffix, or else the first that takes the options."""
    for format in FORMATS.values():
        if destination.suffix.lower() in format.suffixes:
            return format
    _refuse_misleading_suffix(destination)
    return next((format for format in (_DEFAULT, *FORMATS.values()) if set(options) <= set(format.options)), _DEFAULT)


def _refuse_misleading_suffix(destination: Location) -> None:
    """Any unknown suffix means dcp, so that a folder's name may have a dot. These were meant as something else."""
    suffix = destination.suffix.lower()
    advice = "Or pass --format to keep this name."
    if suffix in _OTHER_TOOLS_SUFFIXES:
        advice = f"Convert to safetensors, and give that to the tool that writes {suffix}. {advice}"
        raise UnsupportedError(f"ends in {suffix}, which is not a format of ours", file=destination, advice=advice)
    edits = difflib.SequenceMatcher(a=suffix, b=".safetensors").get_opcodes()
    if sum(max(stop - start, end - begin) for edit, start, stop, begin, end in edits if edit != "equal") <= 2:
        cause = f"ends in {suffix}, which is not a format of ours"
        raise UnsupportedError(cause, file=destination, advice=f"Spell it .safetensors. {advice}")
