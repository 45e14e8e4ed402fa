"""Interpreting a program for OSS, ShardedDataParallel or FSDP."""

import torch
import torch.distributed as dist

import compat.checkpoint
from tests.random_programs.interludes import INTERLUDES
from tests.random_programs.learner import Learner
from tests.random_programs.passes import PASSES
from tests.random_programs.program import Step
from tests.random_programs.run import Run

FAIRSCALES_FILES = ("fairscale", "converted")

_TARGET_OPTIONS = {"fsdp": {"flatten_parameters": False}, "sdp": {"shard_gradients": True}}


def train(program, side, folder):
    """The trace of the program's losses, norms, outputs and weights. `folder` is shared by all sides."""
    run = Run(program, side)
    for index, step in enumerate(program.steps):
        _take(run, step, f"step {index} ({step.do})")
    run.note_weights("at the end")
    if program.move:
        _move(run, folder, *program.move)
        for index in range(2):
            _take(run, Step("simple"), f"step {index} after the move")
        run.note_weights("after the move")
    return run.trace


def _take(run, step, place):
    run.step, run.place = step, place
    if step.do in INTERLUDES:
        INTERLUDES[step.do](run)
        return
    if step.do != "late_zero":
        run.main.zero(step.zero)
    PASSES[step.do](run)
    run.update(run.main)
    if run.scheduler:
        run.scheduler.step()


def _move(run, folder, files, target):
    """On compat, go through files into another wrapping. The judges just train on."""
    run.critic = run.scaler = run.scheduler = None
    if run.side.name == "fairscale" and files in FAIRSCALES_FILES:
        _save_as_fairscales_users_do(run.main, run.side.rank, folder / "old")
    if run.side.name == "compat":
        source = _files_to_load(run, folder, files)
        old = run.main
        run.main = Learner(run.program, target, run.side, seed=1, options=_TARGET_OPTIONS.get(target, {}))
        if old.late_block is None:
            run.main.add_late_group()
        for index in old.separate_blocks:
            run.main.net.blocks[index].requires_grad_(next(old.net.blocks[index].parameters()).requires_grad)
        if target == "zero":
            run.main.wrap_in_ddp()
        compat.checkpoint.load(source, run.main.model, run.main.optimizer)
        if target == "plain":
            run.ranks = list(range(run.program.ranks))
    run.main.model.train()


def _files_to_load(run, folder, files):
    if files == "fairscale":
        return folder / "old"
    if files == "converted":
        if run.side.rank == 0:
            compat.checkpoint.convert(folder / "old", folder / "converted.pt")
        dist.barrier()
        return folder / "converted.pt"
    path = folder / ("saved.pt" if files == "pt" else "saved")
    compat.checkpoint.save(path, run.main.model, run.main.optimizer)
    return path


def _save_as_fairscales_users_do(learner, rank, folder):
    model, optimizer = learner.model, learner.optimizer
    folder.mkdir(exist_ok=True)
    if learner.kind == "fsdp":
        saved = {"model": model.local_state_dict(), "metadata": model.local_metadata_dict()}
        torch.save({**saved, "optimizer": optimizer.state_dict()}, folder / f"shard{rank}.pt")
        return
    optimizer.consolidate_state_dict(0)
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")
