"""Signs that files are from one run and one step. Shards of different saves would join without an error."""

import re
from collections import Counter
from collections.abc import Sequence

from compat.checkpoint.combining.ranked import Ranked, first_difference
from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import step_of
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of


def require_same_marks(file_sets: Sequence[Ranked[Envelope]]) -> bool:
    """Compare the counters and run ids in the envelopes. True if every rank has a counter of steps."""
    for ranked in file_sets:
        _require_recorded_order(ranked)
    envelopes = [envelope for ranked in file_sets for envelope in ranked.values]
    everything = Ranked(envelopes, [envelope.path for envelope in envelopes], list(range(len(envelopes))))
    marks = everything.map(_marks_by_name)
    for name in dict.fromkeys(name for of_file in marks.values for name in of_file):
        _require_same_mark(marks, name)
    return all(map(_counts_steps, file_sets[-1].values))


def _marks_by_name(envelope: Envelope) -> dict[str, object]:
    return {dotted(path): value for path, value in (envelope.counters | envelope.run_marks).items()}


def _counts_steps(envelope: Envelope) -> bool:
    return any("epoch" not in str(path[-1]) for path in envelope.counters)


def _require_recorded_order(envelopes: Ranked[Envelope]) -> None:
    """Some scripts save the rank, which fairscale does not."""
    recorded = [envelope.recorded_rank for envelope in envelopes.values if envelope.recorded_rank is not None]
    if len(set(recorded)) == len(envelopes):
        for file, number, rank, expected in zip(
            envelopes.files, envelopes.numbers, recorded, sorted(recorded), strict=True
        ):
            if rank != expected:
                cause = f"is not rank {number}: it says that rank {rank} wrote it"
                raise MismatchError(cause, file=file, advice="Rename the files after the ranks that wrote them.")


def _require_same_mark(marks: Ranked[dict[str, object]], name: str) -> None:
    holders = marks.where(lambda of_file: name in of_file)
    holders.require_same(
        lambda of_file: {name: of_file[name]}, lambda *pair: f"another step or run ({first_difference(*pair)})"
    )


def require_same_step(saved: Ranked[SavedOptimizer]) -> None:
    """Refuse ranks whose optimizers are at different steps."""
    latest = saved.map(lambda rank: max(filter(None, map(step_of, rank.entries)), default=0)).where(bool)
    latest.require_same(float, lambda odd, usual: f"its optimizer is at step {odd:g}, and that one's at {usual:g}")


def require_same_schedule(saved: Ranked[SavedOptimizer]) -> None:
    """Refuse ranks whose optimizers have different learning rates."""
    rates = saved.map(lambda rank: {"lr": [group.settings.get("lr") for group in groups_of(rank.plain)]})
    rates.require_same(lambda of_rank: of_rank, lambda *pair: f"another step or run ({first_difference(*pair)})")


def require_same_layout(layouts: Ranked[Layout]) -> None:
    """All but the padding is the same on every rank."""
    distinct = {id(layout): layout for layout in layouts.values}
    units = {key: layout.members_by_key for key, layout in distinct.items()}
    if positions := layouts.odd_one(lambda layout: units[id(layout)]):
        odd, usual = positions
        cause = f"does not belong with {layouts.files[usual]}: its shard metadata describes another model"
        raise MismatchError(cause, file=layouts.files[odd], advice=ONE_SAVE)


def require_saved_order(files: Ranked[Envelope]) -> None:
    """A zip records the name under which it was saved. Where those names count ranks, they must be in this order."""
    recorded = [re.split("([0-9]+)", envelope.saved_as or "") for envelope in files.values]
    if len(files) == 1 or len({tuple(segments[::2]) for segments in recorded}) > 1:
        return
    for at in range(1, len(recorded[0]), 2):
        numbers, label = [int(segments[at]) for segments in recorded], recorded[0][at - 1].lower()
        in_order = sorted(set(numbers))
        is_labelled = assumptions.PLAIN_LABEL.search(label) and len(in_order) == len(files)
        if numbers != in_order and (is_labelled or in_order in (files.numbers, list(range(len(files))))):
            odd = next(position for position, number in enumerate(numbers) if number != in_order[position])
            raise MismatchError(
                f"is not {files.word} {files.numbers[odd]}: it records that it was saved as "
                f"{files.values[odd].saved_as}, so names were exchanged",
                file=files.files[odd],
                advice="Rename the files in the order of the names that they record. `unzip -l FILE` shows those.",
            )


def require_saved_names(files: list[Envelope]) -> None:
    """Files that were all saved under the names that they now have between them must each have its own.

    Where each node counted from 0, every name was used equally often, and the files had to be renamed.
    """
    uses = Counter(envelope.saved_as for envelope in files)
    is_by_node = len(set(uses.values())) == 1 and len(uses) < len(files)
    if is_by_node or not uses.keys() <= {envelope.path.path.stem for envelope in files}:
        return
    for envelope in files:
        if envelope.saved_as != envelope.path.path.stem:
            cause = (
                f"records that it was saved as {envelope.saved_as}: names were exchanged, or one of the two is a copy"
            )
            raise MismatchError(cause, file=envelope.path, advice=f"Give each file its own name back. {ONE_SAVE}")
