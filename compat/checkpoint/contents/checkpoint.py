"""The one form between sources and outputs."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compat.checkpoint.containers.kinds import TORCH_ZIP, ContainerKind
from compat.checkpoint.containers.objects import StateDict, tensors_in
from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.errors import CheckpointError, DamagedError, MissingError, printable
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.layouts.splits import Rule
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage


class Group(NamedTuple):
    """A parameter group of an optimizer, without its members."""

    settings: dict[str, Any]
    size: int


@dataclass
class OptimizerState:
    """A plain optimizer's state. `entries` and `names` run through the groups in the plain optimizer's order."""

    groups: list[Group]
    entries: list[Entry]
    names: list[str] | None = None
    positional: bool = False  # keyed by position in `pt`, as ZeroRedundancyOptimizer needs it

    def by_group(self, values: Sequence[Any]) -> list[list[Any]]:
        """Turn one value per parameter into one list per group."""
        remaining = iter(values)
        return [list(itertools.islice(remaining, group.size)) for group in self.groups]

    def state_dict(self, *, positional: bool, with_param_names: bool) -> dict[str, Any]:
        """The state as `Optimizer.load_state_dict` takes it: keyed by name where it has names, unless `positional`."""
        keys = range(len(self.entries)) if positional or self.names is None else self.names
        groups = [
            {**group.settings, "params": members}
            for group, members in zip(self.groups, self.by_group(keys), strict=True)
        ]
        if with_param_names and self.names is not None:
            for group, names in zip(groups, self.by_group(self.names), strict=True):
                group["param_names"] = names
        state = {key: entry for key, entry in zip(keys, self.entries, strict=True) if entry}
        return {"state": state, "param_groups": groups}


RANK_EXTRAS = "rank_extras"  # the key beside "model", "optimizer" and "extra" in our files


class RankExtras(NamedTuple):
    """What the ranks of one `save` passed as `extra`, where that differed between them."""

    world_size: int  # of the job, which may have had more ranks than took part
    ranks: list[int]  # the global ranks that took part
    extras: list[dict[Any, Any] | None]  # of each of them; None stands for the first rank's

    @classmethod
    def parse(cls, stored: Any) -> "RankExtras | None":
        if stored is None:
            return None
        with contextlib.suppress(TypeError):
            parsed = cls(**stored)
            if len(parsed.ranks) == len(parsed.extras) and all(isinstance(one, dict | None) for one in parsed.extras):
                return parsed
        raise DamagedError(f"is corrupt: its {RANK_EXTRAS} are malformed")


@dataclass
class Findings:
    """What the user should know, and the checks that have to read values and so wait until values are wanted."""

    allows_partial: bool = False  # the user takes the files as they are
    is_partial: bool = False  # and they show that the model has more
    is_checked: bool = True
    notices: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    not_kept: list[str] = field(default_factory=list)
    never_kept: list[str] = field(default_factory=list)  # those of `not_kept` that --keep-layout loses too
    unequal_copies: set[str] = field(default_factory=set)  # tensors of which only the first rank's or part's is kept
    checks: list[Callable[[], None]] = field(default_factory=list)
    _lines: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)  # all so far, by kind

    def notice(self, text: str) -> None:
        """Tell the user something. A line that was added before is not repeated."""
        self._add("notice", self.notices, text)

    def assume(self, text: str, *, as_notice_too: bool = False) -> None:
        """State a choice that changes tensors, and that the files cannot confirm."""
        self._add("assumed", self.assumed, text)
        if as_notice_too:
            self.notice(text)

    def unchecked(self, text: str) -> None:
        """State what could not be checked. The output is then not called verified."""
        self.is_checked = False
        self.notice(text)

    def lack(self, refusal: CheckpointError) -> None:
        """Raise a refusal for something that is missing, or state it if the user takes the files as they are."""
        refusal = refusal.again()
        if not isinstance(refusal, MissingError):
            raise refusal
        if not self.allows_partial:
            refusal.advice += f" To take the files as they are, pass {option('partial')}."
            raise refusal
        self.is_partial = True
        self.notice(f"This is a partial model. {refusal.file or 'The source'}: {refusal.cause}.")

    def drop(self, what: str, why: str, *, in_any_envelope: bool = False) -> None:
        """Name what the output lacks. Most of it stays in the source's own envelope, unless `in_any_envelope`."""
        if self._add("not kept", self.not_kept, f"{what}: {why}") and in_any_envelope:
            self.never_kept.append(self.not_kept[-1])

    def _add(self, kind: str, lines: list[str], text: str) -> bool:
        """Add a line, and tell whether it is new."""
        line = printable(text)
        is_new = (kind, line) not in self._lines
        if is_new:
            self._lines.add((kind, line))
            lines.append(line)
        return is_new

    def check(self, check: Callable[[], None], *, now: bool = False) -> None:
        """Keep a check that reads values until `run_checks`, or with `now` run it at once."""
        if now:
            check()
        else:
            self.checks.append(check)

    def run_checks(self) -> None:
        """Run the checks that were kept, and any that those add."""
        while self.checks:
            checks, self.checks = self.checks, []
            for check in checks:
                check()


