"""`--keep-layout`: the source's own envelope with whole tensors in it, for the trainer that wrote it."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.objects import Foreign, Size, StateDict, as_dict, descendants
from compat.checkpoint.containers.trees import REMOVE, member_at, with_value
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState, step_of
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, exchange_leaves
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.part_files import PartFiles, part_layouts, part_weights
from compat.checkpoint.sources.saved.plain_data import KeyPath, dotted
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer


def tree_in_own_envelope(part: PartFiles, checkpoint: Checkpoint) -> Any:
    """The first file of `part`, with the checkpoint's content in place of its own."""
    findings, envelope = checkpoint.findings, part.main.first
    findings.not_kept[:] = findings.never_kept  # whatever could not become plain data is kept here
    changes = _changes(part, checkpoint)
    tree = envelope.tree
    if part.weights_at is not None:
        tree = with_value(tree, part.weights_at, _weights(checkpoint, part))
    for path in sorted(changes, key=lambda path: changes[path] is REMOVE):
        if changes[path] is REMOVE:
            findings.drop(dotted(path), "it is one rank's shard, or optimizer state that was not converted")
        tree = with_value(tree, path, changes[path])
    _report_other_files(part, checkpoint)
    tree = envelope.trainer.restore(tree) if envelope.trainer else tree
    if kinds := sorted({value.kind for value in descendants(tree) if isinstance(value, Foreign)}):
        findings.notice(
            f"Objects are written back as they came, so loading needs weights_only=False: {listing(kinds, None)}."
        )
    return tree


def _report_other_files(part: PartFiles, checkpoint: Checkpoint) -> None:
    """Name the schedulers and counters that came from other files than the weights'. They are not written."""
    envelope = part.main.first
    kept = set(as_dict(envelope.tree) or ())
    if envelope.has_native_keys:
        kept.update(envelope.tree["extra"])
    if part.optimizer is not None:  # what it holds besides its state stays with it
        kept.add(dotted(part.optimizer.at) if part.optimizer.at else "optimizer")
    if elsewhere := [key for key in checkpoint.extra if key not in kept]:
        why = f"in another file than the weights; keep that file, or convert without {option('keep_layout')}"
        checkpoint.findings.drop(listing(elsewhere, None), why, in_any_envelope=True)


def _changes(part: PartFiles, checkpoint: Checkpoint) -> dict[KeyPath, Any]:
    """What takes the place of the shards, the metadata and the optimizers in the envelope."""
    layouts = part_layouts(part)
    layout = None if layouts is None else layouts.first
    changes: dict[KeyPath, Any] = dict.fromkeys([*checkpoint.origin.shard_paths, *part.main.first.optimizers], REMOVE)
    if part.layout is not None and part.layout.envelopes is part.main and layout is not None:
        changes[part.layout.at] = _metadata_of_one_rank(checkpoint, layout) or REMOVE
    if part.optimizer is None or checkpoint.optimizer is None:
        return changes
    is_inside = part.optimizer.envelopes is part.main
    if is_inside or part.weights_at:
        at = part.optimizer.at if is_inside else ("optimizer",)
        changes[at] = _optimizer(checkpoint.optimizer, part.optimizer.saved_optimizer, part, layout)
    else:
        why = f"a bare state dict has no place for it; convert without {option('keep_layout')}"
        checkpoint.findings.drop("the optimizer state", why)
    return changes


