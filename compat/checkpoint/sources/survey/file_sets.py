"""The files of one save that hold the same kind of thing, and what their names say about which save that is."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.save import Numbering, SavedFile, SavedFiles
from compat.checkpoint.sources.survey.filenames import Name, Role, count_numbers, labelled, varying
from compat.checkpoint.stores import Location


class Identity(NamedTuple):
    """The words and numbers of a path that say which checkpoint it is, and not what the file holds.

    `gen_model_20_rank0.pt` and `gen_optim_20_rank3.pt` both have the words {"gen"} and the numbers ("20",).
    """

    words: frozenset[str]
    numbers: tuple[str, ...]
    settings: tuple[str, ...]  # labelled like a rank or a part, and neither, as in lora_r16-shard0.pt

    def _has_other_settings(self, other: "Identity") -> bool:
        return bool(self.settings and other.settings) and self.settings != other.settings

    def _spells(self, other: "Identity") -> bool:
        """Whether each of the other's words is among these, as `gen` or `G` stands for `generator`."""

        def has(word: str) -> bool:
            return any(ours.startswith(word) or word.startswith(ours) for ours in self.words)

        return all(map(has, other.words))

    def matches(self, other: "Identity") -> bool:
        """Whether both name one checkpoint."""
        has_same_numbers = self.numbers == other.numbers and not self._has_other_settings(other)
        return has_same_numbers and self._spells(other) and other._spells(self)

    def has_other_numbers(self, other: "Identity") -> bool:
        return bool(self.numbers and other.numbers and self.numbers != other.numbers) or self._has_other_settings(other)

    def contradicts(self, other: "Identity") -> bool:
        """Whether they name two checkpoints. A path that says less than the other does not contradict it."""
        has_other_words = not (self._spells(other) or other._spells(self)) or "best" in self.words ^ other.words
        return has_other_words or self.has_other_numbers(other)


@dataclass(eq=False)
class FileSet:
    """The files of one save that hold one kind of thing: a single file, or one for each rank, part and piece.

    `rank_at`, `part_at` and `piece_at` say which of the numbers in a name counts what. For `step_20/shard3.pt`,
    `rank_at` is 1.
    """

    names: list[Name]
    rank_at: int | None = None
    part_at: int | None = None
    piece_at: int | None = None
    in_given_order: bool = False  # the user listed them, and the names have no ranks

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        more = len(self) - 1
        return f"{self.names[0].path}" + (f" (with {more} more file{'s' if more > 1 else ''})" if more else "")

    @cached_property
    def paths(self) -> list[Location]:
        return [name.path for name in self.names]

    @cached_property
    def folder(self) -> Location:
        """The innermost folder around all of the files."""
        parents = [parent.absolute() for parent in dict.fromkeys(path.parent for path in self.paths)]
        around = (above for above in parents[0].upwards() if all(parent.is_within(above) for parent in parents))
        return next(around, parents[0])

    @property
    def first_rank(self) -> int:
        return _number_at(self.names[0], self.rank_at)

    @property
    def is_named_as_parts(self) -> bool:
        """Whether the names say so plainly, as `tp2` does not."""
        if self.part_at is None:
            return False
        label = self.names[0].template[self.part_at].lower()
        return bool(assumptions.PLAIN_PART_LABEL.search(label)) or self.piece_at is not None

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

    def frozen(self) -> SavedFiles:
        """The files with their numbers, which is all that `read` needs of the names."""
        files = []
        for index, name in enumerate(self.names):
            rank = index if self.in_given_order else _number_at(name, self.rank_at)
            files.append(SavedFile(_number_at(name, self.part_at), rank, _number_at(name, self.piece_at), name.path))
        return SavedFiles(
            tuple(sorted(files, key=lambda file: file[:3])),
            Numbering(self.rank_at is not None or self.in_given_order, self.total(self.rank_at)),
            Numbering(self.part_at is not None, self.total(self.part_at)),
            self.is_named_as_parts,
        )

    def identity(self, other: "FileSet | None" = None) -> Identity:
        """What the path says about this set: all of it, or only below the folder that it shares with `other`."""
        name, path = self.names[0], self.paths[0].absolute().path
        shared = path.anchor
        if other is not None and other.folder.store == self.folder.store:
            shared = os.path.commonpath([self.folder.path, other.folder.path]).replace(os.sep, "/")  # as a URL has it
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(path.relative_to(shared)))
        words = frozenset(re.findall(r"[^\W\d_]+", spaced.casefold()))
        counting = {self.rank_at, self.part_at, self.piece_at, *self._varying}
        numbers, settings = [], []
        for at in range(count_numbers(shared), len(name.numbers)):
            role = name.roles[at]
            is_world_size = role is Role.TOTAL and "world" in name.template[at]
            if at not in counting and role in (Role.STEP, Role.UNLABELLED):
                numbers.append(name.value(at))
            elif at not in counting and (role in (Role.RANK, Role.PART) or at < name.in_folders or is_world_size):
                settings.append(name.value(at))
        telling = frozenset(word for word in words if not assumptions.ROLE_WORD.fullmatch(word))
        return Identity(telling, tuple(numbers), tuple(settings))

    @cached_property
    def _varying(self) -> list[int]:
        return varying(self.names)

    def is_named_like(self, other: "FileSet") -> bool:
        return self.identity(other).matches(other.identity(self))


def _number_at(name: Name, position: int | None) -> int:
    return 0 if position is None else name.numbers[position]


def split_into_sets(names: list[Name], rank_at: int | None = None) -> list[FileSet]:
    """Divide a series into the sets of single saves.

    `rank_at` is the position of the rank, for names that call no number so.
    """
    called_rank = labelled(names, Role.RANK)
    rank_at = rank_at if called_rank is None else called_rank
    part_at, piece_at = labelled(names, Role.PART), labelled(names, Role.PIECE)
    part_at = None if part_at == rank_at else part_at
    within_a_save = {rank_at, part_at, piece_at}
    if rank_at is not None:
        within_a_save |= {at for at in varying(names) if _follows_rank(names, at, rank_at)}
    telling = [at for at in range(len(names[0].numbers)) if at not in within_a_save]
    sets = defaultdict(list)
    for name in names:
        sets[tuple(map(name.value, telling))].append(name)
    return [FileSet(members, rank_at, part_at, piece_at) for members in sets.values()]


def _follows_rank(names: list[Name], position: int, rank_at: int) -> bool:
    """Whether a number is a node, a second spelling of the rank, or each rank's own, such as a process id."""
    role, pairs = names[0].roles[position], {(name.numbers[position], name.numbers[rank_at]) for name in names}
    is_one_per_rank = len(pairs) == len({rank for _, rank in pairs})
    if role is not Role.UNLABELLED:
        return role is Role.NODE or (role is Role.RANK and is_one_per_rank)
    # With two ranks, two values are more likely two saves.
    is_unique_to_each_rank = len({value for value, _ in pairs}) == len(pairs) > 2
    return is_one_per_rank and (is_unique_to_each_rank or all(value == rank for value, rank in pairs))
