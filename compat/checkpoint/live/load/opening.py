"""Read a source with the help of the live model, which stands in for `saved_model=`."""

import contextlib
import glob
import itertools
from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.live.load.renaming import BeforeRenaming
from compat.checkpoint.live.view.model import LiveModel, LiveTensor
from compat.checkpoint.live.view.optimizer import LiveOptimizer
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.named import Source
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.stores import Location


def read_for(source: Source, reading: Reading, model: LiveModel, optimizer: LiveOptimizer | None) -> Checkpoint:
    """Read a source with as much help from the live model as fits the files: its names, groups and splits."""
    files, reading = OpenSource(source), replace(reading, weights_only=optimizer is None)
    if reading.model is not None:
        return files.read(reading)
    groups = None if optimizer is None else list(map(_names_of, optimizer.groups))
    local = model.plain(groups, [] if optimizer is None else optimizer.settings)
    plain = local if reading.keep_experts else model.on_one_gpu(local)
    rules = _rules_of(model)
    names_only = replace(reading.with_all_names(), weights_only=True)
    if reading.rename and (saved := _first_that_fits(files, [names_only])) is not None:
        before = BeforeRenaming(saved, reading)
        local, plain = before.model(local), before.model(plain)
        rules = before.rules(rules)
    helped, ungrouped = replace(reading, model=plain), replace(reading, model=replace(plain, groups=None))
    try:
        checkpoint = files.read(helped)
    except (AmbiguousError, MismatchError):
        # The live model may differ from the saved one, so these rely on less of it.
        others = [] if groups is None else [ungrouped]
        if plain != local:  # flat shards without metadata hold one rank's experts
            others.append(replace(reading, model=local))
        if reading.tensor_parallel is None and any(tensor.split for tensor in model.tensors):
            others.append(replace(helped, tensor_parallel={glob.escape(name): rule for name, rule in rules.items()}))
        if (fitting := _first_that_fits(files, [*others, reading])) is None:
            raise
        return fitting
    if checkpoint.optimizer is not None and checkpoint.optimizer.names is None:
        return _first_that_fits(files, [ungrouped]) or checkpoint
    return _in_the_saved_order(checkpoint, files, reading, plain) if _has_flat_state(checkpoint) else checkpoint


def _names_of(tensors: list[LiveTensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _in_the_saved_order(as_live: Checkpoint, files: OpenSource, reading: Reading, plain: PlainModel) -> Checkpoint:
    """Read flat state in the model's order too, if the live optimizer has another."""
    position = {name: index for index, name in enumerate(plain.order)}
    groups = plain.groups or []
    usual = [sorted(group, key=position.__getitem__) for group in groups]
    if usual == groups:
        return as_live
    as_usual = _first_that_fits(files, [replace(reading, model=replace(plain, groups=usual))])
    return as_live if as_usual is None else _one_of(as_live, as_usual, groups, usual)


def _first_that_fits(files: OpenSource, readings: list[Reading]) -> Checkpoint | None:
    for reading in readings:
        with contextlib.suppress(CheckpointError):
            return files.read(reading)
    return None


def _has_flat_state(checkpoint: Checkpoint) -> bool:
    """Whether the optimizer state was saved with one position for each wrapper, and not for each parameter."""
    origin = checkpoint.origin.optimizer
    if checkpoint.optimizer is None or origin is None:
        return False
    is_per_wrapper = origin.saved_ids < len(checkpoint.optimizer.entries)
    return is_per_wrapper and origin.form in (OptimizerForm.FSDP_SHARDS, OptimizerForm.FLAT)


def _one_of(as_live: Checkpoint, as_usual: Checkpoint, groups: list[list[str]], usual: list[list[str]]) -> Checkpoint:
    """Choose between two readings of flat state, or refuse.

    Flat state is by position, and wrappers are often of one size. So the live order need not be the saved one.
    """
    if _places(as_live) == _places(as_usual):
        return as_live
    cause = "the optimizer's parameters are not in the model's order, and the saved state fits both orders"
    advice = "Pass saved_model= with a callable that returns the plain (model, optimizer) as the saving run built them."
    if list(map(_modules, groups)) == list(map(_modules, usual)):  # whole modules were moved, as wrappers could be
        raise AmbiguousError(cause, advice=advice)
    as_usual.findings.notice(f"The state is read in the model's order, as convert does: {cause}. Otherwise: {advice}")
    return as_usual


def _modules(group: list[str]) -> set[tuple[str, ...]]:
    """A group's names, module by module, without the order of the modules."""
    return {tuple(names) for _, names in itertools.groupby(group, parent)}


def _places(checkpoint: Checkpoint) -> dict[str, list[tuple[Location, int]]]:
    """Where in the files each parameter's state lies."""
    saved = checkpoint.optimizer
    if saved is None or not saved.names:
        return {}
    places: dict[str, list[tuple[Location, int]]] = {}
    for name, entry in zip(saved.names, saved.entries, strict=True):
        places[name] = []
        for tensor in tensors_in(entry):
            places[name] += [(storage.file.path, storage.offset) for storage in tensor.storages()]
    return places


def _rules_of(model: LiveModel) -> dict[str, Any]:
    """The rules of a plan by which the model's own layers would have split the parts that it saved."""
    rules: dict[str, Any] = {}
    for name, tensor in model.named.items():
        rules[name] = tensor.split.split._asdict() if tensor.split else "replicated"
    return rules