def _weights(checkpoint: Checkpoint, part: PartFiles) -> Any:
    """The whole weights as a state dict with the prefix and the other items that the source's had."""
    envelope, at = part.main.first, part.weights_at or ()
    saved, plain = envelope.weights[at], part_weights(part, checkpoint.model).first
    # The loader of a script that saved its DistributedDataParallel wrapper wants that prefix again.
    saved_key, plain_name = next(iter(saved.tensors)), next(iter(plain.tensors))
    prefix = (part.child and f"{part.child}.") + names.unwrapped(saved_key).removesuffix(plain_name)
    weights = StateDict({prefix + name: value for name, value in checkpoint.state_dict().items()})
    if versions := checkpoint.module_versions:  # without them, a module's load hook takes its state for an old one
        prefixed = {names.join(prefix.removesuffix("."), path): version for path, version in versions.items()}
        weights.attributes = {"_metadata": StateDict(prefixed)}
    held = member_at(envelope.tree, at)
    weights |= {
        key: value
        for key, value in (as_dict(held) or {}).items()
        if key not in saved.tensors and key not in saved.others
    }
    return weights if isinstance(held, StateDict) else dict(weights)


def _optimizer(
    optimizer: OptimizerState, saved: SavedOptimizer, part: PartFiles, layout: Layout | None
) -> dict[str, Any]:
    """The whole optimizer state in the form that the source's trainer loads."""
    trainer = part.main.first.trainer
    if isinstance(next(filter(None, (entry.get("step") for entry in saved.entries)), None), int | float):
        # Optimizers of that time count in numbers, and today's accept one.
        steps = [{"step": int(step)} if (step := step_of(entry)) is not None else {} for entry in optimizer.entries]
        optimizer = replace(
            optimizer, entries=[entry | step for entry, step in zip(optimizer.entries, steps, strict=True)]
        )
    if trainer is not None and trainer.gathers_optimizer and layout is not None and layout.units:
        return saved.surplus | _gathered(optimizer, layout)
    return saved.plain_surplus | optimizer.state_dict(positional=True, with_param_names=False)


def _gathered(optimizer: OptimizerState, layout: Layout) -> dict[str, Any]:
    """The form of `gather_full_optim_state_dict()`."""
    members = []  # each parameter's name, with the number of its wrapper
    for number, wrapper in enumerate(wrapper for wrapper in layout.wrappers if wrapper.units):
        members += [(member.name, number) for unit in wrapper.units for member in unit.members]
    state = dict(zip(optimizer.names or (), optimizer.entries, strict=False))
    if len(optimizer.groups) != 1 or not state.keys() <= {name for name, _ in members} or optimizer.names is None:
        cause = "gathered optimizer state has one group and no experts, and this optimizer does not fit that"
        raise UnsupportedError(
            cause, advice=f"Convert without {option('keep_layout')}, or pass {option('weights_only')}."
        )
    entries = [state.get(name, {}) for name, _ in members]
    entries = [entry | {"step": int(step)} if (step := step_of(entry)) is not None else entry for entry in entries]
    return {
        "state": {index: entry for index, entry in enumerate(entries) if entry},
        "param_groups": [{**optimizer.groups[0].settings, "params": list(range(len(members)))}],
        "param_id_map": {index: wrapper if entries[index] else None for index, (_, wrapper) in enumerate(members)},
        "uncollected_local_ids": [],
    }


def _metadata_of_one_rank(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any] | None:
    """What a run on one rank would have written. It says in which order gathered state lists the parameters."""
    weights = checkpoint.weights
    if not all(member.name in weights for unit in layout.units for member in unit.members):
        return None
    entries = []
    for wrapper in layout.wrappers:
        skip = len(wrapper.path) + bool(wrapper.path)
        units = {
            unit.key[skip:]: {
                "names": [member.name[skip:] for member in unit.members],
                "shapes": [Size(weights[member.name].shape) for member in unit.members],
                "numels": [weights[member.name].numel for member in unit.members],
                "padding": 0,
            }
            for unit in wrapper.units
        }
        ties = [exchange_leaves(owner[skip:], alias[skip:]) for owner, alias in wrapper.ties]
        entries.append(
            {"fsdp_path": wrapper.path, "params": units, "no_broadcast_optim_state": False, "shared_param_info": ties}
        )
    return {"param_metadata": entries, "buffer_names": list(layout.buffer_names)}
