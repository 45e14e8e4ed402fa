"""What the converter may know about a framework. Whatever is left out is found out from the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compat.checkpoint.stores import Location

Tree = dict[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    recognise: Callable[[Tree], bool]  # by a file's top-level dict
    weights_at: tuple[str, ...] | None = None  # where the file holds other weights too
    criterion_at: tuple[str, ...] | None = None  # a module whose parameters follow the model's in the optimizer
    prepare: Callable[[Tree, Location], Tree] = lambda tree, path: tree  # into one state dict with one set of metadata
    children: tuple[str, ...] = ()  # the state dicts below `weights_at` that `prepare` joins, and that --key may pick
    restore: Callable[[Tree], Tree] = lambda tree: tree  # the way back, for --keep-layout
    listed_files: Callable[[Tree, Location], list[Location]] = lambda tree, path: []  # if the file is an index
    main_file: Callable[[Location], Location | None] = lambda path: (
        None
    )  # if the file holds only part of a rank's model
    settings_at: tuple[tuple[str, ...], ...] = ()  # the model's settings are at the first of these that has any
    ties: Callable[[Tree], dict[str, str]] = lambda settings: {}  # those that shard metadata omits, alias to owner
    expert_count: Callable[[Tree], int | None] = lambda settings: None
    gathers_optimizer: bool = False  # its loader wants FSDP state as gather_full_optim_state_dict gives it
    without_fairscale: str | None = None  # what to change where the files need no conversion
