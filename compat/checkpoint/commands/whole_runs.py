"""`inspect --all` and `convert --all`. A refusal of one checkpoint is recorded, and the others go on."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

from compat.checkpoint.commands import steps
from compat.checkpoint.commands.conversion import convert_on
from compat.checkpoint.commands.finding import with_model_built
from compat.checkpoint.commands.reports import Summary, Verdict, summarise
from compat.checkpoint.commands.run_outputs import Outputs, SourceGuard
from compat.checkpoint.commands.run_reports import Entry, RunReport, State, refusal_of
from compat.checkpoint.commands.verification import compare_as_asked
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import (
    AmbiguousError,
    CheckpointError,
    DamagedError,
    DestinationError,
    MismatchError,
    MissingError,
    UnsupportedError,
    blaming,
    listing,
    owning_up,
    printable,
)
from compat.checkpoint.options import Reading, option
from compat.checkpoint.outputs.destination import TakenError
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.sources.named import FoundSource, Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.sources.survey import naming
from compat.checkpoint.sources.survey.runs import Run, root_of, survey_run
from compat.checkpoint.stores import Location

_OF_THE_CONTENT = (AmbiguousError, DamagedError, MismatchError, MissingError, UnsupportedError)  # and not of the store

Announce = Callable[[int, int, Entry], None]  # told of each finished checkpoint, with its number and their count


def describe_all(source: Source, reading: Reading) -> RunReport:
    """Do the work of `inspect --all`."""
    sources, findings = located(source).paths, Findings()
    built = with_model_built(reading, findings)
    run = survey_run(sources, built)
    checkpoints = _checkpoints(run, sources[0])
    entries = [_entry(found_source, State.READABLE) for found_source in checkpoints]
    with progress_bar("reading", len(entries), True, unit=" checkpoints") as advance:
        for found_source, entry in zip(checkpoints, entries, strict=True):
            with _recording_refusal(entry):
                _describe(entry, found_source, built)
            advance(1)
    return _report(run, entries, findings, _next_step(sources, reading, entries))


def _checkpoints(run: Run, source: Location) -> list[FoundSource]:
    if not run.saves:
        advice = "Name the folder that the training run saved into. Files that DEST matches are taken for outputs."
        raise MissingError("holds no checkpoint: no file has a model's state dict", file=source, advice=advice)
    return [FoundSource.of(name, save) for name, save in run.saves.items()]


def _describe(entry: Entry, found_source: FoundSource, reading: Reading) -> None:
    checkpoint = read(found_source, reading)
    entry.summary = Summary(**summarise(checkpoint))
    known = (steps.recorded_step(checkpoint), entry.step, steps.optimizer_step(checkpoint))
    entry.step = next((step for step in known if step is not None), None)


def _next_step(sources: list[Location], reading: Reading, entries: list[Entry]) -> str:
    paths = [f"./{source}" if str(source).startswith("-") else str(source) for source in sources]
    suffix = ".pt" if any(entry.summary and entry.summary.optimizer for entry in entries) else ".safetensors"
    words = [*paths, "--all", *reading.as_flags(), "-o", "converted/{name}" + suffix]
    return shlex.join(["python", "-m", "compat.migrate", "convert", *words])


def convert_all(team: Team, source: Source, reading: Reading, pattern: Output, announce: Announce) -> RunReport:
    """Do the work of `convert --all`.

    The destination of `pattern` has `{name}` in it. The ranks of a team share the work on each checkpoint.
    """
    sources, findings = located(source).paths, Findings()
    built = team.run(lambda: with_model_built(reading, findings))
    wanted = replace(built, weights_only=built.weights_only or pattern.holds_only_weights)
    outputs = team.run(lambda: Outputs(pattern, root_of(sources)))
    run = team.run(lambda: survey_run(sources, wanted, outputs.has))
    if len(set(team.gather(lambda: tuple(run.saves)))) > 1:
        advice = "Put the source on a file system that all ranks share. If it is being saved to, run again."
        raise MismatchError("is not the same on every rank", file=sources[0], advice=advice)
    checkpoints = _checkpoints(run, sources[0])
    guard = team.run(
        lambda: SourceGuard([file for found_source in checkpoints for file in found_source.save.stored_files])
    )
    entries = team.run(lambda: [_entry(found_source, State.CONVERTED) for found_source in checkpoints])
    for number, (found_source, entry) in enumerate(zip(checkpoints, entries, strict=True), 1):
        output = outputs.of(found_source.name)
        entry.destination = str(output.destination)
        with _recording_refusal(entry):
            entry.state, entry.summary = _convert(team, found_source, built, output, outputs, guard)
        announce(number, len(entries), entry)
    destinations = {outputs.of(found_source.name).destination.resolved() for found_source in checkpoints}
    if unclaimed := [place for place in outputs.in_the_run if place not in destinations]:
        run.ignored += unclaimed
        findings.notice(
            f"Not converted, because DEST matches them and they may be earlier outputs: {listing(unclaimed, None)}. If "
            "they are checkpoints, write the outputs into a folder of their own."
        )
    return _report(run, entries, findings)


def _convert(
    team: Team, found_source: FoundSource, reading: Reading, output: Output, outputs: Outputs, guard: SourceGuard
) -> tuple[State, Summary]:
    """Convert one checkpoint of the run, unless its output is there and verifies."""
    destination = output.destination

    def check_what_is_there() -> Verdict | list[str]:
        """The verdict on an output that stays, or else why it is not this checkpoint's."""
        guard.require_apart(destination)
        try:
            verdict = compare_as_asked(found_source, reading, output)
            reasons = verdict.differences
        except _OF_THE_CONTENT as error:
            if not _is_about(destination, error):
                raise
            reasons = [f"{error.file} {error.cause}"]
        if not reasons:
            return verdict
        outputs.require_no_checkpoint_of_the_run(destination, guard.files)
        return reasons

    destination.store.forget()  # with it, a failure during the checkpoint before
    standing = team.patient().on_first(check_what_is_there) if team.on_first(destination.exists) else []
    if isinstance(standing, Verdict):
        return State.KEPT, standing
    try:
        return State.CONVERTED, convert_on(team, found_source, reading, output)
    except TakenError:
        raise DestinationError(
            "already exists, and is not what this checkpoint converts to:",
            file=destination,
            details=standing,
            most_shown=3,
            advice=f"Pass {option('overwrite')}, which still leaves outputs that verify alone, or choose another path.",
        ) from None


