"""Which wrapper owned which parameters, where no metadata says so."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Member, Unit, Wrapper, shard_size
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import module_order
from compat.checkpoint.sources.schemes.matching import SEARCH_STEPS, Undecided
from compat.checkpoint.sources.schemes.parameters import Candidate, once_each

T = TypeVar("T")
Sign = TypeVar("Sign", bound=Hashable)

SAME_MODEL = "Pass the model exactly as the saving run built it, without its wrappers."


def by_wrapper(candidates: Iterable[Candidate], paths: Sequence[str]) -> dict[str, list[Candidate]]:
    """A parameter belongs to the innermost wrapper around it. Those outside all wrappers are left out."""
    owned: dict[str, list[Candidate]] = {path: [] for path in paths}
    for candidate in candidates:
        path = names.parent(candidate.member.name)
        while path and path not in owned:
            path = names.parent(path)
        owned.get(path, []).append(candidate)
    return owned


def layout_from_model(weights: Weights, model: PlainModel, world_size: int) -> Layout:
    """Work out the shard metadata from the model.

    A flat key shows a wrapper, and a parameter that has its own key was not flattened.
    """
    _require_same_modules(weights, model)
    flat_keys: dict[str, list[str]] = {}
    for key in filter(names.is_flat_key, weights.tensors):
        flat_keys.setdefault(names.parent(key), []).append(key)
    candidates = [
        Candidate(Member(name, parameter.shape), parameter.owner) for name, parameter in model.parameters.items()
    ]
    flattened = by_wrapper((c for c in candidates if c.member.name not in weights.tensors), list(flat_keys))
    wrappers = []
    for path, keys in flat_keys.items():
        first = {candidate.owner: candidate.member for candidate in once_each(flattened[path])}
        if not first:
            raise MismatchError(f"has {keys[0]}, and the model has no parameters there", advice=SAME_MODEL)
        sizes = [weights.tensors[key].numel for key in keys]
        shares = _flat_groups(list(first.values()), sizes, world_size, model, keys)
        ties = [(first[c.owner].name, c.member.name) for c in flattened[path] if first[c.owner] != c.member]
        wrappers.append(Wrapper(path, tuple(map(Unit, keys, map(tuple, shares))), tuple(ties)))
    # A tie without flattening is stored under both names. It is found as it is with metadata: by its values.
    unflattened = once_each([c for c in candidates if c.member.name in weights.tensors])
    wrappers.append(Wrapper("", tuple(Unit(c.member.name, (c.member,)) for c in unflattened)))
    return Layout(tuple(wrappers), tuple(model.buffers))


def _require_same_modules(weights: Weights, model: PlainModel) -> None:
    """Layers of one size, defined in another order, would get each other's values."""
    saved = module_order(weights)
    holders = list(dict.fromkeys(map(names.parent, model.owners)))
    if saved is None:
        return
    held = set(holders)
    for theirs, ours in itertools.zip_longest((module for module in saved if module in held), holders):
        if theirs != ours:
            problem = f"it has {theirs} where the model has {ours}" if ours in saved else f"it has no module {ours}"
            raise MismatchError(f"was saved from another model: {problem}", advice=SAME_MODEL)


def _flat_groups(
    members: list[Member], sizes: list[int], world_size: int, model: PlainModel, keys: list[str]
) -> list[list[Member]]:
    """Several flat tensors in one wrapper hold lists that the user chose."""
    if len(sizes) == 1:
        return [members]

    def fit(shares: list[list[Member]]) -> bool:
        return [shard_size(sum(m.numel for m in share), world_size) for share in shares] == sizes

    listed = []
    for group in map(set, model.groups or ()):
        if share := [member for member in members if member.name in group]:
            listed.append(share)
    if sum(map(len, listed)) == len(members) and fit(listed):
        return listed
    fitting = []
    if len(sizes) ** len(members) <= SEARCH_STEPS:
        for choice in itertools.product(range(len(sizes)), repeat=len(members)):
            shares: list[list[Member]] = [[] for _ in sizes]
            for member, number in zip(members, choice, strict=True):
                shares[number].append(member)
            if fit(shares):
                fitting.append(shares)
    if len(fitting) != 1:
        raise AmbiguousError(
            f"nothing says which parameters are in which of {listing(keys)}",
            advice=f"Let {option('model')} return (model, optimizer), with one group for each flat tensor, in their "
            f"order.",
        )
    return fitting[0]


def possible_wrappings(
    members: Sequence[Member], signs: Sequence[Sign], fits: Callable[[Sign, list[Member]], bool], root: bool = True
) -> Iterator[list[list[Member]]]:
    """The ways to wrap modules so that all parameters are owned, and wrapper k fits `signs[k]`. Parents come first."""
    modules = _module_extents(members, root)
    # Repeated layers make the search exponential, unless it knows how many of them it still needs.
    whole = {}  # for each sign, the modules that fit it if they have no wrapper inside
    for sign in set(signs):
        whole[sign] = [at for at, (start, stop) in enumerate(modules) if fits(sign, list(members[start:stop]))]
    repeated = {sign for sign, count in Counter(signs).items() if 1 < count <= len(whole[sign])}
    steps = itertools.count()

    def search(count: int, before: int, free: frozenset[int]) -> Iterator[list[list[Member]]]:
        """The ways to give the `free` parameters to the first `count` wrappers, around modules below `before`."""
        if count == 0:
            yield from [] if free else [[]]
            return
        sign = signs[count - 1]
        needed = signs[: count - 1].count(sign)
        lowest = whole[sign][needed - 1] + 1 if sign in repeated and needed else count - 1
        for module in range(before - 1, lowest - 1, -1):
            if next(steps) > SEARCH_STEPS:
                raise Undecided
            in_module = [position for position in range(*modules[module]) if position in free]
            if in_module and fits(sign, share := [members[position] for position in in_module]):
                yield from ([*rest, share] for rest in search(count - 1, module, free.difference(in_module)))

    return search(len(signs), len(modules), frozenset(range(len(members))))


def _module_extents(members: Sequence[Member], root: bool) -> list[tuple[int, int]]:
    """The start and stop of each module's parameters, parents first."""
    extents: dict[str, tuple[int, int]] = {}
    for position, member in enumerate(members):
        parts = member.name.split(".")
        for module in (".".join(parts[:depth]) for depth in range(0 if root else 1, len(parts))):
            extents[module] = (extents.get(module, (position,))[0], position + 1)
    return sorted(set(extents.values()), key=lambda extent: (extent[0], -extent[1]))


def only(possibilities: Iterable[T], key: Callable[[T], object] = lambda possibility: possibility) -> T | None:
    """The one possibility, if there is any. Raises `Undecided` if they are not all the same."""
    first = None
    for possibility in possibilities:
        if first is not None and key(possibility) != key(first):
            raise Undecided
        first = possibility if first is None else first
    return first
