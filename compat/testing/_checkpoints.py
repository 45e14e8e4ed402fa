"""`assert_same_checkpoint`, which compares two checkpoints of any formats without holding either in memory."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any

from compat.checkpoint.commands.differences import comparable, differences
from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.contents.integrity import check_storages, source_storages
from compat.checkpoint.errors import CheckpointError, UnsupportedError, blaming
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.dcp_optimizer import completed_for_dcp
from compat.checkpoint.sources.named import Located, Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.stores import Location
from compat.testing._verdict import failure, tolerance_of


def assert_same_checkpoint(
    a: Source, b: Source, *, atol: float = 0, rtol: float = 0, extra: bool = True, **reading_options: Any
) -> None:
    """Fail unless two checkpoints, legacy or native, hold the same weights, optimizer state and `extra`.

    Values must have the same bits, or be within `atol + rtol * abs(a)`. Integers, step counts and the optimizer's
    settings are always exact. `extra=False` leaves out the rest of the envelope. With `weights_only=True`, or with
    safetensors on either side, only weights are compared. The other reading options are those of `convert`.

    A checkpoint that cannot be read raises a `CheckpointError`.
    """
    __tracebackhide__ = True
    tolerance, sources = tolerance_of(atol, rtol), (located(a), located(b))
    first, second, reading = _read_both(*sources, Reading(**reading_options))
    for checkpoint in (first, second):
        with blaming(checkpoint.origin.files[0]):
            checkpoint.findings.run_checks()
    expected, actual = _trees(first, second, reading, extra)
    lines: list[str] = []
    for key in expected:
        lines += differences(expected[key], actual[key], key, tolerance=tolerance)
    for checkpoint in (first, second):
        check_storages(source_storages(checkpoint, unused_too=not reading.weights_only))

    name_a, name_b = (", ".join(map(str, source.paths)) for source in sources)
    if lines:
        advice = []
        if (first.optimizer is None) != (second.optimizer is None):
            advice.append("To compare the weights alone, pass weights_only=True.")
        elif all(text.startswith("extra.") for text in lines):
            advice.append("The weights and the optimizer state agree. To compare only those, pass extra=False.")
        raise failure(f"{name_b} differs from {name_a}:", lines, advice)
    if not any(True for _ in tensors_in([expected["model"], expected.get("optimizer")])):
        raise failure(f"{name_a} and {name_b} have no tensors to compare.", [])


def _read_both(a: Located, b: Located, reading: Reading) -> tuple[Checkpoint, Checkpoint, Reading]:
    """Both checkpoints, and the reading that gave them.

    Beside safetensors the optimizer state is of no use, so it need not be readable.
    """
    if not reading.weights_only:
        weights_only = replace(reading, weights_only=True)
        try:
            first, second = _read_pair(a, b, reading)
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                first, second = _read_pair(a, b, weights_only)
                if _has_safetensors(first, second):
                    return first, second, weights_only
            raise
        if not _has_safetensors(first, second):
            return first, second, reading
        reading = weights_only
    return *_read_pair(a, b, reading), reading


def _has_safetensors(*checkpoints: Checkpoint) -> bool:
    return any(checkpoint.origin.container.holds_only_weights for checkpoint in checkpoints)


def _read_pair(a: Located, b: Located, reading: Reading) -> tuple[Checkpoint, Checkpoint]:
    """Read both sides with one set of options.

    Those that pick or merge need not fit a converted side, where that is done already. They must fit the other.
    """
    as_converted = replace(reading.with_all_names(), key=None, optimizer_key=None, tensor_parallel=None, base=None)
    checkpoints, refusals = [], []
    for source, other in ((a, b), (b, a)):
        exclude = _path_inside(other, source)
        try:
            checkpoints.append(read(source, reading, exclude=exclude))
        except CheckpointError as refusal:
            refusals.append(refusal)
            if as_converted == reading or len(refusals) == 2:
                raise refusals[0] from None
            try:
                checkpoints.append(read(source, as_converted, exclude=exclude))
            except CheckpointError:
                raise refusal from None
            if not checkpoints[-1].origin.is_native:
                raise
    return checkpoints[0], checkpoints[1]


def _path_inside(inner: Located, outer: Located) -> Location | None:
    """The path of one side that lies in a folder of the other, and must not be read as a part of that."""
    for path, folder in itertools.product(inner.paths, outer.paths):
        if path.resolved().parent.is_within(folder.resolved()) and path != folder:
            return path
    return None


def _trees(
    first: Checkpoint, second: Checkpoint, reading: Reading, with_extra: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What is to be compared of each side, under the keys `model`, `optimizer` and `extra`."""
    if _has_safetensors(first, second):
        return {"model": first.weights}, {"model": second.weights}
    expected: dict[str, Any] = {"model": first.state_dict()}
    actual: dict[str, Any] = {"model": second.state_dict()}
    if reading.weights_only:
        return expected, actual
    if first.optimizer is not None and second.optimizer is not None:
        one, other = _named_like(first.optimizer, second.optimizer), _named_like(second.optimizer, first.optimizer)
        expected["optimizer"], actual["optimizer"] = comparable(_filled(one, other, first), _filled(other, one, second))
    else:
        expected["optimizer"] = "there" if first.optimizer else "absent"
        actual["optimizer"] = "there" if second.optimizer else "absent"
    if with_extra:
        expected["extra"], actual["extra"] = first.extra, second.extra
    return expected, actual


def _named_like(state: OptimizerState, other: OptimizerState) -> OptimizerState:
    """State by position under the other side's names, in their order, since that is how torch would pair it."""
    if state.names is None and len(state.entries) == len(other.entries):
        return replace(state, names=other.names)
    return state


def _filled(state: OptimizerState, other: OptimizerState, checkpoint: Checkpoint) -> OptimizerState:
    """Where only `other` has a setting or a parameter's state, add the one that changes nothing, as `dcp` gets it."""
    full = completed_for_dcp(replace(checkpoint, optimizer=replace(state, entries=[], names=[])))
    assert full is not None
    groups = list(state.groups)
    for index, (neutral, theirs) in enumerate(zip(full.groups, other.groups, strict=False)):
        added = {key: value for key, value in neutral.settings.items() if key in theirs.settings}
        groups[index] = groups[index]._replace(settings={**added, **groups[index].settings})
    entries = state.entries
    if state.names is not None and other.names is not None and set(state.names) <= checkpoint.weights.keys():
        has_state = {name for name, entry in zip(other.names, other.entries, strict=True) if entry}
        with contextlib.suppress(UnsupportedError):  # for this optimizer, any state differs from none
            full = completed_for_dcp(replace(checkpoint, optimizer=state)) or state
            triples = zip(state.names, state.entries, full.entries, strict=True)
            entries = [neutral if name in has_state else entry for name, entry, neutral in triples]
    return replace(state, groups=groups, entries=entries)
