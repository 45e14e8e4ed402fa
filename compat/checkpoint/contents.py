"""The one form between sources and outputs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from compat.checkpoint.containers.objects import StateDict, tensors_in
from compat.checkpoint.errors import printable
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage

if TYPE_CHECKING:
    from compat.checkpoint.plain_model import PlainModel
    from compat.checkpoint.sources.discovery.part_files import PartFiles


class Group(NamedTuple):
    settings: dict[str, Any]
    size: int


@dataclass
class OptimizerState:
    """`entries` and `names` run through the groups in the plain optimizer's order."""

    groups: list[Group]
    entries: list[Entry]
    names: list[str] | None = None
    positional: bool = False  # keyed by position in `pt`, as ZeroRedundancyOptimizer needs it

    def split(self, values: Sequence[Any]) -> list[list[Any]]:
        """One value per parameter, as one list per group."""
        remaining = iter(values)
        return [list(itertools.islice(remaining, group.size)) for group in self.groups]

    def state_dict(self, *, positional: bool, with_param_names: bool) -> dict[str, Any]:
        keys = range(len(self.entries)) if positional or self.names is None else self.names
        groups = [{**group.settings, "params": own} for group, own in zip(self.groups, self.split(keys), strict=True)]
        if with_param_names and self.names is not None:
            for group, names in zip(groups, self.split(self.names), strict=True):
                group["param_names"] = names
        state = {key: entry for key, entry in zip(keys, self.entries, strict=True) if entry}
        return {"state": state, "param_groups": groups}


@dataclass
class Findings:
    """What the user should know, and the checks that have to read values and so wait until values are wanted."""

    notices: list[str] = field(default_factory=list)
    not_kept: list[str] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)

    def notice(self, text: str) -> None:
        if printable(text) not in self.notices:
            self.notices.append(printable(text))

    def drop(self, what: str, why: str) -> None:
        if printable(f"{what}: {why}") not in self.not_kept:
            self.not_kept.append(printable(f"{what}: {why}"))

    def check(self, check: Callable[[], None], *, now: bool = False) -> None:
        if now:
            check()
        else:
            self.checks.append(check)

    def run_checks(self) -> None:
        while self.checks:
            self.checks.pop(0)()


@dataclass
class Origin:
    kind: str = ""
    optimizer_kind: str | None = None
    ranks: int = 1
    parts: "list[PartFiles]" = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)  # all of the files' storages, used or not
    shard_paths: list[tuple] = field(default_factory=list)  # in the first file, of shards that were not joined
    format: str = "pt"
    framework: str | None = None
    is_native: bool = False  # stock torch can use it as it is


@dataclass
class Checkpoint:
    """Weights under the plain model's names, in its order. An alias in `ties` is in `weights` too."""

    weights: dict[str, LazyTensor]
    optimizer: OptimizerState | None = None
    ties: dict[str, str] = field(default_factory=dict)  # alias to owner
    extra: dict[Any, Any] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)  # the weights that are known not to be parameters
    module_state: dict[str, Any] = field(default_factory=dict)  # from `get_extra_state`
    module_versions: dict[str, Any] = field(default_factory=dict)  # a state dict's `_metadata`
    model: "PlainModel | None" = None
    origin: Origin = field(default_factory=Origin)
    findings: Findings = field(default_factory=Findings)

    def state_dict(self) -> StateDict:
        state = StateDict({**self.weights, **self.module_state})
        if self.module_versions:
            state.attributes = {"_metadata": StateDict(self.module_versions)}
        return state

    def storages(self) -> Iterator[Storage]:
        """The storages that the content comes from, each once."""
        held = [self.weights, self.module_state, self.extra]
        held += (
            [*self.optimizer.entries, *(group.settings for group in self.optimizer.groups)] if self.optimizer else []
        )
        return iter(dict.fromkeys(storage for tensor in tensors_in(held) for storage in tensor.storages()))
