"""The output formats, and which one a destination gets. A new one is a module with a `Format`, listed here."""

import copy
import difflib
from dataclasses import dataclass, replace

from compat.checkpoint import models
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.models.config import GivenConfig, entries_of
from compat.checkpoint.options import Writing, option, options_of
from compat.checkpoint.outputs import dcp, loader_names, meta, pt, safetensors, transformers
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.stored import stored_as
from compat.checkpoint.plumbing.quantities import parse_size
from compat.checkpoint.stores import Location

FORMATS = {
    format.name: format for format in (pt.FORMAT, safetensors.FORMAT, dcp.FORMAT, transformers.FORMAT, meta.FORMAT)
}
_DEFAULT = dcp.FORMAT
_FOR_EVERY_FORMAT = ("format", "overwrite")
_OTHER_TOOLS_SUFFIXES = (".gguf", ".onnx")


@dataclass(frozen=True)
class Output:
    """A destination, with its format and that format's options. `writing` has its size and config parsed."""

    destination: Location
    format: Format
    writing: Writing
    is_bare_by_name: bool = False  # and not because the user asked for that

    @classmethod
    def choose(cls, destination: Location, writing: Writing) -> "Output":
        """Raises ValueError for options that contradict each other."""
        size = None if writing.max_shard_size is None else parse_size(writing.max_shard_size)
        writing = replace(writing, max_shard_size=size, config=entries_of(writing.config))
        given = [declared.name for declared in options_of(Writing) if getattr(writing, declared.name)]
        given = [name for name in given if name not in _FOR_EVERY_FORMAT]
        format = format_named(writing.format) if writing.format else _implied(destination, given)
        for name in given:
            if name not in format.options:
                takers = listing([other.name for other in FORMATS.values() if name in other.options], None)
                raise ValueError(f"{option(name)} is for {takers}, and the format is {format.name}")
        if writing.parts is not None and not writing.keep_layout and "keep_layout" in format.options:
            raise ValueError(f"{option('parts')} needs {option('keep_layout')} or {option('format', 'meta')}.")
        return cls(destination, format, writing).at(destination)

    def at(self, destination: Location) -> "Output":
        """The output at a destination, whose name may call for a bare state dict."""
        asks_for_bare = self.writing.bare and not self.is_bare_by_name
        is_plain_pt = self.format is pt.FORMAT and not asks_for_bare and not self.writing.keep_layout
        is_bare_by_name = is_plain_pt and loader_names.loader_of(destination.name) is not None
        writing = replace(self.writing, bare=asks_for_bare or is_bare_by_name)
        return Output(destination, self.format, writing, is_bare_by_name)

    @property
    def is_folder(self) -> bool:
        return self.format.is_folder(self.writing)

    @property
    def holds_only_weights(self) -> bool:
        return self.format.holds_only_weights or self.writing.bare

    def require_fit_for_its_name(self, checkpoint: Checkpoint) -> None:
        """Refuse what the loader that opens a file of this name would take, and load nothing from."""
        if self.is_bare_by_name:
            loader_names.require_its_names(self.destination, checkpoint)
        elif self.writing.keep_layout and not self.is_folder:
            loader_names.require_no_envelope(self.destination, checkpoint)

    def plan(self, checkpoint: Checkpoint) -> OutputPlan:
        if self.format.config_name is None:
            models.notice_next_step(checkpoint)
        elif not checkpoint.origin.files:
            advice = "Save as pt, safetensors or dcp, and convert that."
            raise UnsupportedError(f"cannot be saved as {self.format.name} from a running model", advice=advice)
        if self.holds_only_weights:
            checkpoint = self._only_weights(checkpoint)
        return self.format.plan(checkpoint, replace(self.writing, config=self._config()))

    def _config(self) -> GivenConfig:
        """The user's config, which knows whose the files beside it are if it lies in the destination."""
        given = entries_of(self.writing.config)
        if given.folder is not None and self.destination.exists() and given.folder.is_same(self.destination):
            earlier = stored_as(self.format, self.destination, self.destination.names())
            given = copy.copy(given)
            given.ours_in_folder = earlier.notes().side_files if earlier else {}
        return given

    def _only_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        state = {} if self.format.holds_only_weights else checkpoint.module_state
        holder = self.format.name if self.format.holds_only_weights else "a bare output"
        why = f"{holder} holds only weights; pt and dcp keep this"
        for left_out in ([name for name in checkpoint.module_state if name not in state], checkpoint.extra):
            if left_out:
                checkpoint.findings.drop(listing(left_out, None), why)
        if checkpoint.rank_extras is not None:
            checkpoint.findings.drop("the other ranks' extra", why)
        extra = checkpoint.extra if self.format.config_name else {}  # a model's config is derived from it
        return replace(checkpoint, module_state=state, extra=extra, rank_extras=None, optimizer=None)


def format_named(name: str) -> Format:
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
    advice = f"Or pass {option('format')} to keep this name."
    if suffix in _OTHER_TOOLS_SUFFIXES:
        advice = f"Convert to safetensors, and give that to the tool that writes {suffix}. {advice}"
        raise UnsupportedError(f"ends in {suffix}, which is not a format of ours", file=destination, advice=advice)
    edits = difflib.SequenceMatcher(a=suffix, b=".safetensors").get_opcodes()
    if sum(max(stop - start, end - begin) for edit, start, stop, begin, end in edits if edit != "equal") <= 2:
        cause = f"ends in {suffix}, which is not a format of ours"
        raise UnsupportedError(cause, file=destination, advice=f"Spell it .safetensors. {advice}")
