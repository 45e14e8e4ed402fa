"""Pair the models that no optimizer trains, such as a teacher or a moving average."""

import itertools
from collections.abc import Callable

from compat.testing._comparison.names import names_in, renaming
from compat.testing._snapshots.format import Moment, Snapshot

_MODEL = "other_model"
# What a rank has of another model that only some ranks hold, such as a moving average on the first.
_ABSENT: Snapshot = {key: {} for key in ("state", "members", "layouts", "ties", "trains")}
_ABSENT |= {"weights": {_MODEL: {}}, "buffers": {_MODEL: {}}, "result": None, "losses": []}


def pair_other_models(
    expected: Moment, actual: Moment, distance: Callable[[Moment, Moment], int]
) -> tuple[list[tuple[Moment, Moment]], list[str]]:
    """The expected models, each with the nearest that has its names, and a weight's name from each that has none."""
    pairs, unpaired = [], []
    remaining = dict(enumerate(_other_models(actual)))
    for model in _other_models(expected):
        candidates = [number for number, other in remaining.items() if _have_same_names(model, other)]
        if len(candidates) > 1:
            candidates.sort(key=lambda number: distance(model, remaining[number]))
        if candidates:
            pairs.append((model, remaining.pop(candidates[0])))
        else:
            unpaired.append(names_in(model, _MODEL)[0])
    return pairs, unpaired


def _other_models(moment: Moment) -> list[Moment]:
    """A moment for each model that no optimizer trains."""
    by_rank = [snapshot["other_models"] for snapshot in moment]
    return [list(model) for model in itertools.zip_longest(*by_rank, fillvalue=_ABSENT)]


def _have_same_names(expected: Moment, actual: Moment) -> bool:
    names, actual_names = names_in(expected, _MODEL), names_in(actual, _MODEL)
    renamed = set(map(renaming(names, actual_names), names))
    ties = actual[0].get("ties", {}).get(_MODEL, {})  # a flat shard has a tied weight under one name only
    return {ties.get(name, name) for name in renamed} == {ties.get(name, name) for name in actual_names}