class WeightsForm(enum.Enum):
    """How the files hold the weights. The values are only for reports."""

    ABSENT = "optimizer state without weights"
    WHOLE = "whole weights"
    GATHERED = "whole weights from FSDP"
    FLAT = "flat parameters, from FlattenParamsWrapper or FSDP on one rank"
    FSDP_SHARDS = "FSDP shards"
    SHARDED_TENSORS = "sharded tensors of torch's FSDP"
    ROW_SLICES = "each rank's rows of every tensor"
    DCP_SHARDS = "shards of torch.distributed.checkpoint"

    @property
    def is_cut(self) -> bool:
        """Whether the files hold the weights as flat tensors or in shards."""
        return self in (WeightsForm.FLAT, WeightsForm.FSDP_SHARDS, WeightsForm.SHARDED_TENSORS, WeightsForm.ROW_SLICES)


class OptimizerForm(enum.Enum):
    """How the files hold the optimizer state. The values are only for reports."""

    BY_NAME = "state by name"
    BY_POSITION = "state by position, from consolidated OSS or a plain optimizer"
    GATHERED = "gathered FSDP state"
    FLAT = "flat state"
    FSDP_SHARDS = "FSDP shards"
    OSS_CONSOLIDATED = "consolidated OSS state of {ranks} ranks, generation {generation}"
    OSS_SHARES = "OSS state of {ranks} ranks"
    ONE_RANK_ONLY = "one rank's shard only"


@dataclass
class OptimizerOrigin:
    """What the files held of the optimizer."""

    form: OptimizerForm
    ranks: int = 1  # only of OSS
    generation: int = 4  # of OSS's state dict
    saved_ids: int = 0  # in one file; fewer than the parameters if those were flattened
    surplus: list[str] = field(default_factory=list)  # keys that belong to no parameter, and are in `extra`

    def __str__(self) -> str:
        return self.form.value.format(ranks=self.ranks, generation=self.generation)


