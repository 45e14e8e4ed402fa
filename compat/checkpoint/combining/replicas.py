"""Tensors that every rank or part holds whole. They should be equal, and are compared."""

from collections.abc import Callable, Iterable

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError, MismatchError, listing
from compat.checkpoint.layouts.names import join
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import distance, known_to_differ, same_bits
from compat.checkpoint.tensors.lazy import LazyTensor

Copies = Ranked[dict[str, LazyTensor]]
# It is made from the tensor's name, the file that differs, and the first file.
Refusal = Callable[[str, Location, Location], CheckpointError]


def _is_known_unequal(copies: Copies, name: str) -> bool:
    return any(known_to_differ(copies.first[name], other[name]) for other in copies.values[1:])


def is_unequal(copies: Copies, name: str) -> bool:
    """Whether any rank's copy of a tensor differs from the first. This may read all of them."""
    first = copies.first[name]
    return _is_known_unequal(copies, name) or not all(same_bits(first, other[name]) for other in copies.values[1:])


def compare_buffers(copies: Copies, names: Iterable[str], findings: Findings) -> None:
    """Name the buffers that differ, as batch-norm statistics do: nothing keeps them in step."""
    names = list(names)

    def check() -> None:
        if unequal := [name for name in names if is_unequal(copies, name)]:
            findings.unequal_copies.update(unequal)
            first = f"{copies.word} {copies.numbers[0]}"
            findings.notice(
                f"Buffers differ between {copies.word}s; the output has {first}'s: {listing(unequal, None)}."
            )

    if len(copies) > 1:
        findings.check(check, now=all(_is_known_unequal(copies, name) for name in names))


def compare_weights(copies: Copies, names: Iterable[str], findings: Findings, drift: float, refusal: Refusal) -> None:
    """Refuse copies that differ by more than `drift`, a fraction of their largest value. Less gets a notice."""
    names = list(names) if len(copies) > 1 else []

    def check(names: list[str]) -> None:
        drifted: dict[str, float] = {}
        for name in names:
            first = copies.first[name]
            for file, other in zip(copies.files[1:], copies.values[1:], strict=True):
                if not known_to_differ(first, other[name]) and same_bits(first, other[name]):
                    continue
                if not drift or not first.dtype.is_floating_point:
                    raise refusal(name, file, copies.files[0])
                largest, scale = distance(first, other[name])
                if largest > drift * scale:
                    raise refusal(name, file, copies.files[0])
                drifted[name] = max(largest, drifted.get(name, 0))
        if drifted:
            findings.unequal_copies.update(drifted)
            findings.notice(
                f"Copies differ slightly between {copies.word}s, by up to {max(drifted.values()):.3g}; the output has "
                f"{copies.word} {copies.numbers[0]}'s: {listing(drifted, None)}."
            )

    # What the checksums already show is looked at now, so that `inspect` sees it too.
    is_shown = {name: _is_known_unequal(copies, name) for name in names}
    check([name for name in names if is_shown[name]])
    findings.check(lambda: check([name for name in names if not is_shown[name]]))


def expert_refusal(name: str, file: Location, first: Location) -> CheckpointError:
    return MismatchError(
        f"{name} differs from its copy in {first}: each rank has an expert of its own there",
        file=file,
        advice=f"Pass {option('keep_experts')} to keep every rank's under a name of its own. If the files are from "
        f"different saves, name one save. If it is a shard that the metadata leaves out, pass {option('model')}.",
    )


def expert_name(name: str, path: str, rank: int) -> str:
    """The name that `keep_experts` gives one rank's tensor. `path` is the expert's module."""
    return join(path, f"rank_{rank}", name[len(path) :].lstrip("."))
