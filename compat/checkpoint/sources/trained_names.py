"""Name optimizer state without a model, where a trainer's record says how its optimizer knew the parameters."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from compat.checkpoint.contents.advice import or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings
from compat.checkpoint.errors import AmbiguousError, MismatchError
from compat.checkpoint.models import config_files
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer
from compat.checkpoint.sources.schemes.optimizer_forms import ReadOptimizer
from compat.checkpoint.trainers.trainer import AsTrained, Trainer
from compat.checkpoint.transforms import heads
from compat.checkpoint.transforms.naming import renamed

Read = Callable[[Checkpoint], ReadOptimizer]  # the optimizer state, for these weights and this model


def read_as_trained(checkpoint: Checkpoint, trainer: Trainer, saved: SavedOptimizer, read: Read) -> ReadOptimizer:
    """Read optimizer state with what the trainer's record adds: its own names, or the order of its parameters."""
    has_one_group = len(saved.plain["param_groups"]) == 1
    has_names_of_weights = checkpoint.weights.keys() >= set(saved.listed_names or [""])
    path = checkpoint.origin.side_files.get(config_files.CONFIG)
    if trainer.as_trained is not None and not has_names_of_weights:
        trained = trainer.as_trained(checkpoint.weights, {} if path is None else config_files.read_object(path))
        if trained is not None:
            return _in_the_saved_form(checkpoint, trained, read)
    shows_order = not checkpoint.origin.container.holds_only_weights  # safetensors sorts the names
    if checkpoint.model is None and trainer.optimizes_in_order and has_one_group and shows_order:
        with contextlib.suppress(AmbiguousError, MismatchError):  # then only the user's model can tell
            read(replace(checkpoint, model=checkpoint.as_model(), findings=Findings()))
            return read(replace(checkpoint, model=checkpoint.as_model()))
    return read(checkpoint)


def _in_the_saved_form(checkpoint: Checkpoint, trained: AsTrained, read: Read) -> ReadOptimizer:
    """Read the state under the trainer's own names, and do to it what the trainer did to the weights."""
    as_trained = renamed(replace(checkpoint, model=None), lambda name: trained.names.get(name, name))
    as_trained.weights = {name: as_trained.weights[name] for name in trained.order}
    outcome = read(replace(as_trained, model=as_trained.as_model()))
    if outcome.state is None or outcome.state.names is None:
        raise MismatchError(
            "has optimizer state that does not fit the model that its trainer builds", advice=or_weights_only()
        )
    saved_name = {name: saved for saved, name in trained.names.items()}
    as_trained = renamed(replace(as_trained, optimizer=outcome.state), lambda name: saved_name.get(name, name))
    if trained.rotary_head_rows is not None:
        as_trained = heads.pairs_to_halves(
            as_trained, lambda name: ".q_proj." in name or ".k_proj." in name, trained.rotary_head_rows
        )
    assert as_trained.optimizer is not None and as_trained.optimizer.names is not None
    entries = dict(zip(as_trained.optimizer.names, as_trained.optimizer.entries, strict=True))
    place = {name: index for index, name in enumerate(trained.names)}
    names = []
    for group in as_trained.optimizer.by_group(list(entries)):
        names += sorted(group, key=place.__getitem__)
    checkpoint.findings.notice(
        "The optimizer state has been given the names and the order of rows that the weights have."
    )
    return outcome._replace(state=replace(as_trained.optimizer, names=names, entries=[entries[name] for name in names]))
