"""Which tensors of a state dict are parameters. The model knows; without it, some stay in doubt."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer
from compat.checkpoint.sources.schemes.matching import Undecided
from compat.checkpoint.tensors.compare import recorded_checksum, sample
from compat.checkpoint.tensors.lazy import LazyTensor

_MOST_DOUBTS = 8


class Candidate(NamedTuple):
    """A tensor that may be a parameter."""

    member: Member
    owner: str  # the same for names that are known to be tied
    doubt: str | None = None  # shared by the candidates that are all parameters or all not


def candidates(checkpoint: Checkpoint) -> list[Candidate]:
    """The tensors that may be parameters, in the model's order and under every tied name."""
    if checkpoint.model is not None:
        known = checkpoint.model.parameters.items()
        if all(name in checkpoint.weights for name, _ in known):
            return [
                Candidate(Member(name, checkpoint.weights[name].shape), parameter.owner) for name, parameter in known
            ]
    tensors = {}
    for name, tensor in checkpoint.weights.items():
        can_be_trained = tensor.dtype.is_floating_point or "complex" in tensor.dtype.name
        if can_be_trained and name not in checkpoint.buffers and not is_known_buffer(name):
            tensors[name] = tensor
    repeats = _repeats({name: tensor for name, tensor in tensors.items() if name not in checkpoint.ties})
    doubts = {name: names.leaf(name) for name in tensors if not is_conventional_parameter(name)}
    doubts |= dict.fromkeys(repeats, "a tie")
    return [
        Candidate(Member(name, tensor.shape), checkpoint.ties.get(name, name), doubts.get(name))
        for name, tensor in tensors.items()
    ]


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


def once_each(possible: Sequence[Candidate]) -> list[Candidate]:
    """The candidates without the later names of a tie."""
    first: dict[str, Candidate] = {}
    for candidate in possible:
        first.setdefault(candidate.owner, candidate)
    return list(first.values())


def not_frozen(possible: Sequence[Candidate], model: PlainModel | None) -> list[Candidate]:
    """The candidates without those that the model has frozen."""
    frozen = set() if model is None else model.frozen
    return [candidate for candidate in possible if candidate.member.name not in frozen]


def certain(possible: Sequence[Candidate]) -> list[int]:
    """The positions of the candidates that surely are parameters."""
    return [position for position, candidate in enumerate(possible) if candidate.doubt is None]


def readings(possible: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    """Every way to settle the doubts."""
    doubts = list(dict.fromkeys(candidate.doubt for candidate in possible if candidate.doubt is not None))
    if len(doubts) > _MOST_DOUBTS:
        raise Undecided
    for count in range(len(doubts) + 1):
        for excluded in itertools.combinations(doubts, count):
            yield [candidate for candidate in possible if candidate.doubt not in excluded]
