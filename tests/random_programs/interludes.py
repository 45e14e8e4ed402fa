"""What a program does between two steps. Each function takes a `Run`, and a `Step` names it."""

import contextlib
import copy

import torch
import torch.distributed as dist

from tests.random_programs.models import PlantedError
from tests.random_programs.passes import simple

INTERLUDES = {}


def _interlude(function):
    INTERLUDES[function.__name__] = function
    return function


def _note_outputs(run, learner, among=None):
    run.passes += 1
    has_batch_norm = any(block.layer == "batchnorm" for block in run.program.blocks)
    for rank in run.ranks:
        if among is None or rank in among:
            output = run.call(learner, run.batch(rank), rank)
            if rank == 0 or not has_batch_norm:  # some wrappers give every rank the first one's statistics
                run.note("output", rank, output)


@contextlib.contextmanager
def _evaluating(run):
    was_training, variant = run.main.model.training, run.step.variant
    run.main.model.train(variant >= 4)
    with [torch.no_grad, torch.enable_grad, torch.inference_mode, torch.no_grad][variant % 4]():
        yield
    run.main.model.train(was_training)


@_interlude
def evaluate(run):
    with _evaluating(run):
        _note_outputs(run, run.main)
        _note_outputs(run, run.main)


@_interlude
def uneven_evaluation(run):
    with _evaluating(run):
        for first in range(run.program.ranks):
            _note_outputs(run, run.main, among=range(first, run.program.ranks))


@_interlude
def switch_mode(run):
    run.main.model.train(not run.main.model.training)


@_interlude
def freeze_or_unfreeze(run):
    if blocks := [index for index in run.main.separate_blocks if index != run.main.late_block]:
        block = run.main.net.blocks[blocks[run.step.variant % len(blocks)]]
        if run.step.variant < 5:
            run.main.zero("by_hand")
        block.requires_grad_(not next(block.parameters()).requires_grad)


@_interlude
def add_group(run):
    run.main.add_late_group()


@_interlude
def write(run):
    with torch.no_grad(), run.main.summoned() if run.step.variant < 2 else contextlib.nullcontext():
        for parameter in run.main.model.parameters():
            if run.step.variant == 4:
                parameter.data = parameter.data * 0.9
            else:
                (parameter.data if run.step.variant % 2 else parameter).mul_(0.9)


@_interlude
def cast_there_and_back(run):
    run.main.state_holder.double().float()


@_interlude
def moving_average(run):
    if run.step.variant < 2:
        run.teacher.model.load_state_dict(run.main.weights())
        run.teacher.other_ranks_buffers = copy.deepcopy(run.main.other_ranks_buffers)
    else:
        for average, live in zip(run.teacher.model.parameters(), run.main.model.parameters(), strict=True):
            average.data.lerp_(live.data, 0.5)
    with torch.no_grad():
        _note_outputs(run, run.teacher)


@_interlude
def saliency_on_one_rank(run):
    """A pass that is averaged and not stepped, and then one through the bare model."""
    simple(run)
    run.passes += 1
    if run.side.rank == 0:
        batch = run.batch(0).requires_grad_()
        run.call(run.main, batch, 0, module=run.main.net).sum().backward()
        run.note("saliency", 0, batch.grad)


@_interlude
def failing_forward(run):
    for rank in range(run.program.ranks):
        with contextlib.suppress(PlantedError):
            run.loss(lambda batch, rank: run.usual_loss(batch, rank, fail="forward"), among=[rank])


@_interlude
def failing_backward(run):
    with contextlib.suppress(PlantedError):
        run.backward(run.loss(lambda batch, rank: run.usual_loss(batch.requires_grad_(), rank, fail="backward")))
    run.main.zero("by_hand")


@_interlude
def reload(run):
    """Save, take a step that is thrown away, and load."""
    learner = run.main
    is_local = learner.kind == "fsdp" and run.step.variant % 2
    weights = copy.deepcopy(learner.model.local_state_dict()) if is_local else learner.weights()
    state, buffers = _optimizer_state(run), copy.deepcopy(learner.other_ranks_buffers)
    learner.zero("by_hand")
    simple(run)
    run.update(learner)
    if is_local:
        learner.model.load_local_state_dict(weights)
    else:
        learner.state_holder.load_state_dict(weights)
    learner.optimizer.load_state_dict(state)
    learner.other_ranks_buffers = buffers
    run.scheduler = None  # in fairscale it no longer reaches OSS


def _optimizer_state(run):
    learner = run.main
    if learner.kind in ("oss", "sdp"):
        for rank in range(run.program.ranks):
            learner.optimizer.consolidate_state_dict(rank)
            if rank == run.side.rank:
                state = copy.deepcopy(learner.optimizer.state_dict())
        return state
    if "gathered_optimizer" in run.program.extras and run.side.name == "compat":  # fairscale's spoils the optimizer
        box = [learner.model.gather_full_optim_state_dict(learner.optimizer)]
        dist.broadcast_object_list(box, 0)
        return learner.model.get_shard_from_optim_state_dict(box[0])
    return copy.deepcopy(learner.optimizer.state_dict())
