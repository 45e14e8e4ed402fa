"""Name the state of `gather_full_optim_state_dict()`, whose ids follow the wrappers."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from compat.checkpoint.contents.advice import ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.errors import AmbiguousError, DamagedError, MismatchError, blaming, listing
from compat.checkpoint.layouts.fsdp import Layout, Member
from compat.checkpoint.layouts.gathered import gathered_entries
from compat.checkpoint.layouts.optimizer import Entry, settings, state_shape
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.fsdp import wrapping
from compat.checkpoint.sources.schemes.fsdp.optimizer import in_plain_order
from compat.checkpoint.sources.schemes.matching import Undecided, only_pairing
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import is_constant, same_value, view_of
from compat.checkpoint.tensors.lazy import LazyTensor, Span

Shapes = tuple[tuple[int, ...] | None, ...]


def name_gathered(
    checkpoint: Checkpoint, saved: SavedOptimizer, file: Location, layout: Layout | None, wrappers: list[str]
) -> OptimizerState:
    """Give each id its parameter's name, and put the state into the plain model's order.

    In this module, a share is the parameters of one wrapper, and an id's label is the number of its wrapper.
    """
    wrapper_of = saved.wrapper_of or {}
    with blaming(file):
        entries = gathered_entries({**saved.plain, "param_id_map": wrapper_of}, same_value)
    _refuse_shared_buffer(entries, file)
    labels = [wrapper_of[index] for index in sorted(wrapper_of)]
    shares = _only_shares(checkpoint, entries, labels, layout, wrappers, file)
    shares = _refiled(checkpoint, shares, labels, file)

    members = [member for share in shares for member in share]
    state = {member.name: _reshaped(entry, member) for member, entry in zip(members, entries, strict=True)}
    listed = [set(group) for group in checkpoint.model.groups or ()] if checkpoint.model else []
    if len(listed) == 1 and all(name in listed[0] for name, entry in state.items() if entry):
        state = {name: entry for name, entry in state.items() if name in listed[0]}  # the script left frozen ones out
    if expert_ids := saved.surplus.get("uncollected_local_ids"):
        experts = [member.name for member, label in zip(members, labels, strict=True) if label in expert_ids]
        checkpoint.findings.notice(
            f"The file holds only rank 0's experts, and the other ranks' are in none of it: {listing(experts, None)}."
        )
    ordered = in_plain_order(checkpoint, list(state))
    group = Group(settings(saved.plain["param_groups"][0]), len(ordered))
    return OptimizerState([group], [state[name] for name in ordered], ordered)


def _only_shares(
    checkpoint: Checkpoint,
    entries: list[Entry],
    labels: list,
    layout: Layout | None,
    wrappers: list[str],
    file: Location,
) -> list[list[Member]]:
    """The one way to divide the parameters among wrappers that fits the state, or a refusal."""
    try:
        shares = _shares(checkpoint, [state_shape(entry) for entry in entries], labels, layout, wrappers)
    except Undecided:
        cause = "the gathered optimizer state fits the parameters in more than one way"
        advice = ask_for_model(checkpoint) if checkpoint.model is None or wrappers else _ask_for_the_wrapping()
        raise AmbiguousError(cause, file=file, advice=advice) from None
    if shares is None:
        cause = "the gathered optimizer state does not fit the parameters of these weights"
        raise MismatchError(cause, file=file, advice=f"Check that it is this model's. {ask_for_model(checkpoint)}")
    return shares


def _fits(shape: tuple[int, ...] | None, member: Member) -> bool:
    return shape is None or shape == member.shape


def _all_fit(shapes: Shapes, share: list[Member]) -> bool:
    if len(share) == 1 and shapes == ((share[0].numel,),):  # an unflattened wrapper's state stays 1-D
        return True
    return len(shapes) == len(share) and all(map(_fits, shapes, share))


def _shares(
    checkpoint: Checkpoint,
    shapes: list[tuple[int, ...] | None],
    labels: list,
    layout: Layout | None,
    wrappers: list[str],
) -> list[list[Member]] | None:
    """Each wrapper's parameters, in the order of the ids."""
    if layout is not None and layout.units:
        shares = []
        for wrapper in layout.wrappers:
            shares.append([member for unit in wrapper.units for member in unit.members])
        return _checked([share for share in shares if share], shapes)
    candidates = parameters.candidates(checkpoint)
    if not wrappers:
        return _shares_of_any_wrapping(candidates, shapes, labels)
    paired = _shares_of_wrappers(candidates, shapes, wrappers, has_model=checkpoint.model is not None)
    return paired if paired is not None and _agree_with_labels(paired, labels) else None


def _shares_of_any_wrapping(
    candidates: list[parameters.Candidate], shapes: list[tuple[int, ...] | None], labels: list
) -> list[list[Member]] | None:
    """The shares where the files do not show the wrappers, so that every way to wrap the model is tried."""
    shapes_by_wrapper = []
    for _, pairs in itertools.groupby(zip(labels, shapes, strict=True), key=lambda pair: pair[0]):
        shapes_by_wrapper.append(tuple(shape for _, shape in pairs))

    def possibilities() -> Iterator[list[list[Member]]]:
        for reading in parameters.readings(candidates):
            members = [candidate.member for candidate in parameters.once_each(reading)]
            yield from wrapping.possible_wrappings(members, shapes_by_wrapper, _all_fit)

    return wrapping.only(possibilities())


class _Wrapped(NamedTuple):
    """A tensor that may be a parameter, in its wrapper."""

    candidate: parameters.Candidate
    wrapper: int
    is_alone: bool  # in that wrapper


