"""Signs that files are from one run and one step. Shards of different saves would join without an error."""

from collections.abc import Sequence

from compat.checkpoint.advice import ONE_SAVE
from compat.checkpoint.contents import step_of
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.ranked import Ranked, first_difference
from compat.checkpoint.sources.saved.envelope import Envelope, Weights
from compat.checkpoint.sources.saved.plain_data import dotted
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.weights.schemes import scheme_of


def require_same_marks(file_sets: Sequence[Ranked[Envelope]]) -> bool:
    """Compare the counters and run ids in the envelopes. True if every rank has a counter of steps."""
    for ranked in file_sets:
        _require_recorded_order(ranked)
    envelopes = [envelope for ranked in file_sets for envelope in ranked.values]
    everything = Ranked(envelopes, [envelope.path for envelope in envelopes], list(range(len(envelopes))))
    marks = everything.map(lambda e: {dotted(path): value for path, value in (e.counters | e.run_marks).items()})
    for name in dict.fromkeys(name for own in marks.values for name in own):
        _require_same_mark(marks, name)
    return all(any("epoch" not in str(path[-1]) for path in envelope.counters) for envelope in file_sets[-1].values)


def _require_recorded_order(envelopes: Ranked[Envelope]) -> None:
    """Some scripts save the rank, which fairscale does not."""
    recorded = [envelope.recorded_rank for envelope in envelopes.values if envelope.recorded_rank is not None]
    if len(set(recorded)) == len(envelopes):
        for file, number, own, expected in zip(
            envelopes.files, envelopes.numbers, recorded, sorted(recorded), strict=True
        ):
            if own != expected:
                cause = f"is not rank {number}: it says that rank {own} wrote it"
                raise MismatchError(cause, file=file, advice="Rename the files after the ranks that wrote them.")


def _require_same_mark(marks: Ranked[dict[str, object]], name: str) -> None:
    holders = marks.where(lambda own: name in own)
    holders.require_same(
        lambda own: {name: own[name]}, lambda *pair: f"another step or run ({first_difference(*pair)})"
    )


def require_same_step(saved: Ranked[SavedOptimizer]) -> None:
    latest = saved.map(lambda rank: max(filter(None, map(step_of, rank.entries)), default=0)).where(bool)
    latest.require_same(float, lambda odd, usual: f"its optimizer is at step {odd:g}, and that one's at {usual:g}")


def require_same_schedule(saved: Ranked[SavedOptimizer]) -> None:
    rates = saved.map(lambda rank: {"lr": [group.settings.get("lr") for group in groups_of(rank.plain)]})
    rates.require_same(lambda own: own, lambda *pair: f"another step or run ({first_difference(*pair)})")


def require_same_tensors(ranks: Ranked[Weights]) -> None:
    if not ranks.values:
        return
    alike = scheme_of(ranks.first, None, None).alike_on_all_ranks

    def signature(weights: Weights) -> dict[str, tuple[tuple[int, ...], str]]:
        return {key: (tensor.shape, tensor.dtype.name) for key, tensor in alike(weights).items()}

    first = signature(ranks.first)
    if any(signature(weights) != first for weights in ranks.values[1:]):
        ranks.require_same(
            signature, lambda *pair: f"another world size or model ({first_difference(*map(_shown, pair))})"
        )


def _shown(signature: dict[str, tuple[tuple[int, ...], str]]) -> dict[str, str]:
    return {key: f"{dtype}{list(shape)}" for key, (shape, dtype) in signature.items()}


def require_same_layout(layouts: Ranked[Layout]) -> None:
    """All but the padding is the same on every rank."""
    distinct = {id(layout): layout for layout in layouts.values}
    units = {key: layout.members_by_key for key, layout in distinct.items()}
    if found := layouts.odd_one(lambda layout: units[id(layout)]):
        cause = f"does not belong with {layouts.files[found[1]]}: its shard metadata describes another model"
        raise MismatchError(cause, file=layouts.files[found[0]], advice=ONE_SAVE)
