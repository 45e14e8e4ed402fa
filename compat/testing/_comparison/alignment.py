"""Leave out of two moments what may differ without changing the training."""

from compat.testing._comparison.differences import differ
from compat.testing._comparison.members import has_weight_decay
from compat.testing._snapshots.format import Moment, Snapshot, is_idle, state_key


def without_idle_state(expected: Snapshot, native: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Two whole snapshots without the optimizer state of parameters that were never used, and that nothing decays.

    A flat shard gives those zeros and counts their steps. torch gives them no state.
    """
    theirs, ours = dict(expected["state"]), dict(native["state"])
    for optimizer in native["trains"].keys() & theirs.keys():
        their_entries, our_entries = theirs[optimizer]["state"], ours[optimizer]["state"]
        decayed = _decayed_keys(native, optimizer)
        emptied: dict[str, dict] = {}
        for key, entry in their_entries.items():
            is_idle_here = is_idle(our_entries[key]) if key in our_entries else key not in decayed
            if is_idle(entry) and is_idle_here:
                emptied[key] = {}
        theirs[optimizer] = {**theirs[optimizer], "state": their_entries | emptied}
        ours[optimizer] = {**ours[optimizer], "state": our_entries | emptied}
    return {**expected, "state": theirs}, {**native, "state": ours}


def _decayed_keys(native: Snapshot, optimizer: str) -> set[str]:
    members = [member for member in native["members"][optimizer] if has_weight_decay(native, optimizer, member)]
    return {state_key(member["model"], member["name"], len(native["weights"])) for member in members}


def without_buffers_that_vary(expected: Moment, actual: Moment) -> tuple[Moment, Moment]:
    """Two moments without the buffers in which a rank of fairscale's differs from the first, as batch norms do.

    Most checkpoints hold only the first rank's, and wrappers differ in whether they send those to the others.
    """
    first_buffers = expected[0]["buffers"]
    trimmed_expected, trimmed_actual = [], []
    for theirs, ours in zip(expected, actual, strict=True):
        their_buffers, our_buffers = dict(theirs["buffers"]), dict(ours["buffers"])
        for model in their_buffers.keys() & our_buffers.keys() & first_buffers.keys():
            first = first_buffers[model]
            left_out = {name for name, value in their_buffers[model].items() if differ(first.get(name, value), value)}
            for buffers in (their_buffers, our_buffers):
                buffers[model] = {name: value for name, value in buffers[model].items() if name not in left_out}
        trimmed_expected.append({**theirs, "buffers": their_buffers})
        trimmed_actual.append({**ours, "buffers": our_buffers})
    return trimmed_expected, trimmed_actual
