"""Weights in several files: fairseq's shared and expert files, and files that divide a state dict's keys."""

from dataclasses import replace

from compat.checkpoint.advice import ONE_SAVE
from compat.checkpoint.containers.objects import as_dict
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.optimizer import parameter_ids
from compat.checkpoint.ranked import Ranked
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


def join_key_files(files: Ranked[Envelope]) -> Ranked[Envelope]:
    """Files that are numbered "N of M" and share no key, as one envelope. Any others stay as they are."""
    held = [envelope.weights.get(()) for envelope in files.values]
    keys = [key for own in held if own is not None for key in (*own.tensors, *own.others)]
    if files.total is None or len(files) == 1 or None in held or len(set(keys)) < len(keys):
        return files
    replace(files, word="file").require_complete()
    weights = Weights({key: tensor for own in held if own for key, tensor in own.tensors.items()})
    weights.others = {key: value for own in held if own for key, value in own.others.items()}
    storages = [storage for envelope in files.values for storage in envelope.storages]
    tree = {**(as_dict(files.first.tree) or {}), **weights.tensors, **weights.others}
    joined = replace(files.first, tree=tree, weights={(): weights}, storages=storages, joined=files.files[1:])
    return Ranked([joined], files.files[:1], [0])
