"""Which tensors of a state dict are parameters. The model knows; without it, some stay in doubt."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer
from compat.checkpoint.sources.schemes.matching import Undecided
from compat.checkpoint.tensors.compare import recorded_checksum, sample
from compat.checkpoint.tensors.lazy import LazyTensor

_MOST_DOUBTS = 8


class Candidate(NamedTuple):
    member: Member
    owner: str  # the same for names that are known to be tied
    doubt: str | None = None  # shared by the candidates that are all parameters or all not


def candidates(checkpoint: Checkpoint) -> list[Candidate]:
    """The tensors that may be parameters, in the model's order and under every tied name."""
    if checkpoint.model is not None:
        known = checkpoint.model.parameters.items()
        if all(name in checkpoint.weights for name, _ in known):
            return [Candidate(Member(name, checkpoint.weights[name].shape), p.owner) for name, p in known]
    tensors = {
        name: tensor
        for name, tensor in checkpoint.weights.items()
        if name not in checkpoint.buffers and not is_known_buffer(name)
        if tensor.dtype.is_floating_point or "complex" in tensor.dtype.name
    }
    repeats = _repeats({name: tensor for name, tensor in tensors.items() if name not in checkpoint.ties})
    doubts = {name: names.leaf(name) for name in tensors if not is_conventional_parameter(name)}
    doubts |= dict.fromkeys(repeats, "a tie")
    return [Candidate(Member(n, t.shape), checkpoint.ties.get(n, n), doubts.get(n)) for n, t in tensors.items()]


def _repeats(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """A whole FSDP state dict has a tied weight twice, as separate copies."""
    by_checksum = all(recorded_checksum(tensor) is not None for tensor in tensors.values())
    seen, repeats = set(), []
    for name, tensor in tensors.items():
        key = tensor.shape, recorded_checksum(tensor) if by_checksum else sample(tensor)
        if key in seen and (len(tensor.shape) > 1 or len(set(tensor.run(0, min(tensor.numel, 64)).tolist())) > 1):
            repeats.append(name)
        seen.add(key)
    return repeats


def once_each(found: Sequence[Candidate]) -> list[Candidate]:
    """The candidates without the later names of a tie."""
    first: dict[str, Candidate] = {}
    for candidate in found:
        first.setdefault(candidate.owner, candidate)
    return list(first.values())


def certain(found: Sequence[Candidate]) -> list[int]:
    return [position for position, candidate in enumerate(found) if candidate.doubt is None]


def readings(found: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    """Every way to settle the doubts."""
    doubts = list(dict.fromkeys(candidate.doubt for candidate in found if candidate.doubt is not None))
    if len(doubts) > _MOST_DOUBTS:
        raise Undecided
    for count in range(len(doubts) + 1):
        for excluded in itertools.combinations(doubts, count):
            yield [candidate for candidate in found if candidate.doubt not in excluded]
