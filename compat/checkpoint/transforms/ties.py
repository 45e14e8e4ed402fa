"""Find ties that the files hold as separate copies, and store each tie once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import listing
from compat.checkpoint.options import option
from compat.checkpoint.tensors.compare import recorded_checksum, same_value
from compat.checkpoint.transforms.carry import Change, carried


def are_equal(checkpoint: Checkpoint, names: Iterable[str]) -> bool:
    """Whether tensors have the same bits. Unless they are tied, this reads them, up to the first value that differs."""
    first, *others = (checkpoint.weights[name] for name in names)
    return all(same_value(first, other) for other in others)


def only_once(checkpoint: Checkpoint, aliases: Iterable[str]) -> Checkpoint:
    """The checkpoint without some second names."""
    dropped = set(aliases)
    return carried(checkpoint, Change(names=lambda name: [] if name in dropped else [name]))


def with_alias(checkpoint: Checkpoint, alias: str, name: str) -> Checkpoint:
    """The checkpoint with a second name for a tensor, unless that name is taken."""
    if alias in checkpoint.weights:
        return checkpoint
    weights = {**checkpoint.weights, alias: checkpoint.weights[name]}
    return replace(checkpoint, weights=weights, ties={**checkpoint.ties, alias: checkpoint.ties.get(name, name)})


def with_ties_of_the_model(checkpoint: Checkpoint) -> Checkpoint:
    """Tie the equal copies that the model ties. A whole FSDP state dict has a tied weight twice."""
    weights, ties = dict(checkpoint.weights), dict(checkpoint.ties)
    for alias, owner in checkpoint.model.ties.items() if checkpoint.model else ():
        is_new = alias not in ties and owner not in ties and alias not in ties.values()
        if is_new and {alias, owner} <= weights.keys() and are_equal(checkpoint, (alias, owner)):
            weights[alias], ties[alias] = weights[owner], owner
    return replace(checkpoint, weights=weights, ties=ties)


def notice_equal_matrices(checkpoint: Checkpoint) -> None:
    """Without the model, equal copies may or may not be a tie."""
    by_checksum = defaultdict(list)
    for name, tensor in checkpoint.weights.items():
        if name not in checkpoint.ties and len(tensor.shape) > 1 and recorded_checksum(tensor) is not None:
            by_checksum[tensor.shape, recorded_checksum(tensor)].append(name)
    if equal := [" and ".join(names) for names in by_checksum.values() if len(names) > 1]:
        checkpoint.findings.notice(
            f"These seem equal, and are all stored: {listing(equal, None)}. If the model ties them, pass "
            f"{option('model')}."
        )
