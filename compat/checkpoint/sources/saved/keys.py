"""Choose among the models, optimizers and shard metadata of one file. Nothing is paired by guess."""

import re
from collections.abc import Collection

from compat.checkpoint.errors import AmbiguousError, MissingError, listing
from compat.checkpoint.layouts.fsdp import Layout, shard_size
from compat.checkpoint.options import option, value_of_option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Envelope, Weights, search_extra
from compat.checkpoint.sources.saved.plain_data import KeyPath, dotted
from compat.checkpoint.sources.saved.shard_signs import key_of_unit

_MOST_LISTED = 12


def normalised(key: str) -> str:
    """A key with dots, also if it was spelled with slashes or brackets."""
    return re.sub(r"[/\[]", ".", key).replace("]", "").strip(".") or "."


def matching(key: str, paths: Collection[KeyPath]) -> list[KeyPath]:
    """The path that `key` spells, with dots, slashes or brackets, or else the paths below it."""
    exact = [path for path in paths if dotted(path) == (key or ".")]
    key = normalised(key)
    exact = exact or [path for path in paths if dotted(path) == key]
    return exact or [path for path in paths if dotted(path).startswith(f"{key}.")]


def model_paths(envelope: Envelope) -> list[KeyPath]:
    """The paths of the state dicts that surely are models, or else of all dicts of tensors."""
    return [path for path, weights in envelope.weights.items() if weights.is_certain] or list(envelope.weights)


def has_optimizer(envelope: Envelope, key: str | None) -> bool:
    return bool(envelope.optimizers if key is None else matching(key, envelope.optimizers))


def choose_weights(envelope: Envelope, key: str | None) -> KeyPath:
    """The path of the model: the one that `key` picks, the trainer's, or the only one."""
    if key is not None:
        _search_extra_for(key, envelope.weights, envelope)
        return _one(matching(key, envelope.weights), list(envelope.weights), envelope, "model", option("key"), key)
    if envelope.trainer is not None and envelope.trainer.weights_at in envelope.weights:
        return envelope.trainer.weights_at
    return _one(model_paths(envelope), [], envelope, "model", option("key"), None)


def _search_extra_for(key: str, known: Collection[KeyPath], envelope: Envelope) -> None:
    if not matching(key, known):
        search_extra(envelope)


def choose_optimizer(envelope: Envelope, key: str | None, weights_at: KeyPath | None) -> KeyPath | None:
    """The optimizer of the chosen model. `weights_at` is that model, if it is in the same file."""
    if key is not None:
        _search_extra_for(key, envelope.optimizers, envelope)
    paths = list(envelope.optimizers)
    if key is not None:
        return _one(matching(key, paths), paths, envelope, "optimizer", option("optimizer_key"), key)
    paths = [path for path in paths if not envelope.is_in_native_extra(path)]
    rivals = _rivals(envelope, weights_at)
    is_the_trainers = envelope.trainer is not None and envelope.trainer.weights_at == weights_at
    if weights_at is not None and rivals and not is_the_trainers:
        # What stands with one model in a branch of its own is that model's.
        depth = 1 + max(_shared_depth(weights_at, rival) for rival in rivals)
        in_its_branch = [path for path in paths if _shared_depth(path, weights_at) >= depth]
        if len(in_its_branch) == 1:
            return in_its_branch[0]
        if paths and not in_its_branch:
            raise _several(paths, envelope, "holds several models, and does not say whose optimizer is whose")
        paths = in_its_branch
    if len(paths) > 1:
        raise _several(paths, envelope, f"holds {len(paths)} optimizers")
    return paths[0] if paths else None


def choose_layout(envelope: Envelope, weights: Weights, weights_at: KeyPath) -> KeyPath | None:
    """The metadata that describes these keys. Two models can have the same keys, so place and name decide next."""
    paths = [path for path, layout in envelope.layouts.items() if _describes(layout, weights)]
    if not paths and len(envelope.layouts) == 1 and len(model_paths(envelope)) <= 1:
        return next(iter(envelope.layouts))
    paths = _closest(paths, weights_at, envelope)
    if _differ(envelope, paths):
        paths = [path for path in paths if _sizes_fit(envelope.layouts[path], weights)] or paths
    if _differ(envelope, paths):
        cause = f"holds several sets of shard metadata that fit these weights: {listing(map(dotted, paths))}"
        raise AmbiguousError(cause, file=envelope.path, advice=f"Pass {option('model')}, which then decides.")
    return paths[0] if paths else None


