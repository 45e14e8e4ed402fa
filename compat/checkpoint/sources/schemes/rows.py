"""The scheme of fairseq2: each rank saves its rows of every parameter as plain tensors, cut as `torch.chunk` cuts.

Nothing in a file says that it is a slice, so only the trainer's record leads here. The optimizer state beside the
slices is that of torch's FSDP.
"""

from operator import itemgetter

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.ranked import Ranked, first_difference, require_distinct
from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import Checkpoint, WeightsForm
from compat.checkpoint.errors import AmbiguousError, MismatchError, MissingError, listing
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer
from compat.checkpoint.sources.schemes.scheme import Joined, RankWeights, Scheme
from compat.checkpoint.sources.schemes.whole.weights import SCHEME as WHOLE
from compat.checkpoint.tensors.compare import is_constant, view_of
from compat.checkpoint.tensors.lazy import LazyTensor, concatenate


def _join(checkpoint: Checkpoint, saved: RankWeights) -> Joined:
    saved.ranks.require_complete()
    if len(saved.ranks) == 1:
        joined = WHOLE.join(checkpoint, saved)
        _require_all_rows(checkpoint, saved.ranks)
        return joined
    tensors = saved.ranks.map(lambda weights: weights.tensors)
    # Some releases save what is not sharded on the first rank alone.
    everywhere = [name for name in tensors.first if name in tensors.values[1]]
    others = tensors.at(range(1, len(tensors)))
    others.require_same(dict.fromkeys, lambda *pair: f"another model ({first_difference(*pair)})")
    if len(everywhere) < len(others.first) or not everywhere:
        raise MismatchError(f"has other tensors than {tensors.files[0]}", file=others.files[0], advice=ONE_SAVE)
    sliced = {name for name in everywhere if _is_sliced(name, tensors, checkpoint)}
    owners: dict[object, str] = {}
    for name, tensor in tensors.first.items():
        owner = owners.setdefault(view_of(tensor), name) if tensor.numel else name
        if owner != name:
            checkpoint.weights[name], checkpoint.ties[name] = checkpoint.weights[owner], owner
        else:
            checkpoint.weights[name] = _joined(name, tensors.map(itemgetter(name))) if name in sliced else tensor
    whole = [name for name in tensors.first if name not in sliced]
    checkpoint.buffers |= {name for name in whole if not is_conventional_parameter(name)}
    replicas.compare_buffers(tensors, [name for name in everywhere if name not in sliced], checkpoint.findings)
    require_distinct(
        tensors.map(lambda rank: [rank[name] for name in everywhere if name in sliced]), checkpoint.findings
    )
    _require_all_rows(checkpoint, saved.ranks)
    return Joined(WeightsForm.ROW_SLICES)


def _is_sliced(name: str, tensors: replicas.Copies, checkpoint: Checkpoint) -> bool:
    """Whether a tensor is a parameter, of which each rank has some rows. Every rank has all of a buffer."""
    model, first = checkpoint.model, tensors.first[name]
    if model is not None and (name in model.parameters or name in model.buffers):
        return name in model.parameters
    if not first.shape or is_known_buffer(name):
        return False
    if is_conventional_parameter(name) or any(rank[name].shape != first.shape for rank in tensors.values):
        return True
    if not first.dtype.is_floating_point:
        return False
    if replicas.is_unequal(tensors, name):
        checkpoint.findings.assume(
            f"{name} differs between the ranks, and is taken for a parameter. If it is a buffer, pass "
            f"{option('model')}."
        )
        return True
    if is_constant(first):
        cause = f"has {name} with one value throughout, which may be a buffer or one rank's rows of a parameter"
        raise AmbiguousError(cause, file=tensors.files[0], advice=f"Pass {option('model')}.")
    return False


def _joined(name: str, slices: Ranked[LazyTensor]) -> LazyTensor:
    """Join the ranks' rows of one tensor, if their numbers are those that `torch.chunk` gives."""
    rows = [tensor.shape[0] if tensor.shape else -1 for tensor in slices.values]
    held = slices.where(lambda tensor: tensor.numel or tensor is slices.first)
    held.require_same(
        lambda tensor: (tensor.dtype.name, tensor.shape[1:]), lambda *_: f"{name} has another shape or dtype"
    )
    total, size = sum(rows), rows[0]
    if min(rows) < 0 or rows != [max(min(size, total - rank * size), 0) for rank in range(len(rows))]:
        cause = f"has {listing(rows, 8)} rows of {name} on its ranks, which is not how a tensor is cut"
        raise MismatchError(cause, file=slices.files[0], advice=f"Check that each file's name has its rank. {ONE_SAVE}")
    return concatenate(held.values, 0)


def _require_all_rows(checkpoint: Checkpoint, ranks: Ranked) -> None:
    """Columns are never cut, so norms are as long as some matrix is wide, unless the last ranks are missing."""
    shapes = checkpoint.shapes
    widths = {shape[1] for shape in shapes.values() if len(shape) > 1}
    norms = {shape[0] for name, shape in shapes.items() if name.endswith("norm.weight") and len(shape) == 1}
    if checkpoint.model is None and norms and widths and norms.isdisjoint(widths):
        cause = f"has norms of length {min(norms)} and no matrix of that width, so the last ranks' files are missing"
        advice = f"Put them beside this one. If the model really has such shapes, say so with {option('model')}."
        checkpoint.findings.lack(MissingError(cause, file=ranks.files[-1], advice=advice))


SCHEME = Scheme(
    recognise=lambda weights, *_: weights.is_row_slice,
    needs_other_ranks=lambda weights, *_: weights.is_row_slice,
    alike_on_all_ranks=lambda weights: {},
    join=_join,
)
