"""`--include`, `--exclude` and `--rename`: choose tensors by their names, and give them others."""

import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, listing
from compat.checkpoint.options import option
from compat.checkpoint.transforms.carry import Change, carried

_PIPE = re.compile(r"(?P<outer>.*\.)?partitions\.[0-9]+\.")


def choose(checkpoint: Checkpoint, include: Sequence[str], exclude: Sequence[str]) -> Checkpoint:
    """Keep the tensors that match a glob of `include`, or all if it is empty, and none that match one of `exclude`."""
    names = [*checkpoint.weights, *checkpoint.module_state]
    kept = _matching(include, names, option("include")) if include else set(names)
    kept -= _matching(exclude, names, option("exclude"))
    if kept.isdisjoint(checkpoint.weights):
        raise MissingError(
            f"has no tensor that {option('include')} and {option('exclude')} leave", advice="Widen the patterns."
        )
    return without(checkpoint, set(names) - kept, "not chosen")


def without(checkpoint: Checkpoint, names: Collection[str], why: str) -> Checkpoint:
    """The checkpoint without some tensors, which the report then lists."""
    dropped = [name for name in (*checkpoint.weights, *checkpoint.module_state) if name in names]
    if not dropped:
        return checkpoint
    checkpoint.findings.drop(listing(dropped, None), why, in_any_envelope=True)
    return carried(checkpoint, Change(names=lambda name: [] if name in names else [name]))


def rename(checkpoint: Checkpoint, rules: Mapping[str, str]) -> Checkpoint:
    """`rules` replace a regular expression at the start of a name. The first that matches counts."""
    names = [*checkpoint.weights, *checkpoint.module_state]
    used = set()
    for name in (*names, *checkpoint.origin.names_in_base):
        used.add(next((pattern for pattern in rules if re.match(pattern, name)), None))
    for pattern in rules:
        if pattern not in used:
            is_shadowed = any(re.match(pattern, name) for name in names)
            raise _no_match(option("rename"), pattern, names, " that an earlier pattern leaves" if is_shadowed else "")
    for name in names:
        if not new_name(name, rules):
            raise MismatchError(
                f"would have no name left for {name}", advice=f"Correct the patterns of {option('rename')}."
            )
    return renamed(checkpoint, lambda name: new_name(name, rules))


def renamed(checkpoint: Checkpoint, name_for: Callable[[str], str]) -> Checkpoint:
    """The checkpoint with the name that `name_for` gives each tensor."""
    return carried(checkpoint, Change(names=lambda name: [name_for(name)]))


def new_name(name: str, rules: Mapping[str, str]) -> str:
    """What the first matching rule of `--rename` makes of a name."""
    for pattern, text in rules.items():
        if match := re.match(pattern, name):
            return match.expand(text) + name[match.end() :]
    return name


def notice_pipe(checkpoint: Checkpoint) -> None:
    """Pipe puts its partitions into the names, and the plain model has none."""
    matches = list(filter(None, map(_PIPE.match, checkpoint.weights)))
    model_has_them = checkpoint.model is not None and any(map(_PIPE.match, checkpoint.model.order))
    if matches and not model_has_them:
        is_nested = any(match["outer"] for match in matches)
        rule = {r"(.*\.)?partitions\.[0-9]+\.": r"\1"} if is_nested else {r"partitions\.[0-9]+\.": ""}
        checkpoint.findings.notice(
            "The names have the partitions of fairscale's Pipe in them. "
            f"For the plain model, pass {option('rename', rule)}."
        )


def _matching(patterns: Sequence[str], names: list[str], flag: str) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise _no_match(flag, pattern, names)
        matched.update(matches)
    return matched


def _no_match(flag: str, pattern: str, names: list[str], which: str = "") -> CheckpointError:
    return MissingError(
        f"has no name{which} that matches {pattern!r}, a pattern of {flag}. Its names are:",
        details=names,
        most_shown=6,
        advice="Correct the pattern, or leave it out.",
    )
