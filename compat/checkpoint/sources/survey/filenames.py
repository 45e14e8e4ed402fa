"""What the numbers in a path count. No fairscale file records its rank, so names are the only source of the order.

`step_20/shard3.pt` is a `Name` with the template ("step_", "/shard", ".pt"), the numbers (20, 3) and the roles (STEP,
RANK). The names with one template are a series.
"""

import enum
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from compat.checkpoint import trainers
from compat.checkpoint.errors import AmbiguousError, listing
from compat.checkpoint.policy import assumptions
from compat.checkpoint.stores import Location

_NUMBER = re.compile("([0-9]+)")


class Role(enum.Enum):
    """What a number in a path counts."""

    RANK = enum.auto()
    PART = enum.auto()  # of tensor parallelism
    PIECE = enum.auto()  # one of several files that each hold some of the keys
    TOTAL = enum.auto()  # as in 2-of-4
    NODE = enum.auto()
    STEP = enum.auto()  # or anything else that tells checkpoints apart
    UNLABELLED = enum.auto()


WITHIN_A_SAVE = (Role.RANK, Role.PART, Role.PIECE)

_LABELS = {
    Role.PART: assumptions.PART_LABEL,
    Role.RANK: assumptions.RANK_LABEL,
    Role.TOTAL: assumptions.TOTAL_LABEL,
    Role.NODE: assumptions.NODE_LABEL,
    Role.STEP: assumptions.STEP_LABEL,
}


@dataclass(frozen=True)
class Name:
    """A path, cut at its numbers."""

    path: Location
    template: tuple[str, ...]
    digits: tuple[str, ...]
    numbers: tuple[int, ...]
    roles: tuple[Role, ...]
    in_folders: int  # how many of the numbers are in the folders' names
    plainly_labelled: frozenset[int]  # the positions that count within a save even if no other file shows it

    def value(self, position: int) -> str:
        """A number as it tells saves apart: 07 is 7, but 0.01 is not 0.1."""
        return self.digits[position] if self.template[position] == "." else str(self.numbers[position])


def parse_name(path: Location) -> Name:
    """Cut a path at its numbers, and give each a role: by the word before it, or by a trainer's record."""
    folder, file = os.path.split(path.absolute().path)
    segments = _NUMBER.split(os.path.join(folder, file.casefold()))
    texts, digits = tuple(segments[::2]), tuple(segments[1::2])
    in_folders, folder_name = count_numbers(folder), os.path.basename(folder)
    roles = [_role_after(text) for text in texts[:-1]]
    plainly_labelled = {in_folders - 1} if assumptions.PLAIN_FOLDER.fullmatch(folder_name) else set()
    for position, role in enumerate(roles):
        is_before_total = position + 1 < len(roles) and texts[position + 1].strip("-_ ") == "of"
        is_in_a_parts_folder = position >= in_folders and assumptions.PART_FOLDER.fullmatch(folder_name)
        if (role is Role.UNLABELLED and is_before_total) or (role is Role.PART and is_in_a_parts_folder):
            roles[position] = Role.RANK
        if position >= in_folders and (
            assumptions.PLAIN_LABEL.search(texts[position]) or "-of-" in texts[position + 1]
        ):
            plainly_labelled.add(position)
    for position, role in _roles_by_trainers(path.absolute().path.as_posix()):
        roles[position] = role
        if role in WITHIN_A_SAVE:
            plainly_labelled.add(position)
    return Name(path, texts, digits, tuple(map(int, digits)), tuple(roles), in_folders, frozenset(plainly_labelled))


def _role_after(text: str) -> Role:
    return next((role for role, label in _LABELS.items() if label.search(text.lower())), Role.UNLABELLED)


def _roles_by_trainers(path: str) -> Iterator[tuple[int, Role]]:
    """The position and the role of each number that a trainer's pattern names."""
    for pattern in trainers.numbered_patterns:
        if match := pattern.search(path):
            for group in pattern.groupindex:
                yield count_numbers(path[: match.start(group)]), Role[group.upper()]


