"""One model whose every rank wrote two files, as fairseq's mixture-of-experts branches do."""

from dataclasses import replace

from compat.checkpoint.advice import ONE_SAVE
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.optimizer import parameter_ids
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.saved.envelope import Envelope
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
        experts = own.weights[path].tensors if path in own.weights else {}
        weights[path] = replace(held, tensors=held.tensors | experts, per_rank=frozenset(experts))
    optimizers = own.optimizers | shared.optimizers
    for path in own.optimizers.keys() & shared.optimizers.keys():
        optimizers[path] = _join_optimizers(shared.optimizers[path], own.optimizers[path])
    return replace(
        own,
        tree=shared.tree,
        weights=weights,
        optimizers=optimizers,
        layouts=shared.layouts | own.layouts,
        storages=shared.storages + own.storages,
        joined=[shared.path],
    )


def _join_optimizers(shared: SavedOptimizer, own: SavedOptimizer) -> SavedOptimizer:
    """Both keep the ids of the whole optimizer."""
    if shared.wrapper_of is not None or len(shared.plain["param_groups"]) != len(own.plain["param_groups"]):
        return shared
    groups = shared.plain["param_groups"]
    if parameter_ids(shared.plain) != parameter_ids(own.plain):
        pairs = zip(groups, own.plain["param_groups"], strict=True)
        groups = [{**first, "params": sorted({*first["params"], *second["params"]})} for first, second in pairs]
    return replace(shared, ranks=[{"state": shared.plain["state"] | own.plain["state"], "param_groups": groups}])
