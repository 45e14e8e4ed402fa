"""Under hybrid sharding, every shard group holds the same shards. One group's files are enough."""

from collections import Counter
from dataclasses import replace

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.layouts.fsdp import Layout, shard_size
from compat.checkpoint.sources.saved.envelope import Envelope, Weights
from compat.checkpoint.sources.saved.part_files import PartFiles, SavedAt
from compat.checkpoint.tensors.compare import recorded_checksum


def one_shard_group(part: PartFiles, weights: Ranked[Weights], layout: Layout, findings: Findings) -> PartFiles:
    """The part as it is, unless its files are several equal copies of a whole set of shards."""
    units = [unit for unit in layout.units if unit.key in weights.first.tensors]

    def fits(ranks: int) -> bool:
        return all(weights.first.tensors[unit.key].numel == shard_size(unit.numel, ranks) for unit in units)

    if fits(len(weights)):
        return part
    checksums = [tuple(recorded_checksum(rank.tensors[unit.key]) for unit in units) for rank in weights.values]
    copies = Counter(checksums)
    if not fits(len(copies)) or len(set(copies.values())) > 1 or None in checksums[0]:
        return part
    kept = [weights.numbers[checksums.index(distinct)] for distinct in copies]
    findings.notice(f"The files are {len(weights) // len(kept)} replicas of the same shards, and the first is used.")

    def narrowed(envelopes: Ranked[Envelope]) -> Ranked[Envelope]:
        if envelopes.numbers != weights.numbers:
            return envelopes
        of_group = [envelopes.values[envelopes.numbers.index(number)] for number in kept]
        return replace(
            envelopes,
            values=of_group,
            files=[envelope.path for envelope in of_group],
            numbers=list(range(len(of_group))),
            total=None,
        )

    sets = {id(envelopes): narrowed(envelopes) for envelopes in part.file_sets}
    optimizer, metadata = (
        place and SavedAt(sets[id(place.envelopes)], place.at) for place in (part.optimizer, part.layout)
    )
    return replace(part, main=sets[id(part.main)], optimizer=optimizer, layout=metadata)
