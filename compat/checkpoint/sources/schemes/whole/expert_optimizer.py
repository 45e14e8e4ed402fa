"""Join ranks that each saved whole state for the parameters that they share, and for their own experts."""

from collections.abc import Mapping
from dataclasses import replace

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.sources.schemes.fsdp.optimizer import in_plain_order

ExpertNames = Mapping[str, tuple[str, ...]]  # for a name in the files, the name of each rank's own in the output


def as_one_rank_had_it(checkpoint: Checkpoint, experts: ExpertNames) -> Checkpoint:
    """The checkpoint with only the first rank's experts, under the names in the files."""
    local = {by_rank[0]: name for name, by_rank in experts.items()}
    others = {name for by_rank in experts.values() for name in by_rank[1:]}
    weights = {local.get(name, name): tensor for name, tensor in checkpoint.weights.items() if name not in others}
    buffers = {local.get(name, name) for name in checkpoint.buffers - others}
    model = None if checkpoint.model is None else _without(checkpoint.model, others)
    return replace(checkpoint, weights=weights, buffers=buffers, model=model)


def _without(model: PlainModel, names: set[str]) -> PlainModel:
    parameters = {name: parameter for name, parameter in model.parameters.items() if name not in names}
    groups = model.groups and [[name for name in group if name not in names] for group in model.groups]
    return replace(model, parameters=parameters, groups=groups)


def join_ranks(checkpoint: Checkpoint, ranks: Ranked[OptimizerState], experts: ExpertNames) -> OptimizerState:
    """One optimizer over all experts. Each rank's state is named as in its file."""
    first = ranks.first
    ranks.require_same(
        lambda of_rank: (of_rank.names, of_rank.groups), lambda *_: "its optimizer has other groups or settings"
    )
    states = ranks.map(lambda of_rank: dict(zip(of_rank.names or (), of_rank.entries, strict=True)))
    shared = states.map(lambda of_rank: {name: entry for name, entry in of_rank.items() if name not in experts})
    checkpoint.findings.check(
        lambda: shared.require_same(dict, lambda *_: "its optimizer state differs", f"{ONE_SAVE} {or_weights_only()}")
    )
    state: dict[str, Entry] = dict(shared.first)
    for name in experts.keys() & states.first.keys():
        state |= dict(zip(experts[name], (of_rank[name] for of_rank in states.values), strict=False))
    groups, names = [], []
    for group, members in zip(first.groups, first.by_group(first.names or ()), strict=True):
        with_all_experts = [each for name in members for each in experts.get(name, (name,))]
        groups.append(Group(group.settings, len(with_all_experts)))
        names += in_plain_order(checkpoint, with_all_experts)
    if lacking := [name for name in names if name not in state]:
        checkpoint.findings.notice(
            f"The files hold optimizer state for only the first ranks' experts, and none for {listing(lacking, None)}."
        )
    return OptimizerState(groups, [state.get(name, {}) for name in names], names)
