"""`FairscaleReader`: any source, as the folder that `convert` would make of it."""

import io
import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, StorageReader
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType

from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents.checkpoint import Checkpoint, RankExtras
from compat.checkpoint.contents.integrity import require_unchanged
from compat.checkpoint.errors import CheckpointError, blaming, listing
from compat.checkpoint.live.load.group_settings import KERNEL_CHOICES
from compat.checkpoint.live.view import pieces, values
from compat.checkpoint.live.view.log import log
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.dcp_items import KeyPath, dcp_items, dcp_tree
from compat.checkpoint.ranks import checks
from compat.checkpoint.sources.named import Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.stores import StorageOptions, locate
from compat.checkpoint.stores.tar import through_archive
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.transforms import steps


class FairscaleReader(StorageReader):
    """Lets `torch.distributed.checkpoint.load` read fairscale's files, and all others that `convert` reads.

    The keys are `model`, `optimizer` and `extra`, as in a converted folder. The reading options are those of `convert`.
    The files are opened here, so a source that cannot be read raises a `CheckpointError` at once.
    """

    def __init__(self, source: Source, *, storage_options: StorageOptions = None, **reading_options: Any) -> None:
        self._source, self._reading = source, Reading(**reading_options)
        self._storage_options = storage_options
        self._open()

    def _open(self) -> None:
        checkpoint = self._checkpoint = read(located(self._source, self._storage_options), self._reading)
        self._is_used = False
        if (saved := checkpoint.rank_extras) is not None:
            checkpoint = replace(checkpoint, extra=_extra_of_this_rank(checkpoint, saved), rank_extras=None)
        self._optimizer_refusal: CheckpointError | None = None
        try:
            with blaming(checkpoint.origin.files[0]):
                tree = dcp_tree(steps.for_dcp(checkpoint))
        except CheckpointError as refusal:
            tree, self._optimizer_refusal = dcp_tree(replace(checkpoint, optimizer=None)), refusal
        self._items = dcp_items(tree)

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        if checkpoint_id is not None:
            self._source = checkpoint_id
            self._open()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return through_archive(locate(checkpoint_id)).exists()

    def read_metadata(self) -> Metadata:
        if self._is_used:  # an earlier load took its share of the checks, and trusted other ranks with the rest
            self._open()
        entries = _Entries(self._optimizer_refusal)
        for name, (_, value) in self._items.items():
            if isinstance(value, LazyTensor):
                entries[name] = _tensor_metadata(value)
            else:
                entries[name] = BytesStorageMetadata()
        return Metadata(entries, planner_data={name: path for name, (path, _) in self._items.items()})

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor has done all that is needed."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Give each rank its share of the checksums of all that any rank reads."""
        wanted: list[str] = []
        for plan in plans:
            wanted += [item.storage_index.fqn for item in plan.items]
        names = list(dict.fromkeys(wanted))
        return [replace(plan, storage_data=(names, index, len(plans))) for index, plan in enumerate(plans)]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        self._is_used = True
        names, index, count = plan.storage_data
        wanted = tensors_in([self._items[name][1] for name in names])
        checks.check_share_of_storages(self._checkpoint, wanted, [], index, count)
        findings = self._checkpoint.findings
        earlier_notices = list(findings.notices)
        notices = list(checks.run_share_of_checks(self._checkpoint, index, count))
        if index == 0:
            notices += [f"Assumed: {item}" for item in findings.assumed]
            notices += self._dropped_by_torch(set(names))
        else:  # the first rank tells what all ranks know
            notices = [notice for notice in notices if notice not in earlier_notices]
        log(self._checkpoint.origin.files[0], notices)
        for item in plan.items:
            path, value = self._items[item.storage_index.fqn]
            if self._stays_as_it_is(path):
                continue
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, _pickled_bytes(value))
            else:
                target = planner.resolve_tensor(item).detach()
                pieces.fill_box(target, item.storage_offsets, value)
                planner.commit_tensor(item, target)
        require_unchanged([*self._checkpoint.origin.files, *self._checkpoint.origin.members])
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _stays_as_it_is(self, path: KeyPath) -> bool:
        """Whether this is a setting that chooses kernels, or one that is only listed because `dcp.load` demands it."""
        optimizer = self._checkpoint.optimizer
        if optimizer is None or len(path) != 4 or path[:2] != ("optimizer", "param_groups"):
            return False
        saved, key = optimizer.groups[int(path[2])].settings, path[3]
        return key in KERNEL_CHOICES or key not in (*saved, "params", "param_names")

    def _dropped_by_torch(self, wanted: set[str]) -> list[str]:
        """Warnings about optimizer state that no rank asks for. `dcp.load` fills only the keys that its target has."""
        optimizer = self._checkpoint.optimizer
        if optimizer is None or optimizer.names is None or not any(name.startswith("optimizer.") for name in wanted):
            return []
        has_state = {name for name, entry in zip(optimizer.names, optimizer.entries, strict=True) if entry}
        parameters: dict[Any, None] = {}
        settings: dict[Any, None] = {}
        for name, (path, value) in self._items.items():
            is_empty = isinstance(value, LazyTensor) and not value.numel
            if path[0] != "optimizer" or name in wanted or is_empty or self._stays_as_it_is(path):
                continue
            if path[1] == "state" and path[2] in has_state:
                parameters[path[2]] = None
            elif path[1] == "param_groups" and path[3] != "param_names":
                settings[path[3]] = None
        advice = "compat.checkpoint.load keeps that."
        warnings = []
        if parameters:
            warnings.append(
                f"dcp.load drops saved optimizer state of {listing(parameters, None)}, as it does for a parameter that "
                f"is frozen now. Unfreeze it for the load. {advice}"
            )
        if settings:
            names = listing(settings, None)
            warnings.append(f"dcp.load drops the saved settings {names}. Build the scheduler first. {advice}")
        return warnings


class _Entries(dict):
    """The entries of dcp's metadata. Optimizer state that dcp cannot express is refused only to those who ask."""

    def __init__(self, refusal: CheckpointError | None = None) -> None:
        super().__init__()
        self._refusal = refusal

    def __contains__(self, name: object) -> bool:
        if self._refusal is not None and str(name).startswith("optimizer."):
            raise self._refusal
        return super().__contains__(name)


def _extra_of_this_rank(checkpoint: Checkpoint, saved: RankExtras) -> dict[Any, Any]:
    """The `extra` that this rank saved, in a job like the saving one. Otherwise the first rank's."""
    if dist.is_initialized() and dist.get_world_size() == saved.world_size and dist.get_rank() in saved.ranks:
        extra = saved.extras[saved.ranks.index(dist.get_rank())]
        return checkpoint.extra if extra is None else extra
    checkpoint.findings.notice(
        f"Each of {len(saved.ranks)} ranks saved an extra of its own, and all get the first one's."
    )
    return checkpoint.extra


def _tensor_metadata(tensor: LazyTensor) -> TensorStorageMetadata:
    """A tensor as one chunk, of which any box can be read."""
    chunk = ChunkStorageMetadata(torch.Size([0] * len(tensor.shape)), torch.Size(tensor.shape))
    return TensorStorageMetadata(TensorProperties(dtype=tensor.dtype.torch), torch.Size(tensor.shape), [chunk])


def _pickled_bytes(value: Any) -> io.BytesIO:
    stream = io.BytesIO()
    torch.save(values.loaded(value), stream)
    stream.seek(0)
    return stream
