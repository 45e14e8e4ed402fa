"""`save`: agree on what there is, write it beside the destination, and then put it in its place."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.errors import UnsupportedError, blaming
from compat.checkpoint.live.save.extras import gather_extras
from compat.checkpoint.live.save.merging import Merger
from compat.checkpoint.live.save.offers import Holdings
from compat.checkpoint.live.save.one_file import OneFile
from compat.checkpoint.live.save.rank_files import RankFiles
from compat.checkpoint.live.view import marked_splits
from compat.checkpoint.live.view.log import log
from compat.checkpoint.live.view.model import LiveModel
from compat.checkpoint.live.view.optimizer import LiveOptimizer
from compat.checkpoint.live.view.wrappers import groups_of, team_of
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.ranks.writing import shared_stage
from compat.checkpoint.stores import StorageOptions, locate


def save(
    dest: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Mapping[Any, Any] | None = None,
    format: str | None = None,
    process_group: dist.ProcessGroup | None = None,
    tensor_parallel_group: dist.ProcessGroup | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Save a model, its optimizer and each rank's `extra` as `pt`, `safetensors` or `dcp`.

    The format follows the suffix of `dest`, and is `dcp` without a known one. Every rank of the model must make this
    call. `process_group` names those ranks where the model's own groups do not. Parameters with Megatron's marks
    are split across `tensor_parallel_group`. `storage_options` go to the fsspec driver of a URL.

    A checkpoint at `dest` is replaced only by a complete one. A failure raises a `CheckpointError` on every rank.
    """
    team = team_of(model, optimizer, process_group, tensor_parallel_group)
    if tensor_parallel_group is None:
        team.run(lambda: marked_splits.require_whole(model, _has_all_ranks(model, optimizer, process_group, team)))
    destination = team.run(lambda: locate(dest, storage_options))
    output = Output.choose(destination, Writing(format=format, overwrite=True))
    if output.is_bare_by_name:
        team.run(lambda: _require_only_weights(output, optimizer, extra))
    elif output.format.holds_only_weights:
        if optimizer is not None or (isinstance(extra, Mapping) and extra):
            message = f"{output.format.name} holds only weights. Save the optimizer and extra as pt or dcp."
            warnings.warn(f"{destination}: {message}", stacklevel=2)
        optimizer = extra = None
    with blaming(destination):
        holdings = team.run(lambda: _holdings(LiveModel(model, optimizer, tensor_parallel_group), optimizer, team))
        team = team.patient()  # from here on, no work has collectives of its own
        offers = team.gather(lambda: holdings.offer)
        merger = team.run(lambda: Merger(offers, holdings, team, spread=output.format.has_a_file_for_each_rank))
        checkpoint = merger.checkpoint
        checkpoint.extra, checkpoint.rank_extras = gather_extras(extra, optimizer, team)
        files = team.run(lambda: _files(merger, output, team))
        with shared_stage(output, team) as stage:
            files.write(stage)
    if team.is_first:
        log(
            destination,
            [*holdings.notices, *checkpoint.findings.notices, *checkpoint.findings.not_kept, *stage.notices],
        )


def _has_all_ranks(model: nn.Module, optimizer: Any, process_group: dist.ProcessGroup | None, team: Team) -> bool:
    """Whether the model's groups reach every rank of the job. The user's group says nothing of what they hold."""
    sizes = [team.size] if process_group is None else [1, *map(dist.get_world_size, groups_of(model, optimizer))]
    return not dist.is_initialized() or dist.get_world_size() in sizes


def _require_only_weights(output: Output, optimizer: Any, extra: Any) -> None:
    if optimizer is not None or extra:
        raise UnsupportedError(
            "is a name that other tools open as a bare state dict, which has no place for the optimizer or extra",
            file=output.destination,
            advice="Choose another name, such as checkpoint.pt. Or save the model alone here.",
        )


def _files(merger: Merger, output: Output, team: Team) -> RankFiles | OneFile:
    if output.format.has_a_file_for_each_rank:
        return RankFiles(output, merger.checkpoint, team)
    return OneFile(output, output.plan(merger.checkpoint), merger.chunks, team)


def _holdings(live: LiveModel, optimizer: Any, team: Team) -> Holdings:
    for device in {tensor.holder.device for tensor in live.tensors if tensor.holder.device.type != "cpu"}:
        torch.accelerator.synchronize(device)  # the writer's threads do not share this one's stream
    return Holdings(live, None if optimizer is None else LiveOptimizer(optimizer, live), team.index, team.size)