def count_numbers(text: str) -> int:
    return len(_NUMBER.findall(text))


def without_numbers(text: str) -> str:
    """The text with 0 for each number."""
    return _NUMBER.sub("0", text)


def without_label(text: str, role: Role) -> str:
    """The text before a number, less the words that say what the number counts."""
    match = _LABELS[role].search(text.lower()) if role in _LABELS else None
    if match is None:
        return text
    return text[: match.start() + 1] if match[0].startswith("/") else text[: match.start()]


def is_folder_of_one_rank(folder: Location) -> bool:
    """Whether a folder is plainly named after a rank or a part."""
    name = folder.absolute().name
    return bool(assumptions.PLAIN_FOLDER.fullmatch(name) or assumptions.PART_FOLDER.fullmatch(name))


def is_folder_of_one_step(folder: Location) -> bool:
    """Whether a folder is named after a step, as `step_20` and `checkpoint-20` are."""
    return bool(assumptions.STEP_FOLDER.search(folder.absolute().name))


def group_by_series(paths: Iterable[Location]) -> list[list[Name]]:
    """Group the files whose paths differ only in their numbers."""
    by_template = defaultdict(list)
    for name in map(parse_name, paths):
        by_template[name.template].append(name)
    return [sorted(names, key=lambda name: name.numbers) for _, names in sorted(by_template.items())]


def by_place(names: list[Name]) -> list[list[Name]]:
    """Divide a series by the folders that surely are of different saves.

    Those are folders of different steps. A bare number in a folder's name may be a rank, unless the files inside count
    from 0 themselves.
    """
    roles, in_folders = names[0].roles, names[0].in_folders
    inside = [at for at in range(in_folders, len(roles)) if roles[at] in (Role.UNLABELLED, *WITHIN_A_SAVE)]
    places = _divided(names, [at for at in range(in_folders) if roles[at] in (Role.STEP, Role.UNLABELLED)])
    for place, at in itertools.product(places, inside):
        if {0, 1} <= {name.numbers[at] for name in place}:
            return places
    return _divided(names, [at for at in range(in_folders) if roles[at] is Role.STEP])


def _divided(names: list[Name], positions: list[int]) -> list[list[Name]]:
    """Group the names by their numbers at these positions."""
    groups = defaultdict(list)
    for name in names:
        groups[tuple(map(name.value, positions))].append(name)
    return list(groups.values())


def varying(names: list[Name]) -> list[int]:
    """The positions at which the names have different numbers."""
    return [at for at in range(len(names[0].numbers)) if len({name.numbers[at] for name in names}) > 1]


def labelled(names: list[Name], role: Role) -> int | None:
    """The position of the number that is called a rank, a part or a piece."""
    positions = [at for at, role_there in enumerate(names[0].roles) if role_there is role]
    changing = varying(names) if positions else []
    fitting = [at for at in positions if at in changing] or [at for at in positions if at in names[0].plainly_labelled]
    return fitting[-1] if fitting else None


def unlabelled_rank(names: list[Name]) -> int | None:
    """Find the position of a number without a label that counts like a rank.

    A node's number serves where there is none, since each node may have had one rank.
    """
    changing, roles = varying(names), names[0].roles
    bare = [at for at in changing if roles[at] is Role.UNLABELLED] or [at for at in changing if roles[at] is Role.NODE]
    values = {at: {name.numbers[at] for name in names} for at in bare}
    dense = [at for at, seen in values.items() if max(seen) <= 2 * len(seen)]  # ranks have few gaps, and steps many
    dense = [at for at in dense if 0 in values[at]] or dense
    if len(dense) > 1 and values[dense[-1]] == values[dense[-2]] and len(names) > len(values[dense[-1]]):
        raise AmbiguousError(
            f"either of two numbers could be the rank in {listing(name.path.name for name in names)}",
            file=names[0].path.parent,
            advice="Move each checkpoint's files to a folder of their own, or put the word rank before that number.",
        )
    return dense[-1] if dense else None
