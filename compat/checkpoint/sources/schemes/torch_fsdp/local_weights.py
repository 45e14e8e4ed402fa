"""The local state dicts of torch's first FSDP: one flat tensor for each wrapper, which only the model can cut."""

import itertools
import math
from dataclasses import replace
from operator import itemgetter

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, blaming
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member, Wrapper
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.schemes.fsdp import wrapping
from compat.checkpoint.sources.schemes.parameters import Candidate
from compat.checkpoint.sources.schemes.torch_fsdp.piece_joining import (
    as_pieces,
    join_pieces,
    replicas_by_shard,
    require_equal_copies,
)
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Span
from compat.checkpoint.tensors.pieces import Piece

_ALIGNMENT = 16  # with `use_orig_params`, each parameter starts at a multiple of this many bytes


def flat_keys(weights: Weights) -> dict[str, str]:
    """The key of each flat parameter, with its wrapper's path."""
    return {
        key: names.parent(key)
        for key, tensor in weights.tensors.items()
        if isinstance(tensor, Piece) and names.leaf(key) in assumptions.TORCH_FLAT_KEYS
    }


def join_local(checkpoint: Checkpoint, ranks: Ranked[Weights]) -> dict[str, LazyTensor]:
    """The whole parameters that the flat ones hold."""
    model, findings = checkpoint.model, checkpoint.findings
    if model is None:
        raise MissingError(
            "is a local state dict of torch's FSDP, which does not record the parameters' shapes",
            file=ranks.files[0],
            advice=f"Pass {option('model')} with a callable that builds the model as the saving run did, without FSDP.",
        )
    tensors = ranks.map(lambda weights: weights.tensors)
    joined: dict[str, LazyTensor] = {}
    with blaming(ranks.files[0]):
        stretches = named_stretches(ranks, model)
        for key, members in stretches.items():
            joined |= _from_stretches(key, members, tensors, findings)
        if stretches:
            _require_known_vectors(ranks.first, model)
            findings.assume(f"The shapes are those of {model.description}. The files confirm only names and lengths.")
        for key, wrapper in flat_wrappers(ranks.first, model, but=list(stretches)).items():
            joined |= _from_flat(checkpoint, key, wrapper, join_pieces(key, tensors.map(itemgetter(key)), findings))
    return joined


def _another_model(problem: str) -> CheckpointError:
    return MismatchError(f"does not fit the model: {problem}", advice=wrapping.SAME_MODEL)


def named_stretches(ranks: Ranked[Weights], model: PlainModel) -> dict[str, list[Candidate]]:
    """By flat key, the parameters of which each rank has a stretch under their name: `use_orig_params`."""
    cut = [
        Candidate(Member(name, parameter.shape), parameter.owner)
        for name, parameter in model.parameters.items()
        if name in ranks.first.tensors and any(rank.tensors[name].shape != parameter.shape for rank in ranks.values)
    ]
    keys = flat_keys(ranks.first)
    owned = wrapping.by_wrapper(cut, list(keys.values()))
    return {key: owned[path] for key, path in keys.items() if owned[path]}


def _from_stretches(
    key: str, members: list[Candidate], tensors: Ranked[dict[str, LazyTensor]], findings: Findings
) -> dict[str, LazyTensor]:
    """Join each parameter from the ranks' stretches.

    The flat parameter has the same values, but between gaps that depend on the dtype of mixed precision.
    """
    flat = as_pieces(key, tensors.map(itemgetter(key)))
    joined: dict[str, LazyTensor] = {}
    shards = replicas_by_shard(flat)
    for member in (candidate.member for candidate in members):
        of_ranks = [(file, rank[member.name]) for file, rank in zip(tensors.files, tensors.values, strict=True)]
        copies = [list(map(of_ranks.__getitem__, shard)) for shard in shards]
        for file, stretch in itertools.chain(*copies):
            if len(stretch.shape) != 1 or stretch.dtype != flat.first.dtype:
                advice = f"{wrapping.SAME_MODEL} {ONE_SAVE}"
                raise MismatchError(
                    f"has {member.name} as {stretch}, which is no stretch of {key}", file=file, advice=advice
                )
        require_equal_copies(member.name, copies, findings)
        whole = Chain([shard[0][1] for shard in copies])
        if whole.numel != member.numel:
            raise _another_model(f"{member.name} has {whole.numel} elements, and the model's is {list(member.shape)}")
        joined[member.name] = Span(whole, member.shape)
    held = sum({candidate.owner: candidate.member.numel for candidate in members}.values())
    if flat.first.numel - held >= _ALIGNMENT * len(members) + len(shards):
        raise _another_model(f"{key} has {flat.first.numel} elements, and the model's parameters there have {held}")
    return joined


def _require_known_vectors(weights: Weights, model: PlainModel) -> None:
    """Beside stretches, a vector that the model does not explain may be one rank's stretch too."""
    for name, tensor in weights.tensors.items():
        may_be_a_stretch = len(tensor.shape) == 1 and tensor.dtype.is_floating_point and not isinstance(tensor, Piece)
        if may_be_a_stretch and name not in model.parameters and model.buffers.get(name) != tensor.shape:
            raise _another_model(f"it has {name}, and the model has no such parameter or buffer")


def flat_wrappers(weights: Weights, model: PlainModel, but: list[str]) -> dict[str, Wrapper]:
    """By flat key, the model's parameters in it. They are flattened in the same order as by fairscale's FSDP."""
    flat = flat_keys(weights)
    keys = {path: key for key, path in flat.items() if key not in but}
    if not keys:
        return {}
    tensors = {key: tensor for key, tensor in weights.tensors.items() if key not in flat}
    tensors |= {names.join(path, "flat_param"): weights.tensors[key] for path, key in keys.items()}
    layout = wrapping.layout_from_model(replace(weights, tensors=tensors), model, 1)
    flattened = (
        wrapper
        for wrapper in layout.wrappers
        if wrapper.path in keys and wrapper.units and names.is_flat_key(wrapper.units[0].key)
    )
    return {keys[wrapper.path]: wrapper for wrapper in flattened}


def _from_flat(checkpoint: Checkpoint, key: str, wrapper: Wrapper, flat: LazyTensor) -> dict[str, LazyTensor]:
    unit = wrapper.units[0]
    if flat.shape != (unit.numel,):
        count = math.prod(flat.shape)
        raise _another_model(f"{key} has {count} elements, and the model's parameters there have {unit.numel}")
    if len(unit.members) > 1 and checkpoint.model is not None:
        checkpoint.findings.assume(
            f"The flat parameters are cut in the order and the shapes of {checkpoint.model.description}. The files "
            "confirm only their total lengths."
        )
    joined: dict[str, LazyTensor] = {member.name: Span(flat, member.shape, start) for member, start, _ in unit.spans()}
    for owner, alias in wrapper.ties:
        joined[alias], checkpoint.ties[alias] = joined[owner], owner
    return joined
