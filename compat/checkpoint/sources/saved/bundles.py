"""One file with lists of every rank's shards, as a script gathers them for `consolidate_shard_weights`."""

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.containers.trees import member_at, with_value
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved import keys
from compat.checkpoint.sources.saved.envelope import Envelope, LayoutCache, search_tree
from compat.checkpoint.sources.saved.plain_data import KeyPath, dotted


def ranks_in(envelope: Envelope) -> Ranked[Envelope] | None:
    """What each rank's own file would have held, if the models in this one are a list of ranks."""
    models = keys.model_paths(envelope)
    count = len(models)
    lists = {_list_above(path, envelope, count) for path in models}
    weights_at = lists.pop() if count > 1 and len(lists) == 1 else None
    if weights_at is None or not assumptions.LIST_OF_RANKS.search(dotted(weights_at)):
        return None
    others = (_list_above(path, envelope, count) for path in (*envelope.layouts, *envelope.optimizers))
    ranks, layouts = [], LayoutCache()
    paths = {weights_at, *(path for path in others if path is not None)}
    for rank in range(count):
        tree = envelope.tree
        for path in paths:
            tree = with_value(tree, path, member_at(tree, (*path, rank)))
        of_rank = Envelope(envelope.path, envelope.container, tree, storages=[] if rank else envelope.storages)
        ranks.append(search_tree(of_rank, layouts))
    return Ranked(ranks, [envelope.path] * count, list(range(count)), is_numbered=True)


def _list_above(path: KeyPath, envelope: Envelope, count: int) -> KeyPath | None:
    """The outermost list on the path that has an item for each rank. A dict that is keyed by rank counts too."""
    for depth in range(len(path)):
        holder = member_at(envelope.tree, path[:depth])
        is_list = isinstance(holder, list | tuple) and len(holder) == count
        if is_list or (isinstance(holder, dict) and holder.keys() == set(range(count))):
            return path[:depth]
    return None
