"""Reports, for a person."""

from typing import Any

from compat.checkpoint.commands.reports import Description, Report, Summary, Verdict
from compat.checkpoint.errors import abridged, listing, printable
from compat.checkpoint.outputs.formats import FORMATS
from compat.checkpoint.plumbing.quantities import counted, in_bytes

_MOST_LINES = 20


def render(summary: Summary) -> str:
    if isinstance(summary, Verdict):
        rows = [("differs", difference) for difference in _some(summary.differences)]
        verdict = counted(len(summary.differences), "difference") if rows else "the same as the source, to the bit"
        rows.append(("result", f"{summary.destination}: {verdict}"))
        return table([*_source_rows(summary)[:1], *remarks(summary), *rows])
    rows = _source_rows(summary) + remarks(summary) + losses(summary)
    if isinstance(summary, Report):
        verdict = "verified" if summary.verified else "read back, but its names were not checked"
        rows.append(
            ("wrote", f"{summary.destination} ({summary.format}, {in_bytes(summary.bytes_written)}), {verdict}")
        )
    elif isinstance(summary, Description):
        checksums = "convert also checks every checksum" if summary.has_checksums else "these files have no checksums"
        rows.append(("problems", f"none in the structure; {checksums}"))
        rows.append(("next", ("" if summary.needs_conversion else "It needs no conversion. ") + summary.next_step))
    return table(rows)


def remarks(summary: Summary) -> list[tuple[str, str]]:
    notices = [("note", abridged(notice)) for notice in summary.notices if notice not in summary.assumed]
    return notices + [("assumed", abridged(choice)) for choice in summary.assumed]


def losses(summary: Summary) -> list[tuple[str, str]]:
    return [("not kept", abridged(item)) for item in _some(summary.not_kept)]


def _source_rows(summary: Summary) -> list[tuple[str, str]]:
    kind = f"{summary.kind}, {counted(summary.ranks, 'rank')}" + (
        f" ({summary.framework})" if summary.framework else ""
    )
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in summary.dtypes.items())
    rows = [
        ("source", kind),
        ("files", listing(summary.files, 3)),
        ("ignored", listing(summary.ignored_files, 3)),
        ("weights", f"{counted(summary.parameters, 'parameter')} in {counted(summary.tensors, 'tensor')}: {dtypes}"),
        ("tied", listing(f"{alias} = {owner}" for alias, owner in summary.ties.items())),
        ("optimizer", _optimizer(summary.optimizer) if summary.optimizer else "none"),
        ("extra", listing(summary.extra, 12)),
    ]
    is_weights_only = isinstance(summary, Report) and (summary.bare or FORMATS[summary.format].holds_only_weights)
    return [row for row in rows if row[1] and not (is_weights_only and row[0] in ("optimizer", "extra"))]


def _optimizer(optimizer: dict[str, Any]) -> str:
    facts = [optimizer["algorithm"], counted(len(optimizer["groups"]), "group"), listing(optimizer["state"], 6)]
    facts += [f"step {optimizer['step']:.0f}"] if optimizer["step"] else []
    return "; ".join(filter(None, [optimizer["kind"], *facts]))


def _some(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return lines if rest <= 1 else [*lines[:_MOST_LINES], f"and {rest} more, which --json lists"]


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10} {printable(value)}" for label, value in rows)
