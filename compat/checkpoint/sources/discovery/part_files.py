"""The files and keys that were chosen as a checkpoint."""

from dataclasses import dataclass, field, replace

from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.plain_data import KeyPath
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer


@dataclass
class Place:
    """A structure that each rank's file has under the same keys."""

    envelopes: Ranked[Envelope]
    at: KeyPath

    @property
    def saved_optimizer(self) -> SavedOptimizer:
        """That of the first rank that has one."""
        return next(
            envelope.optimizers[self.at] for envelope in self.envelopes.values if self.at in envelope.optimizers
        )


@dataclass
class PartFiles:
    """One tensor-parallel part. Most checkpoints have only one."""

    main: Ranked[Envelope]
    weights_at: KeyPath | None  # None for a file of optimizer state alone
    optimizer: Place | None = None
    layout: Place | None = None
    side_files: dict[str, Envelope] = field(default_factory=dict)

    @property
    def file_sets(self) -> list[Ranked[Envelope]]:
        sets = [self.main, *(place.envelopes for place in (self.layout, self.optimizer) if place)]
        return list({id(envelopes): envelopes for envelopes in sets}.values())


def ranks_as_parts(ranks: Ranked[Envelope]) -> Ranked[Ranked[Envelope]]:
    return replace(ranks.map(lambda envelope: Ranked([envelope], [envelope.path], [0])), word="part")
