"""Cut whole tensors into tensor-parallel parts, or into the tensors that were fused. `merging` is the inverse."""

from collections.abc import Mapping

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.splits import Rule, Split
from compat.checkpoint.options import option
from compat.checkpoint.tensors.lazy import LazyTensor, concatenate, narrow
from compat.checkpoint.transforms.carry import Change, carried


def cut_into_parts(checkpoint: Checkpoint, rules: Mapping[str, Rule], count: int) -> list[Checkpoint]:
    """One checkpoint for each of `count` tensor-parallel parts."""
    for name, rule in rules.items():
        shape = checkpoint.weights[name].shape
        if isinstance(rule, Split) and shape[rule.dim] % (count * rule.units):
            cause = f"has {name} of shape {list(shape)}, which does not divide into {count} parts on dim {rule.dim}"
            raise MismatchError(cause, advice=f"Pass another number to {option('parts')}.")

    def part(index: int) -> Checkpoint:
        return carried(checkpoint, Change(values=lambda name, tensor: [_share(tensor, rules[name], index, count)]))

    return list(map(part, range(count)))


def _share(tensor: LazyTensor, rule: Rule, index: int, count: int) -> LazyTensor:
    """What part `index` of `count` holds of a tensor."""
    if not isinstance(rule, Split) or count == 1:
        return tensor
    blocks = [narrow(tensor, rule.dim, indices) for indices in rule.ranges(tensor.shape[rule.dim], index, count)]
    return blocks[0] if len(blocks) == 1 else concatenate(blocks, rule.dim)


def unfuse(checkpoint: Checkpoint, fused: str, members: tuple[str, ...]) -> Checkpoint:
    """Cut the rows of each module called `fused` into equal blocks, one for each module in `members`."""

    def names(name: str) -> list[str]:
        return [name.replace(f".{fused}.", f".{member}.") for member in members] if f".{fused}." in name else [name]

    def values(name: str, tensor: LazyTensor) -> list[LazyTensor]:
        count = len(names(name))
        if count > 1 and (not tensor.shape or tensor.shape[0] % count):
            cause = f"has {name} of shape {list(tensor.shape)}, which is not {count} equal blocks"
            raise MismatchError(cause, advice="Check that no part is missing.")
        return [_share(tensor, Split(0), index, count) for index in range(count)]

    return carried(checkpoint, Change(names=names, values=values))