def _is_about(destination: Location, error: CheckpointError) -> bool:
    """Whether a refusal names the destination, or a file in it."""
    file, spelled = error.file or "", str(destination)
    return file.startswith(spelled) and file[len(spelled) :][:1] in ("", "/", "\\")


def _entry(found_source: FoundSource, state: State) -> Entry:
    size = 0
    for file in found_source.save.stored_files:
        with contextlib.suppress(OSError):  # it is refused when it is read
            size += file.status().size
    return Entry(
        name=found_source.name, source=str(found_source), size=size, step=naming.step_in(found_source.name), state=state
    )


@contextlib.contextmanager
def _recording_refusal(entry: Entry) -> Iterator[None]:
    """Put a refusal into the entry, so that the next checkpoint still gets its turn."""
    try:
        with blaming(entry.source), owning_up():
            yield
    except CheckpointError as error:
        entry.state, entry.summary, entry.refusal = State.after(error), None, refusal_of(error)


def _report(run: Run, entries: list[Entry], findings: Findings, next_step: str | None = None) -> RunReport:
    ignored = list(map(str, run.ignored))
    return RunReport(
        checkpoints=entries,
        ignored_files=ignored,
        notices=[*findings.notices, *map(printable, run.notices)],
        next_step=next_step,
    )
