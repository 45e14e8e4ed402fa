"""The output formats, and which one a destination gets. A new one is a module with a `Format`, listed here."""

from dataclasses import dataclass, fields

from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.outputs import dcp, pt, safetensors
from compat.checkpoint.outputs.format import Format, Writing
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.stores import Location
from compat.checkpoint.units import parse_size

FORMATS = {format.name: format for format in (pt.FORMAT, safetensors.FORMAT, dcp.FORMAT)}
_DEFAULT = dcp.FORMAT


@dataclass(frozen=True)
class Output:
    """A format with its options."""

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
    ) -> "Output":
        """Raises ValueError for options that contradict each other."""
        size = None if max_shard_size is None else parse_size(max_shard_size)
        writing = Writing(keep_layout=keep_layout, max_shard_size=size)
        given = [option.name for option in fields(writing) if getattr(writing, option.name)]
        chosen = _named(format) if format else _implied(destination, given)
        for option in given:
            if option not in chosen.options:
                takers = " and ".join(own.name for own in FORMATS.values() if option in own.options)
                raise ValueError(f"--{option.replace('_', '-')} is for {takers}, and the format is {chosen.name}")
        return cls(chosen, writing)

    def plan(self, checkpoint: Checkpoint) -> OutputPlan:
        return self.format.plan(checkpoint, self.writing)


def format_of(origin: Origin) -> Format:
    """The format of an output that was read."""
    return next((format for format in FORMATS.values() if format.recognise(origin)), pt.FORMAT)


def _named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def _implied(destination: Location, options: list[str]) -> Format:
    """The format of the destination's suffix, or else the first that takes the options."""
    for format in FORMATS.values():
        if destination.suffix.lower() in format.suffixes:
            return format
    return next((format for format in (_DEFAULT, *FORMATS.values()) if set(options) <= set(format.options)), _DEFAULT)
