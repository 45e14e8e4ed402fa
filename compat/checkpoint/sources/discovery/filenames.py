"""What file names tell. No fairscale file records its rank, so names are the only source of the order."""

import enum
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compat.checkpoint import assumptions
from compat.checkpoint.errors import AmbiguousError, listing
from compat.checkpoint.stores import Location


class Role(enum.Enum):
    RANK = enum.auto()
    PART = enum.auto()  # of tensor parallelism
    TOTAL = enum.auto()  # as in 2-of-4
    NODE = enum.auto()
    STEP = enum.auto()  # or anything else that tells checkpoints apart
    UNLABELLED = enum.auto()


_LABELS = (
    (Role.PART, assumptions.PART_LABEL),
    (Role.RANK, assumptions.RANK_LABEL),
    (Role.TOTAL, assumptions.TOTAL_LABEL),
    (Role.NODE, assumptions.NODE_LABEL),
    (Role.STEP, assumptions.STEP_LABEL),
)


@dataclass(frozen=True)
class Name:
    """A path, cut at its numbers."""

    path: Location
    template: tuple[str, ...]
    numbers: tuple[int, ...]
    roles: tuple[Role, ...]
    plainly_labelled: frozenset[int]  # the positions that are a rank or a part even if no other file shows it


def without_label(text: str, role: Role) -> str:
    """The text before a number, less the words that say what the number counts."""
    label = dict(_LABELS).get(role)
    match = None if label is None else label.search(text.lower())
    if match is None:
        return text
    return text[: match.start() + 1] if match[0].startswith("/") else text[: match.start()]


def parse_name(path: Location) -> Name:
    folder, file = os.path.split(path.absolute().path)
    pieces = re.split(r"([0-9]+)", os.path.join(folder, file.casefold()))
    texts, numbers = tuple(pieces[::2]), tuple(map(int, pieces[1::2]))
    roles = [next((role for role, p in _LABELS if p.search(text.lower())), Role.UNLABELLED) for text in texts[:-1]]
    for position in range(len(roles) - 1):
        if roles[position] is Role.UNLABELLED and texts[position + 1].strip("-_ ") == "of":
            roles[position] = Role.RANK
    in_folders = len(re.findall(r"[0-9]+", folder))
    if assumptions.PART_FOLDER.fullmatch(os.path.basename(folder)):
        roles[in_folders:] = [Role.RANK if role is Role.PART else role for role in roles[in_folders:]]
    plain = {
        p for p in range(in_folders, len(roles)) if assumptions.PLAIN_LABEL.search(texts[p]) or "-of-" in texts[p + 1]
    }
    plain |= {in_folders - 1} if assumptions.PLAIN_FOLDER.fullmatch(os.path.basename(folder)) else set()
    return Name(path, texts, numbers, tuple(roles), frozenset(plain))


def is_named_as_a_part(path: Location) -> bool:
    """Whether a name says so plainly, as `tp2` does not."""
    return any(assumptions.PLAIN_PART_LABEL.search(text.lower()) for text in parse_name(path).template[:-1])


def group_by_series(paths: Iterable[Location]) -> list[list[Name]]:
    """Group the files whose paths differ only in their numbers."""
    by_template = defaultdict(list)
    for name in map(parse_name, paths):
        by_template[name.template].append(name)
    return [sorted(series, key=lambda name: name.numbers) for _, series in sorted(by_template.items())]


class Identity(NamedTuple):
    """The words and numbers of a name that say which checkpoint it is, and not what the file holds."""

    words: frozenset[str]
    numbers: tuple[int, ...]
    settings: tuple[int, ...]  # labelled like a rank or a part, and neither, as in lora_r16-shard0.pt

    def _has_other_settings(self, other: "Identity") -> bool:
        return bool(self.settings and other.settings) and self.settings != other.settings

    def _spells(self, other: "Identity") -> bool:
        """Whether each of the other's words is among these, as `gen` or `G` stands for `generator`."""
        return all(any(own.startswith(word) or word.startswith(own) for own in self.words) for word in other.words)

    def matches(self, other: "Identity") -> bool:
        has_same_numbers = self.numbers == other.numbers and not self._has_other_settings(other)
        return has_same_numbers and self._spells(other) and other._spells(self)

    def contradicts(self, other: "Identity") -> bool:
        if (self.numbers and other.numbers and self.numbers != other.numbers) or self._has_other_settings(other):
            return True
        return not (self._spells(other) or other._spells(self)) or "best" in self.words ^ other.words


