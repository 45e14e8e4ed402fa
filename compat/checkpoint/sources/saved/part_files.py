"""The files and keys that were chosen as a checkpoint."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import blaming
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.sources.saved import shard_signs
from compat.checkpoint.sources.saved.envelope import Envelope, Weights, require_readable
from compat.checkpoint.sources.saved.plain_data import KeyPath
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer
from compat.checkpoint.sources.saved.settings import settings_of
from compat.checkpoint.stores import Location
from compat.checkpoint.trainers import Trainer


@dataclass
class SavedAt:
    """Where a structure is saved: in each rank's file of a set, under the same keys."""

    envelopes: Ranked[Envelope]
    at: KeyPath

    @property
    def saved_optimizer(self) -> SavedOptimizer:
        """The optimizer state dict of the first rank that has one here."""
        return next(
            envelope.optimizers[self.at] for envelope in self.envelopes.values if self.at in envelope.optimizers
        )


@dataclass
class PartFiles:
    """The files of one tensor-parallel part. Most checkpoints have only one."""

    main: Ranked[Envelope]
    weights_at: KeyPath | None  # None for a file of optimizer state alone
    optimizer: SavedAt | None = None
    layout: SavedAt | None = None
    named: Location | None = None  # the one file with whole weights that the user named
    child: str = ""  # the path of the weights in the trainer's model, if --key chose only some
    holds_whole_tensors: bool = False  # there is evidence that vectors are no shards
    trainer: Trainer | None = None
    side_files: Mapping[str, Location] = field(default_factory=dict)
    cuts_rows: bool = False  # each rank's file has some rows of every parameter
    state: dict[str, Ranked[Envelope]] = field(default_factory=dict)  # schedulers and counters, by their key in `extra`

    @functools.cached_property
    def settings(self) -> dict[Any, Any]:
        """The model's settings, as the trainer saved them."""
        return settings_of(self.main.first)

    @property
    def file_sets(self) -> list[Ranked[Envelope]]:
        """The sets of files with the weights, the metadata and the optimizer state, each once."""
        sets = [self.main, *(place.envelopes for place in (self.layout, self.optimizer) if place)]
        return list({id(envelopes): envelopes for envelopes in sets}.values())


def structures(envelopes: Ranked[Envelope], kind: str, at: KeyPath | None) -> Ranked[Any]:
    """The weights, optimizers or layouts at one path, from the files that have them."""
    holders = envelopes.where(lambda envelope: at in getattr(envelope, kind))
    return holders.map(lambda envelope: getattr(envelope, kind)[at])


def part_weights(part: PartFiles, model: PlainModel | None) -> Ranked[Weights]:
    """Each rank's state dict, under the names of the unwrapped model."""
    weights = structures(part.main, "weights", part.weights_at)
    if weights.values:
        with blaming(weights.files[0]):
            require_readable(weights.first)
    if part.holds_whole_tensors:
        weights = weights.map(lambda of_rank: replace(of_rank, is_known_whole=True))
    if part.cuts_rows:
        weights = weights.map(lambda of_rank: replace(of_rank, is_row_slice=True))
    return weights.map(lambda of_rank: shard_signs.without_wrappers(of_rank, model))


def part_layouts(part: PartFiles) -> Ranked[Layout] | None:
    """Each rank's shard metadata, if there is any."""
    return None if part.layout is None else structures(part.layout.envelopes, "layouts", part.layout.at)
