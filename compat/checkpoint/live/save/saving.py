"""`save`: agree on what there is, write it beside the destination, and then put it in its place."""

import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.errors import UnsupportedError, blaming
from compat.checkpoint.live.save.dcp_writing import write_dcp
from compat.checkpoint.live.save.file_writing import write_file
from compat.checkpoint.live.save.merging import Merger
from compat.checkpoint.live.save.offers import Holdings
from compat.checkpoint.live.view import values
from compat.checkpoint.live.view.model import LiveModel
from compat.checkpoint.live.view.optimizer import LiveOptimizer
from compat.checkpoint.live.view.wrappers import team_of
from compat.checkpoint.outputs.dcp import dcp_tree
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.ranks.shared_stage import shared_stage
from compat.checkpoint.ranks.team import Team

_logger = logging.getLogger("compat.checkpoint")


def save(
    dest: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Mapping[Any, Any] | None = None,
    format: str | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Save a model, its optimizer and the first rank's `extra` as `pt`, `safetensors` or `dcp`.

    The format follows the suffix of `dest`, and is `dcp` without a known one. Every rank of the model must make this
    call. `process_group` names those ranks where the model's own groups do not.

    A checkpoint at `dest` is replaced only by a complete one. A failure raises a `CheckpointError` on every rank.
    """
    destination = Path(dest)
    output = Output.choose(destination, format)
    team = team_of(model, optimizer, process_group)
    if output.format == "safetensors":
        if optimizer is not None or (isinstance(extra, Mapping) and extra):
            message = f"{destination}: safetensors holds only weights. Save the optimizer and extra as pt or dcp."
            warnings.warn(message, stacklevel=2)
        optimizer = extra = None
    with blaming(destination):
        own = team.run(lambda: _holdings(model, optimizer, team))
        offers = team.gather(lambda: own.offer)
        merger = team.run(lambda: Merger(offers, own, team, spread=output.format == "dcp"))
        checkpoint = merger.checkpoint
        checkpoint.extra = team.run(lambda: _saved_extra(extra) if team.is_first else {})
        planned: Any = team.run(lambda: dcp_tree(checkpoint) if output.format == "dcp" else output.plan(checkpoint))
        with shared_stage(destination, True, team) as stage:
            if output.format == "dcp":
                write_dcp(planned, stage, team)
            else:
                write_file(planned, merger.chunks, stage, team)
        team.run(lambda: None)  # the first rank has cleared the stage, so the others may look, or save again
    if team.is_first:
        for notice in (*own.notices, *checkpoint.findings.notices, *checkpoint.findings.not_kept):
            _logger.warning("%s: %s", destination, notice)


def _saved_extra(extra: Any) -> dict[Any, Any]:
    if extra is not None and not isinstance(extra, Mapping):
        raise UnsupportedError(f"extra is a {type(extra).__name__}", advice="Pass a dict.")
    return values.saved(extra or {}, "extra")


def _holdings(model: nn.Module, optimizer: Any, team: Team) -> Holdings:
    live = LiveModel(model)
    for device in {tensor.holder.device for tensor in live.tensors if tensor.holder.device.type != "cpu"}:
        torch.accelerator.synchronize(device)  # the writer's threads do not share this one's stream
    return Holdings(live, None if optimizer is None else LiveOptimizer(optimizer, live), team.index, team.size)