def _closest(paths: list[KeyPath], weights_at: KeyPath, envelope: Envelope) -> list[KeyPath]:
    """The paths that are closest to the weights, and no closer to another model."""
    if weights_at in envelope.weights and not _is_average(weights_at):
        for rival in _rivals(envelope, weights_at):
            paths = [path for path in paths if _closeness(path, weights_at) >= _closeness(path, rival)]
    best = max((_closeness(path, weights_at) for path in paths), default=None)
    return [path for path in paths if _closeness(path, weights_at) == best]


def _rivals(envelope: Envelope, weights_at: KeyPath | None) -> list[KeyPath]:
    """The file's other models. An average of the weights has no optimizer or metadata of its own."""
    return [path for path in model_paths(envelope) if path != weights_at and not _is_average(path)]


def _is_average(path: KeyPath) -> bool:
    return bool(assumptions.AVERAGED_MODEL.search(dotted(path)))


def _differ(envelope: Envelope, paths: list[KeyPath]) -> bool:
    """A script may have gathered every rank's metadata, and those differ only in the padding."""
    return len({envelope.layouts[path].without_padding() for path in paths}) > 1


def _describes(layout: Layout, weights: Weights) -> bool:
    """Whether the weights have every unit of the layout: flat, or as its whole members."""
    for unit in layout.units:
        is_flat = key_of_unit(unit.key, weights) in weights.tensors
        if not is_flat and not all(member.name in weights.tensors for member in unit.members):
            return False
    return True


def _sizes_fit(layout: Layout, weights: Weights) -> bool:
    """Whether rank 0's shards are a whole fraction of the units, give or take the padding."""
    held = [(weights.tensors.get(key_of_unit(unit.key, weights)), unit.numel) for unit in layout.units]
    sizes = [(tensor.numel, numel) for tensor, numel in held if tensor is not None and 0 < tensor.numel != numel]
    ranks = max((-(-numel // size) for size, numel in sizes), default=1)  # rounded up
    return all(shard_size(numel, ranks) == size for size, numel in sizes)


def _closeness(first: KeyPath, second: KeyPath) -> tuple[int, int]:
    """How much two paths have in common: first their leading keys, and then their words."""
    return _shared_depth(first, second), _shared_words(first, second)


def _shared_depth(first: KeyPath, second: KeyPath) -> int:
    unequal = (depth for depth, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _shared_words(first: KeyPath, second: KeyPath) -> int:
    a, b = (set(re.findall(r"[a-z]+|[0-9]+", dotted(path).lower())) for path in (first, second))
    return len(a & b)


def _one(
    paths: list[KeyPath], available: list[KeyPath], envelope: Envelope, what: str, flag: str, key: str | None
) -> KeyPath:
    """The only one of the paths. Otherwise a refusal that lists what `flag` can pick."""
    if len(paths) == 1:
        return paths[0]
    if paths:
        raise _choice(f"holds {len(paths)} {what}s", paths, envelope, f"Pick one with {flag}.")
    raise MissingError(
        f"has no {what} at {key!r}" + (". It has these:" if available else ""),
        file=envelope.path,
        details=map(spelled, available),
        most_shown=_MOST_LISTED,
        advice=f"Pass {flag} with one of them." if available else f"Leave out {flag}, or name the file that has it.",
    )


def spelled(path: KeyPath) -> str:
    """A path as the value of the option that picks it."""
    key = dotted(path)
    return value_of_option(f".{key}" if key.startswith("-") else key)  # not like a flag; `matching` drops the dot


def _several(paths: list[KeyPath], envelope: Envelope, cause: str) -> AmbiguousError:
    return _choice(
        cause, paths, envelope, f"Pick one with {option('optimizer_key')}, or pass {option('weights_only')}."
    )


def _choice(cause: str, paths: list[KeyPath], envelope: Envelope, advice: str) -> AmbiguousError:
    if len(paths) <= _MOST_LISTED:
        return AmbiguousError(f"{cause}: {listing(map(spelled, paths), None)}", file=envelope.path, advice=advice)
    details = map(spelled, paths)
    return AmbiguousError(f"{cause}:", file=envelope.path, details=details, most_shown=_MOST_LISTED, advice=advice)
