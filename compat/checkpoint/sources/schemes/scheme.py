"""What a way of cutting a model over ranks has to provide."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from compat.checkpoint.combining.fsdp_shards import Placed
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Checkpoint, WeightsForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class RankWeights:
    """The state dicts of all ranks, with what else the files and the user say about them."""

    ranks: Ranked[Weights]
    layouts: Ranked[Layout] | None
    keep_experts: bool
    named: int = 0  # the position of the file that the user named: of whole weights, the output has its copy
    ties: dict[str, str] = field(default_factory=dict)  # alias to owner, from the trainer's settings
    expert_count: int | None = None  # from the same

    @property
    def layout(self) -> Layout | None:
        return None if self.layouts is None else self.layouts.first


class Joined(NamedTuple):
    """What a scheme has learned, besides the weights that it put into the checkpoint."""

    form: WeightsForm
    units: list[Placed] | None = None  # of shards or flat weights, in the order of the wrapped model's `parameters()`
    knows_order: bool = True  # whether the files show the order of the plain model's parameters
    experts: Mapping[str, tuple[str, ...]] = {}  # for a name in the files, the name of each rank's own in the output


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """One way to cut a model over ranks. `join` puts the whole weights into the checkpoint."""

    recognise: Callable[[Weights, Layout | None, PlainModel | None], bool]  # by the first rank's state dict
    needs_other_ranks: Callable[[Weights, Collection[Layout], PlainModel | None], bool]  # as far as one file tells
    needs_every_rank: bool = True  # False if a rank's file may have no weights
    # The tensors that have one shape and dtype in all files of a save.
    alike_on_all_ranks: Callable[[Weights], Mapping[str, LazyTensor]] = lambda weights: weights.tensors
    with_plain_names: Callable[[Weights], Weights] = lambda weights: weights  # if its wrappers add more to them
    join: Callable[[Checkpoint, RankWeights], Joined]