def _shares_of_wrappers(
    candidates: list[parameters.Candidate], shapes: list[tuple[int, ...] | None], wrappers: list[str], has_model: bool
) -> list[list[Member]] | None:
    """The shares where the files show the wrappers, and may leave in doubt which tensors are parameters."""
    items = []
    for number, of_wrapper in enumerate(wrapping.by_wrapper(candidates, wrappers).values()):
        distinct = parameters.once_each(of_wrapper)
        items += [_Wrapped(candidate, number, len(distinct) == 1) for candidate in distinct]

    def fits(shape: tuple[int, ...] | None, item: _Wrapped) -> bool:
        member = item.candidate.member
        return _fits(shape, member) or (item.is_alone and shape == (member.numel,))

    paired = only_pairing([shapes], items, fits, parameters.certain([item.candidate for item in items]))
    if paired is None and not has_model:
        paired = only_pairing([shapes], items, fits)
    if paired is None:
        return None
    shares: dict[int, list[Member]] = {}
    for item in paired:
        shares.setdefault(item.wrapper, []).append(item.candidate.member)
    return list(shares.values())


def _agree_with_labels(shares: list[list[Member]], labels: list) -> bool:
    """Whether `param_id_map` groups the ids as the shares do."""
    share_of = [index for index, share in enumerate(shares) for _ in share]
    pairs = {(label, index) for label, index in zip(labels, share_of, strict=True) if label is not None}
    return len(pairs) == len({label for label, _ in pairs}) == len({index for _, index in pairs})


def _checked(shares: list[list[Member]], shapes: list[tuple[int, ...] | None]) -> list[list[Member]] | None:
    """The shares if the state's shapes fit them, and otherwise None."""
    remaining = iter(shapes)
    fit = all(_all_fit(tuple(itertools.islice(remaining, len(share))), share) for share in shares)
    return shares if fit and len(shapes) == sum(map(len, shares)) else None


def _refiled(checkpoint: Checkpoint, shares: list[list[Member]], labels: list, file: Location) -> list[list[Member]]:
    """If a script left a frozen wrapper out of the optimizer, fairscale files later state one wrapper too early."""
    starts = [0, *itertools.accumulate(map(len, shares))][:-1]
    has_state = [labels[start] is not None for start in starts]
    count = sum(has_state)
    if count in (0, len(shares)) or not all(has_state[:count]):
        return shares
    if (decided := _refiled_by_model(checkpoint, shares, count)) is not None:
        return decided
    sizes = [sum(member.numel for member in share) for share in shares]
    if not any(_may_shard_alike(sizes[count - 1], size) for size in sizes[count:]):
        return shares
    raise AmbiguousError(
        f"has no optimizer state for the last wrapper, around {shares[-1][0].name}. Either that one was not trained, "
        "or an earlier one was frozen and fairscale filed the state under the wrong wrappers",
        file=file,
        advice=f"Pass {option('model')}, with the same parameters frozen as in the saving run. {or_weights_only()}",
    )


def _refiled_by_model(checkpoint: Checkpoint, shares: list[list[Member]], count: int) -> list[list[Member]] | None:
    """The shares with the `count` trained ones first, or None if the model does not show which those are."""
    model = checkpoint.model
    if model is None or not all(member.name in model.parameters for share in shares for member in share):
        return None
    listed = model.parameters if model.groups is None else itertools.chain(*model.groups)
    stepped = {name for name in listed if model.parameters[name].trainable}
    trained = [share for share in shares if not stepped.isdisjoint(member.name for member in share)]
    if trained[:count] == shares[:count] and (len(trained) == count or model.groups is not None):
        return shares
    refiled = trained + [share for share in shares if stepped.isdisjoint(member.name for member in share)]
    if len(trained) != count or list(map(_shapes, refiled)) != list(map(_shapes, shares)):
        return None
    checkpoint.findings.notice("fairscale filed optimizer state under a frozen wrapper; it is moved back.")
    return refiled


def _shapes(share: list[Member]) -> list[tuple[int, ...]]:
    return [member.shape for member in share]


def _may_shard_alike(first: int, second: int) -> bool:
    """Shards have one length if the units differ by less than the number of ranks, which is not recorded."""
    return abs(first - second) < min(max(8, math.isqrt(min(first, second))), 4096)


def _reshaped(entry: Entry, member: Member) -> Entry:
    """Give flat state the shape of its parameter."""

    def is_flat(value: object) -> bool:
        return isinstance(value, LazyTensor) and value.shape == (member.numel,)

    return {key: Span(v, member.shape) if key != "step" and is_flat(v) else v for key, v in entry.items()}


def _refuse_shared_buffer(entries: list[Entry], file: Location) -> None:
    """On a CPU, fairscale gathers all of a wrapper's moments into one buffer, and only the last survives."""
    for entry in entries:
        first, second = entry.get("exp_avg"), entry.get("exp_avg_sq")
        if isinstance(first, LazyTensor) and isinstance(second, LazyTensor) and first.numel > 1:
            start = Span(first, [min(first.numel, 64)]), Span(second, [min(second.numel, 64)])
            if (view_of(first) == view_of(second) or same_value(*start)) and not is_constant(start[0]):
                cause = "exp_avg holds the values of exp_avg_sq: fairscale overwrites it when it gathers on a CPU"
                raise DamagedError(cause, file=file, advice=f"Convert the run's per-rank files. {or_weights_only()}")
            return


def _ask_for_the_wrapping() -> str:
    return (
        "The files do not record the wrapping. Add a file with the wrapped model's local_metadata_dict(), or save its "
        f"state_dict() without copying it. {or_weights_only()}"
    )
