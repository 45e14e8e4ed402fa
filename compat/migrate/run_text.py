"""The report on a whole run, for a person."""

from collections import Counter, defaultdict
from typing import Any

from compat.checkpoint.commands.run_reports import Entry, RunReport
from compat.checkpoint.errors import abridged, listing, printable
from compat.checkpoint.plumbing.quantities import counted, in_bytes
from compat.migrate import text


def render(report: RunReport) -> str:
    entries = report.checkpoints
    states = Counter(entry.state.value for entry in entries)
    rows = [("ignored", listing(report.ignored_files, 3)), *(("note", notice) for notice in report.notices)]
    rows += _remarks(entries)
    totals = ", ".join(f"{count} {state}" for state, count in states.items())
    rows += [("result", f"{counted(len(entries), 'checkpoint')}: {totals}"), ("next", report.next_step or "")]
    return f"{_list(entries)}\n\n{text.table([row for row in rows if row[1]])}"


def progress_line(number: int, count: int, entry: Entry) -> str:
    return f"[{number}/{count}] {printable(entry.name)}: {entry.state.value}"


def _list(entries: list[Entry]) -> str:
    """Only `inspect` reads the steps that the files record, so only its list has them."""
    has_steps = entries[0].destination is None
    rows = [("name", "step" if has_steps else "", "size", "state", "source" if has_steps else "output")]
    for entry in entries:
        step = "-" if entry.step is None else str(entry.step)
        place = entry.source if has_steps else entry.destination if entry.ok else ""
        rows.append((entry.name, step if has_steps else "", in_bytes(entry.size), entry.state.value, place or ""))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = []
    for name, step, size, state, place in rows:
        cells = [name.ljust(widths[0]), step.rjust(widths[1]), size.rjust(widths[2]), state.ljust(widths[3]), place]
        lines.append(printable("  ".join(filter(None, cells)).rstrip()))
    return "\n".join(lines)


def _remarks(entries: list[Entry]) -> list[tuple[str, str]]:
    """Each remark once, with the checkpoints that it is about."""
    names = defaultdict(list)
    for entry in entries:
        if entry.summary is not None:
            for remark in (*text.remarks(entry.summary), *text.losses(entry.summary)):
                names[remark].append(entry.name)
    rows = [
        (label, f"{'all' if len(concerned) == len(entries) else listing(concerned, 3)}: {remark}")
        for (label, remark), concerned in names.items()
    ]
    return rows + [(entry.state.value, f"{entry.name}: {_cause(entry.refusal)}") for entry in entries if entry.refusal]


def _cause(refusal: dict[str, Any]) -> str:
    return abridged(f"{refusal['file']}: {refusal['cause']}".removesuffix(":"))
