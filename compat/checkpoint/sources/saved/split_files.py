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


def join_split_files(main: Ranked[Ranked[Envelope]], experts: Ranked[Ranked[Envelope]]) -> Ranked[Ranked[Envelope]]:
    """Give each rank one envelope with what the ranks share and with its experts.

    `main` holds what they share, whole in one file or in shards.
    """
    if main.numbers != experts.numbers:
        raise experts.incomplete(len(main))
    return replace(experts, values=[_join_ranks(*pair) for pair in zip(main.values, experts.values, strict=True)])


def _join_ranks(main: Ranked[Envelope], experts: Ranked[Envelope]) -> Ranked[Envelope]:
    experts.require_complete()
    if main.is_numbered and main.numbers != experts.numbers:
        raise (main if len(main) <= len(experts) else experts).incomplete(max(len(main), len(experts)))
    shared = main.values if main.is_numbered else main.values * len(experts)
    return replace(experts, values=[_join(*pair) for pair in zip(shared, experts.values, strict=True)])


def _join(shared: Envelope, experts: Envelope) -> Envelope:
    if not same_value(shared.counters, experts.counters):
        raise MismatchError(f"is from another step than {shared.path}", file=experts.path, advice=ONE_SAVE)
    weights = dict(experts.weights)
    for path, held in shared.weights.items():
        expert_weights = experts.weights.get(path, Weights({}))
        weights[path] = replace(
            held,
            tensors=held.tensors | expert_weights.tensors,
            others=expert_weights.others | held.others,
            versions=held.versions | expert_weights.versions,
            per_rank=frozenset(expert_weights.tensors),
        )
    optimizers = experts.optimizers | shared.optimizers
    for path in experts.optimizers.keys() & shared.optimizers.keys():
        optimizers[path] = _join_optimizers(shared.optimizers[path], experts.optimizers[path])
    only_with_experts = [] if shared.is_slim or experts.is_slim else differing_paths(shared, experts)
    return replace(
        experts,
        tree=shared.tree,
        is_slim=shared.is_slim,
        differs_at=[*shared.differs_at, *experts.differs_at, *only_with_experts],
        weights=weights,
        optimizers=optimizers,
        layouts=shared.layouts | experts.layouts,
        storages=shared.storages + experts.storages,
        joined=[shared.path],
    )


def _join_optimizers(shared: SavedOptimizer, experts: SavedOptimizer) -> SavedOptimizer:
    """Both keep the ids of the whole optimizer."""
    if len(shared.plain["param_groups"]) != len(experts.plain["param_groups"]):
        return shared
    groups = shared.plain["param_groups"]
    if parameter_ids(shared.plain) != parameter_ids(experts.plain):
        pairs = zip(groups, experts.plain["param_groups"], strict=True)
        groups = [{**first, "params": sorted({*first["params"], *second["params"]})} for first, second in pairs]
    plain = {"state": shared.plain["state"] | experts.plain["state"], "param_groups": groups}
    wrapper_of = None if shared.wrapper_of is None else shared.wrapper_of | (experts.wrapper_of or {})
    return replace(shared, ranks=[plain], wrapper_of=wrapper_of, flaw=shared.flaw or experts.flaw)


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
