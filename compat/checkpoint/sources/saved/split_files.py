"""Weights in several files: fairseq's shared and expert files, and files that divide a state dict's keys."""

from dataclasses import replace

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.containers.objects import as_dict
from compat.checkpoint.containers.trees import member_at, with_value
from compat.checkpoint.contents.advice import ONE_SAVE, or_weights_only
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.optimizer import parameter_ids
from compat.checkpoint.sources.saved.envelope import Envelope, Weights
from compat.checkpoint.sources.saved.rank_differences import differing_paths
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer
from compat.checkpoint.tensors.compare import same_value


def join_split_files(main: Ranked[Ranked[Envelope]], own: Ranked[Ranked[Envelope]]) -> Ranked[Ranked[Envelope]]:
    """`main` holds what the ranks share, whole in one file or in shards. `own` holds each rank's experts."""
    if main.numbers != own.numbers:
        raise own.incomplete(len(main))
    return replace(own, values=[_join_ranks(*pair) for pair in zip(main.values, own.values, strict=True)])


def _join_ranks(main: Ranked[Envelope], own: Ranked[Envelope]) -> Ranked[Envelope]:
    own.require_complete()
    if main.is_numbered and main.numbers != own.numbers:
        raise (main if len(main) <= len(own) else own).incomplete(max(len(main), len(own)))
    shared = main.values if main.is_numbered else main.values * len(own)
    return replace(own, values=[_join(*pair) for pair in zip(shared, own.values, strict=True)])


def _join(shared: Envelope, own: Envelope) -> Envelope:
    if not same_value(shared.counters, own.counters):
        raise MismatchError(f"is from another step than {shared.path}", file=own.path, advice=ONE_SAVE)
    weights = dict(own.weights)
    for path, held in shared.weights.items():
        experts = own.weights.get(path, Weights({}))
        weights[path] = replace(
            held,
            tensors=held.tensors | experts.tensors,
            others=experts.others | held.others,
            versions=held.versions | experts.versions,
            per_rank=frozenset(experts.tensors),
        )
    optimizers = own.optimizers | shared.optimizers
    for path in own.optimizers.keys() & shared.optimizers.keys():
        optimizers[path] = _join_optimizers(shared.optimizers[path], own.optimizers[path])
    only_with_experts = [] if shared.is_slim or own.is_slim else differing_paths(shared, own)
    return replace(
        own,
        tree=shared.tree,
        is_slim=shared.is_slim,
        differs_at=[*shared.differs_at, *own.differs_at, *only_with_experts],
        weights=weights,
        optimizers=optimizers,
        layouts=shared.layouts | own.layouts,
        storages=shared.storages + own.storages,
        joined=[shared.path],
    )


def _join_optimizers(shared: SavedOptimizer, own: SavedOptimizer) -> SavedOptimizer:
    """Both keep the ids of the whole optimizer."""
    if len(shared.plain["param_groups"]) != len(own.plain["param_groups"]):
        return shared
    groups = shared.plain["param_groups"]
    if parameter_ids(shared.plain) != parameter_ids(own.plain):
        pairs = zip(groups, own.plain["param_groups"], strict=True)
        groups = [{**first, "params": sorted({*first["params"], *second["params"]})} for first, second in pairs]
    plain = {"state": shared.plain["state"] | own.plain["state"], "param_groups": groups}
    wrapper_of = None if shared.wrapper_of is None else shared.wrapper_of | (own.wrapper_of or {})
    return replace(shared, ranks=[plain], wrapper_of=wrapper_of, flaw=shared.flaw or own.flaw)


def divide_keys(files: list[Envelope]) -> bool:
    """Whether each file has a state dict at the same place, and no two share a key."""
    at = next(iter(files[0].weights), None)
    if at is None or any(list(envelope.weights) != [at] or envelope.optimizers for envelope in files):
        return False
    keys = [key for envelope in files for key in (*envelope.weights[at].tensors, *envelope.weights[at].others)]
    return len(set(keys)) == len(keys)


def join_pieces(files: list[Envelope]) -> Envelope:
    """Files that each hold some keys of one state dict, as one envelope."""
    if not divide_keys(files):
        cause = f"is named as one of {len(files)} files that divide a state dict, and they do not hold one"
        advice = ONE_SAVE if files[0].weights else f"{ONE_SAVE} {or_weights_only()}"
        raise MismatchError(cause, file=files[0].path, advice=advice)
    first, (at,) = files[0], files[0].weights
    weights = Weights({}, is_known_whole=first.weights[at].is_known_whole)
    for envelope in files:
        weights.tensors |= envelope.weights[at].tensors
        weights.others |= envelope.weights[at].others
        weights.versions |= envelope.weights[at].versions
    state = {**(as_dict(member_at(first.tree, at)) or {}), **weights.tensors, **weights.others}
    return replace(
        first,
        tree=with_value(first.tree, at, state),
        weights={at: weights},
        storages=[storage for envelope in files for storage in envelope.storages],
        joined=[envelope.path for envelope in files[1:]],
        differs_at=[path for envelope in files[1:] for path in differing_paths(first, envelope)],
    )