@dataclass
class FileSet:
    """The files of one save that hold the same kind of thing: one file, or one per rank and part."""

    names: list[Name]
    rank_at: int | None = None
    part_at: int | None = None
    in_given_order: bool = False  # the user listed them, and the names have no ranks

    @property
    def paths(self) -> list[Location]:
        return [name.path for name in self.names]

    @cached_property
    def _positions(self) -> dict[Name, int]:
        return {name: position for position, name in enumerate(self.names)}

    def rank(self, name: Name) -> int:
        if self.in_given_order:
            return self._positions[name]
        return 0 if self.rank_at is None else name.numbers[self.rank_at]

    def part(self, name: Name) -> int:
        return 0 if self.part_at is None else name.numbers[self.part_at]

    @property
    def is_named_as_parts(self) -> bool:
        """Whether the names say so plainly, as `tp2` does not."""
        text = "" if self.part_at is None else self.names[0].template[self.part_at]
        return bool(assumptions.PLAIN_PART_LABEL.search(text.lower()))

    @property
    def is_named_as_ranks(self) -> bool:
        """Whether the names say so plainly, as `r2` does not."""
        return self.rank_at in self.names[0].plainly_labelled

    def total(self, position: int | None) -> int | None:
        """How many ranks or parts the names promise."""
        name = self.names[0]
        if position is None or position + 1 == len(name.numbers) or name.template[position + 1].strip("-_ ") != "of":
            return None
        return name.numbers[position + 1]

    def identity(self, other: "FileSet") -> Identity:
        """What the path says about this set, below the folder that it shares with `other`."""
        folders = [path.absolute().parent.path for path in (*self.paths, *other.paths)]
        return self.identity_below(os.path.commonpath(folders).replace(os.sep, "/"))  # as a URL has it

    def identity_below(self, shared: str) -> Identity:
        name, of_one_file = self.names[0], (self.rank_at, *varying(self.names))
        words = re.findall(
            r"[^\W\d_]+",
            re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name.path.absolute().path.relative_to(shared))).casefold(),
        )
        first = len(re.findall(r"[0-9]+", shared))
        counting = (self.part_at, *of_one_file)
        fixed = [position for position in range(first, len(name.numbers)) if position not in counting]
        return Identity(
            frozenset(word for word in words if not assumptions.ROLE_WORD.fullmatch(word)),
            numbers=tuple(name.numbers[p] for p in fixed if name.roles[p] in (Role.STEP, Role.UNLABELLED)),
            settings=tuple(name.numbers[p] for p in fixed if name.roles[p] in (Role.RANK, Role.PART)),
        )

    def is_named_like(self, other: "FileSet", role: str = "") -> bool:
        """`role` is a part of this set's name that is known to say what its files hold."""
        own, theirs = self.identity(other), other.identity(self)
        return own._replace(words=own.words - (set(role.casefold().split("_")) - theirs.words)).matches(theirs)

    def __str__(self) -> str:
        more = len(self.names) - 1
        return f"{self.names[0].path}" + (f" (with {more} more file{'s' if more > 1 else ''})" if more else "")


def varying(series: list[Name]) -> list[int]:
    return [p for p in range(len(series[0].numbers)) if len({name.numbers[p] for name in series}) > 1]


def labelled(series: list[Name], role: Role) -> int | None:
    """The position of the number that is called a rank, or a part."""
    name, changing = series[0], varying(series)
    positions = [p for p, found in enumerate(name.roles) if found is role]
    return next(
        reversed([p for p in positions if p in changing] or [p for p in positions if p in name.plainly_labelled]), None
    )


def unlabelled_rank(series: list[Name]) -> int | None:
    """The position of the bare number that counts like a rank, or else of the node's, for one rank on each."""
    changing, roles = varying(series), series[0].roles
    bare = [p for p in changing if roles[p] is Role.UNLABELLED] or [p for p in changing if roles[p] is Role.NODE]
    values = {p: {name.numbers[p] for name in series} for p in bare}
    dense = [p for p, seen in values.items() if max(seen) <= 2 * len(seen)]
    dense = [p for p in dense if 0 in values[p]] or dense
    if len(dense) > 1 and values[dense[-1]] == values[dense[-2]] and len(series) > len(values[dense[-1]]):
        raise AmbiguousError(
            f"either of two numbers could be the rank in {listing(name.path.name for name in series)}",
            file=series[0].path.parent,
            advice="Move each checkpoint's files to a folder of their own, or put the word rank before that number.",
        )
    return dense[-1] if dense else None


def split_series(series: list[Name], rank_at: int | None) -> list[FileSet]:
    part_at = labelled(series, Role.PART)
    part_at = None if part_at == rank_at else part_at
    same_save = {rank_at, part_at}
    if rank_at is not None:
        same_save |= {position for position in varying(series) if _follows_rank(series, position, rank_at)}
    sets = defaultdict(list)
    for name in series:
        sets[tuple(number for p, number in enumerate(name.numbers) if p not in same_save)].append(name)
    return [FileSet(names, rank_at, part_at) for names in sets.values()]


def _follows_rank(series: list[Name], position: int, rank_at: int) -> bool:
    """Whether a number is a node, a second spelling of the rank, or each rank's own, such as a process id."""
    role, pairs = series[0].roles[position], {(name.numbers[position], name.numbers[rank_at]) for name in series}
    is_one_per_rank = len(pairs) == len({rank for _, rank in pairs})
    if role is not Role.UNLABELLED:
        return role is Role.NODE or (role is Role.RANK and is_one_per_rank)
    # With two ranks, two values are more likely two saves.
    is_own = len({value for value, _ in pairs}) == len(pairs) > 2
    return is_one_per_rank and (is_own or all(value == rank for value, rank in pairs))
