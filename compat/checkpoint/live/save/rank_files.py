"""Write a dcp folder, each rank its own chunks into a file of its own."""

import functools
import itertools
from collections.abc import Iterator

from compat.checkpoint.containers.dcp_folder import METADATA_NAME, nested
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import writing_to
from compat.checkpoint.live.save.merging import RankChunk
from compat.checkpoint.outputs import dcp, readback
from compat.checkpoint.outputs.dcp_items import dcp_tree, stored_items
from compat.checkpoint.outputs.destination import replaced_by
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.sent import staged_folder
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.ranks.writing import write_alone
from compat.checkpoint.stores.stage import Manifest, SequentialStage, Stage
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic


class RankFiles:
    """One rank's view of the folder. Every rank knows all chunks, and the first one alone has `extra`."""

    def __init__(self, output: Output, checkpoint: Checkpoint, team: Team) -> None:
        self._output = output
        self._team, self._content = team, checkpoint if team.is_first else None
        self._items = stored_items(dcp_tree(checkpoint))
        turns = itertools.cycle(range(team.size))
        for name, (path, value) in self._items.items():
            if isinstance(value, LazyTensor):
                self._items[name] = path, _in_chunks(value, turns)

    def write(self, stage: Stage) -> None:
        """Write this rank's file, and on the first rank the index. Then read both back, and commit."""
        team, reporting = self._team, writing_to(stage.destination)
        data = team.run(lambda: self._data_file(stage.generation))
        data_file = data.planned()
        sizes = dict(team.gather(lambda: (data_file.name, data_file.size)))
        replaced = functools.partial(replaced_by, self._output, OutputPlan([data_file], {}))
        manifest = Manifest([*sizes, METADATA_NAME], sum(sizes.values()), replaced, bool(stage.generation))
        team.on_first(reporting(lambda: stage.prepare(manifest)))
        checksums = team.run(reporting(lambda: write_alone([data_file], stage)))
        is_sent = isinstance(stage, SequentialStage)
        if is_sent:
            team.run(reporting(stage.folder.names))  # one listing tells the sizes of all ranks' files
        places = {}
        for rank_places in team.gather(lambda: data.places):
            places.update(rank_places)
        index = team.run(lambda: [dcp.planned_metadata(self._items, places)] if team.is_first or is_sent else [])
        team.on_first(reporting(lambda: write_alone(index, stage)))
        folder = staged_folder(stage, [data_file, *index], [*checksums, *([] for _ in index)])
        items = [item for item in self._items.values() if team.is_first or isinstance(item[1], LazyTensor)]
        plan = OutputPlan([data_file], {METADATA_NAME: nested(items)}, content=self._content)
        team.run(reporting(lambda: readback.require_as_planned(plan, folder, checksums)))
        team.on_first(lambda: stage.commit(manifest))

    def _data_file(self, generation: int) -> dcp.DataFile:
        rank = self._team.index
        data = dcp.DataFile(rank, generation)
        for name, (_, value) in self._items.items():
            if isinstance(value, Mosaic):
                tiles = [tile for tile in value.tiles if isinstance(tile[1], RankChunk) and tile[1].writer == rank]
                data.add_chunks(name, tiles)
            elif self._team.is_first:
                data.add_object(name, value)
        return data


def _in_chunks(tensor: LazyTensor, turns: Iterator[int]) -> Mosaic:
    """The tensor as a mosaic of `RankChunk`s. If all ranks have it, as with zeros, they take turns to write."""
    if isinstance(tensor, Mosaic):
        return tensor
    tiles = []
    for corner, tile in dcp.in_chunks(tensor).tiles:
        tiles.append((corner, RankChunk(tile.dtype, tile.shape, next(turns), tile)))
    return Mosaic(tensor.dtype, tensor.shape, tiles)
