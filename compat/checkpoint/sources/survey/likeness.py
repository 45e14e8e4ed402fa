"""Compare two files, to tell the ranks of one save from different saves. Few values are read."""

from collections import Counter

from compat.checkpoint.layouts.experts import lacks_experts, parse_expert
from compat.checkpoint.layouts.optimizer import state_shape
from compat.checkpoint.sources.evidence import models_in
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer
from compat.checkpoint.tensors.compare import recorded_checksum, same_value, sample, view_of
from compat.checkpoint.tensors.lazy import LazyTensor


def have_same_weights(first: Envelope, second: Envelope) -> bool:
    """Whether two files hold one model. What differs is taken for buffers, unless the optimizer has only that."""
    if _fingerprints(first) != _fingerprints(second):
        return False
    theirs = dict(_tensors(second))
    differing: Counter[tuple[int, ...]] = Counter()
    for name, tensor in _tensors(first):
        if name in theirs and not is_known_buffer(name) and _fingerprint(tensor) != _fingerprint(theirs[name]):
            differing[tensor.shape] += 1
    optimized = Counter(shape for shapes in state_shapes(first) for shape in shapes if shape)
    return not optimized or not optimized <= differing  # two runs that train adapters share all frozen weights


def adds_no_weights(sibling: Envelope, envelope: Envelope) -> bool:
    """Whether the sibling has the same weights, or none, as where only rank 0 saves them."""
    names = _names(envelope)
    has_a_model = any(weights.is_certain or not names.isdisjoint(weights.tensors) for weights in models_in(sibling))
    return not has_a_model or have_same_weights(envelope, sibling)


def divide_keys(first: Envelope, second: Envelope) -> bool:
    """Whether two files have no tensor's name in common."""
    return _names(first).isdisjoint(_names(second))


def share_some_weights(first: Envelope, second: Envelope) -> bool:
    """Whether two files of one step have some weights in common and not all, as experts and parts do."""
    if weight_shapes(first) != weight_shapes(second) or not same_value(first.counters, second.counters):
        return False
    pairs = zip(_tensors(first), _tensors(second), strict=True)
    are_equal = []
    for (name, ours), (_, theirs) in pairs:
        if not is_known_buffer(name):
            are_equal.append(_fingerprint(ours) == _fingerprint(theirs))
    return any(are_equal) and not all(are_equal)


def share_all_but_experts(first: Envelope, second: Envelope) -> bool:
    """Whether two files have the same names, and the same values outside their experts."""
    ours, theirs = dict(_tensors(first)), dict(_tensors(second))
    shared = [name for name in ours if is_conventional_parameter(name) and not parse_expert(name)]
    return ours.keys() == theirs.keys() and all(
        _fingerprint(ours[name]) == _fingerprint(theirs[name]) for name in shared
    )


def has_some_experts(envelope: Envelope) -> bool:
    """Whether a file has fewer experts than its gates choose from, or nothing but experts."""
    return any(lacks_experts(shapes) or all(map(parse_expert, shapes)) for shapes in weight_shapes(envelope))


def has_partial_state(envelope: Envelope) -> bool:
    """Whether an optimizer has fewer ids than there are parameters, or state in shapes that none has."""
    trained = _trained(envelope)
    shapes, count = {tensor.shape for tensor in trained}, len(set(map(view_of, trained)))
    for saved in envelope.optimizers.values():
        held = list(map(state_shape, saved.entries))
        if saved.wrapper_of is None and (len(held) < count or set(filter(None, held)) - shapes):
            return True
    return False


def weight_shapes(envelope: Envelope) -> list[dict[str, tuple[int, ...]]]:
    return [weights.shapes for weights in models_in(envelope)]


def state_shapes(envelope: Envelope) -> list[list[tuple[int, ...] | None]]:
    return [list(map(state_shape, saved.entries)) for saved in envelope.optimizers.values()]


def _names(envelope: Envelope) -> set[str]:
    return {name for name, _ in _tensors(envelope)}


def _tensors(envelope: Envelope) -> list[tuple[str, LazyTensor]]:
    return [item for weights in models_in(envelope) for item in weights.tensors.items()]


def _trained(envelope: Envelope) -> list[LazyTensor]:
    """The tensors that are named like parameters, or all of them if none is."""
    tensors = _tensors(envelope)
    named_so = [tensor for name, tensor in tensors if is_conventional_parameter(name)]
    return named_so or [tensor for _, tensor in tensors]


def _fingerprint(tensor: LazyTensor) -> object:
    """A cheap sign of a tensor's values: the checksum that its file records, or a few of them."""
    return recorded_checksum(tensor) or sample(tensor)


def _fingerprints(envelope: Envelope) -> list[object]:
    return list(map(_fingerprint, _trained(envelope)))