@dataclass
class Origin:
    """Where a checkpoint came from, and in which form."""

    weights_form: WeightsForm = WeightsForm.WHOLE
    optimizer: OptimizerOrigin | None = None
    ranks: int = 1
    parts: int = 1  # of tensor parallelism
    splits: dict[str, Rule] = field(default_factory=dict)  # by name: how the parts held it, or the user's plan
    files: list[Location] = field(default_factory=list)
    members: list[Location] = field(default_factory=list)  # further files, which an index among those lists
    ignored: list[Location] = field(default_factory=list)
    side_files: dict[str, Location] = field(default_factory=dict)  # the config and the tokenizer, by their names
    borrowed: frozenset[str] = frozenset()  # those of the side files that are a base's or a given config's
    unused_tokenizer: dict[str, Location] = field(default_factory=dict)  # theirs, where the source has its own
    md5: dict[Location, str] = field(default_factory=dict)  # of files, as a checklist states it
    from_base: int | None = None  # how many of the tensors a base gave
    names_in_base: list[str] = field(default_factory=list)  # a pattern of `--rename` may match only these
    is_head_tie_assumed: bool = False  # a fine-tune has only one of the head and the embedding, which its base ties
    has_all_experts: bool = False  # however many rows the gates have
    storages: list[Storage] = field(default_factory=list)  # all of the files' storages, used or not
    container: ContainerKind = TORCH_ZIP  # of the first file
    weights_at: tuple[Any, ...] = ()  # the keys that lead to the weights in it
    shard_paths: list[tuple[Any, ...]] = field(default_factory=list)  # those that lead to shards that were not joined
    trainer: str | None = None
    settings: dict[Any, Any] = field(default_factory=dict)  # of the model, as the trainer saved them
    module_state: dict[str, Any] = field(default_factory=dict)  # as saved, before it became plain data
    keeps_types: bool = True  # False if the values in it became plain data when they were written
    without_fairscale: str | None = None  # the trainer's advice for files that need no conversion
    is_ours: bool = False  # we wrote it
    is_native: bool = False  # stock torch can use it as it is
    # The inverse of reading: a checkpoint's content in the envelope that this source has.
    in_own_envelope: "Callable[[Checkpoint], Any] | None" = None

    @property
    def optimizer_form(self) -> OptimizerForm | None:
        return None if self.optimizer is None else self.optimizer.form

    @property
    def kind(self) -> str:
        """The form of the weights, in words."""
        each = f"{self.parts} tensor-parallel parts, each of " if self.parts > 1 else ""
        return each + self.weights_form.value


@dataclass
class Checkpoint:
    """Weights under the plain model's names, in its order. An alias in `ties` is in `weights` too."""

    weights: dict[str, LazyTensor]
    optimizer: OptimizerState | None = None
    ties: dict[str, str] = field(default_factory=dict)  # alias to owner
    extra: dict[Any, Any] = field(default_factory=dict)
    rank_extras: RankExtras | None = None
    buffers: set[str] = field(default_factory=set)  # the weights that are known not to be parameters
    module_state: dict[str, Any] = field(default_factory=dict)  # from `get_extra_state`
    module_versions: dict[str, Any] = field(default_factory=dict)  # a state dict's `_metadata`
    model: PlainModel | None = None
    origin: Origin = field(default_factory=Origin)
    findings: Findings = field(default_factory=Findings)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.weights.items()}

    def as_model(self) -> PlainModel:
        """A model that has these weights in this order. It stands in where the user gives none."""
        buffers = {name: shape for name, shape in self.shapes.items() if name in self.buffers}
        parameters = {
            name: ModelParameter(shape, True, self.ties.get(name, name))
            for name, shape in self.shapes.items()
            if name not in buffers
        }
        return PlainModel(parameters, buffers, [*self.weights, *self.module_state], must_match=False)

    def state_dict(self) -> StateDict:
        state = StateDict({**self.weights, **self.module_state})
        if self.module_versions:
            state.attributes = {"_metadata": StateDict(self.module_versions)}
        return state

    def extra_entries(self) -> dict[str, Any]:
        """The entries of our files besides "model" and "optimizer"."""
        if self.rank_extras is None:
            return {"extra": self.extra}
        return {"extra": self.extra, RANK_EXTRAS: self.rank_extras._asdict()}

    def tensors(self) -> list[LazyTensor]:
        """Every tensor of the content, each once."""
        held: list[object] = [self.weights, self.module_state, self.extra_entries()]
        if self.optimizer is not None:
            held += [self.optimizer.entries, [group.settings for group in self.optimizer.groups]]
        return list(tensors_in(held))

    def storages(self) -> list[Storage]:
        """The storages that the content comes from, each once."""
        return list(dict.fromkeys(storage for tensor in self.tensors() for storage in tensor.storages()))


def step_of(entry: Entry) -> float | None:
    """The step count in one parameter's state, if it has one."""
    step = entry.get("step")
    if isinstance(step, LazyTensor):
        return step.item() if step.numel == 1 else None
    return step if isinstance(step, int | float) else None
