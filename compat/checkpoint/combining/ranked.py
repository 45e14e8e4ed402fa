"""One value per rank, with the file that it came from, and the checks that hold for any such set."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, listing
from compat.checkpoint.policy import limits
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import is_constant, recorded_checksum, same_bits, same_value, sample
from compat.checkpoint.tensors.lazy import LazyTensor

T = TypeVar("T")
U = TypeVar("U")

_SAMPLED_TENSORS = 4


@dataclass(frozen=True)
class Ranked(Generic[T]):
    """One value for each rank, in order, with its file and its number. With another `word`, it serves parts too."""

    values: list[T]
    files: list[Location]
    numbers: list[int]
    total: int | None = None  # as the names promise
    is_numbered: bool = False  # the names have ranks
    word: str = "rank"

    def __len__(self) -> int:
        return len(self.values)

    @property
    def first(self) -> T:
        return self.values[0]

    def map(self, function: Callable[[T], U]) -> "Ranked[U]":
        values = [function(value) for value in self.values]
        return Ranked(values, self.files, self.numbers, self.total, self.is_numbered, self.word)

    def where(self, keep: Callable[[T], Any]) -> "Ranked[T]":
        return self.at([position for position, value in enumerate(self.values) if keep(value)])

    def at(self, kept: Sequence[int]) -> "Ranked[T]":
        """The ranks at these positions, in this order."""
        values, files, numbers = self.values, self.files, self.numbers
        return replace(
            self,
            values=[values[position] for position in kept],
            files=[files[position] for position in kept],
            numbers=[numbers[position] for position in kept],
        )

    def require_complete(self) -> None:
        if (refusal := self.refusal_of_gaps()) is not None:
            raise refusal

    def refusal_of_gaps(self) -> CheckpointError | None:
        """None if the numbers count from 0, or from 1 up to a promised total."""
        if self.numbers in (list(range(self.total or len(self))), list(range(1, (self.total or 0) + 1))):
            return None
        return self.incomplete(self.total or self.numbers[-1] + 1)

    def incomplete(self, count: int, hint: str = "") -> CheckpointError:
        """The refusal for a set that should have had the numbers from 0 to `count` - 1."""
        may_count_from_1 = self.word == "file" or self.numbers[-1] == self.total
        start = int(self.total is not None and self.numbers[0] != 0 and may_count_from_1)
        missing = sorted(set(range(start, start + min(count, limits.RANKS))) - set(self.numbers))
        if missing:
            subject = f"{self.word}s {listing(missing, 8)} are" if missing[1:] else f"{self.word} {missing[0]} is"
            return MissingError(
                f"{subject} missing: the checkpoint has {count} {self.word}s, and {len(self)} "
                + ("file was found" if len(self) == 1 else "files were found"),
                file=self.files[0],
                advice=f"Put the missing files beside this one.{hint}",
            )
        surplus = [file for file, number in zip(self.files, self.numbers, strict=True) if number >= start + count]
        return MismatchError(
            f"is one file too many: the checkpoint has {count} {self.word}s, and {len(self)} files were found",
            file=surplus[0] if surplus else self.files[-1],
            advice=f"Move copies and other runs' files away, or name the {count} that belong together.{hint}",
        )

    def odd_one(self, key: Callable[[T], Any]) -> tuple[int, int] | None:
        """The positions of a value that differs from the majority, and of one that belongs to it."""
        keys = [key(value) for value in self.values]
        if all(same_value(keys[0], other) for other in keys[1:]):
            return None
        kinds: list[int] = []
        for position, value in enumerate(keys):
            kinds.append(next((kind for kind in dict.fromkeys(kinds) if same_value(keys[kind], value)), position))
        usual = Counter(kinds).most_common(1)[0][0]
        return next(position for position, kind in enumerate(kinds) if kind != usual), usual

    def require_same(
        self, key: Callable[[T], Any], describe: Callable[[Any, Any], str], advice: str = ONE_SAVE
    ) -> None:
        """Require one `key` of all values. `describe` gets the odd one and the usual one."""
        if positions := self.odd_one(key):
            odd, usual = positions
            difference = describe(key(self.values[odd]), key(self.values[usual]))
            cause = f"does not belong with {self.files[usual]}: {difference}"
            raise MismatchError(cause, file=self.files[odd], advice=advice)


def show(value: object) -> str:
    """A value in a few characters, for a message."""
    return repr(value.item() if isinstance(value, LazyTensor) and value.numel == 1 else value)[:80]


def first_difference(odd: dict, usual: dict) -> str:
    """Say in words where two dicts first differ. They must differ."""
    key = next(
        key for key in [*usual, *odd] if key not in odd or key not in usual or not same_value(odd[key], usual[key])
    )
    if key not in odd or key not in usual:
        return f"it {'has' if key in odd else 'lacks'} {key}"
    return f"{key} is {show(odd[key])} here and {show(usual[key])} there"


def require_distinct(shares: Ranked[list[LazyTensor]], findings: Findings) -> None:
    """Refuse a rank whose share is another rank's, as when one file was copied over another."""

    def check(fingerprint: Callable[[LazyTensor], Hashable]) -> None:
        alike = defaultdict(list)
        for position, share in enumerate(shares.values):
            alike[tuple(map(fingerprint, share[:_SAMPLED_TENSORS]))].append(position)
        for first, second in (pair for same in alike.values() for pair in itertools.pairwise(same)):
            a, b = shares.values[first], shares.values[second]
            # Untrained norms and padding are equal on many ranks.
            if len(a) == len(b) and all(map(same_bits, a, b)) and not all(map(is_constant, a)):
                cause = f"holds the same tensors as {shares.files[first]}: one of the two is a copy of the other"
                raise MismatchError(cause, file=shares.files[second], advice="Restore the file that was overwritten.")

    sampled = [tensor for share in shares.values for tensor in share[:_SAMPLED_TENSORS]]
    has_checksums = all(recorded_checksum(tensor) is not None for tensor in sampled)
    findings.check(lambda: check(recorded_checksum if has_checksums else sample), now=has_checksums)
