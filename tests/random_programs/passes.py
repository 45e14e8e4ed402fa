"""The ways in which a step gets its gradients. Each takes a `Run`, and a `Step` names it."""

import contextlib

import torch

from tests.random_programs.models import side_losses, unpack

PASSES = {}


def _way(function):
    PASSES[function.__name__] = function
    return function


def _through_to_the_input(run):
    """A loss that has a graph even if all parameters are frozen."""
    return run.loss(lambda batch, rank: run.usual_loss(batch.requires_grad_(), rank))


def _squares_of_parameters(run):
    """Weight decay by hand. Under FSDP these are the shards, and each gets its gradient without averaging."""
    return 0.05 * sum(parameter.square().sum().to(run.side.device) for parameter in run.main.trainable())


@_way
def simple(run):
    run.backward(run.loss())


@_way
def no_sync(run):
    for _ in range(2):
        with run.main.no_sync():
            simple(run)
    simple(run)


@_way
def no_sync_for_backward_alone(run):
    simple(run)
    loss = run.loss()
    with run.main.no_sync():
        run.backward(loss)
    simple(run)


@_way
def scaled_micro_batch(run):
    with run.main.no_sync():
        simple(run)
    for parameter in run.main.model.parameters():
        if parameter.grad is not None:
            (parameter.grad.data if run.step.variant % 2 else parameter.grad).mul_(0.5)
    simple(run)


@_way
def dropped_micro_batch(run):
    with run.main.no_sync():
        simple(run)
    late_zero(run)


@_way
def frozen_micro_batch(run):
    with run.main.no_sync(), run.main.frozen():
        run.backward(_through_to_the_input(run))
    simple(run)


@_way
def uneven_micro_batches(run):
    for index in range(run.program.ranks):
        with run.main.no_sync():
            run.backward(run.loss(among=range(index + run.step.variant % 2, run.program.ranks)))
    simple(run)


@_way
def uneven_rollout(run):
    def rollout_loss(state, rank):
        with torch.set_grad_enabled(run.step.variant % 3 > 0):
            for _ in range(rank):
                state = run.call(run.main, state, rank).tanh()
        if run.step.variant % 3 == 0:
            side_losses.clear()
        return run.usual_loss(state, rank)

    run.backward(run.loss(rollout_loss))


@_way
def accumulate(run):
    simple(run)
    simple(run)


@_way
def two_forwards(run):
    run.backward(run.loss() + 0.5 * run.loss())


@_way
def two_backwards(run):
    loss = run.loss()
    run.backward(loss, retain_graph=True)
    run.backward(0.5 * loss)


@_way
def two_forwards_then_two_backwards(run):
    losses = [run.loss(), run.loss()]
    for loss in reversed(losses) if run.step.variant % 2 else losses:
        run.backward(loss)


@_way
def late_zero(run):
    loss = run.loss()
    run.main.zero(run.step.zero)
    run.backward(loss)


@_way
def backward_with_inputs(run):
    run.backward(run.loss(), inputs=run.main.trainable())


@_way
def discarded_forward(run):
    run.loss()
    simple(run)


@_way
def peek_before_backward(run):
    loss = run.loss()
    with torch.no_grad():
        run.loss()
    run.backward(loss)


@_way
def peek_before_step(run):
    simple(run)
    with torch.no_grad():
        run.loss()


@_way
def save_before_backward(run):
    loss = run.loss()
    run.main.weights()
    run.backward(loss)


@_way
def eval_before_backward(run):
    loss, was_training = run.loss(), run.main.model.training
    run.main.model.eval()
    run.backward(loss)
    run.main.model.train(was_training)


@_way
def freeze_before_backward(run):
    loss, blocks = _through_to_the_input(run), run.main.separate_blocks
    parameters = run.main.net.blocks[blocks[0]].parameters() if blocks else []
    with run.main.frozen([parameter for parameter in parameters if parameter.requires_grad]):
        run.backward(loss)


@_way
def frozen_second_forward(run):
    """A critic's own loss, and a pass that only carries a gradient to its input."""
    loss = run.loss()
    with run.main.frozen():
        loss = loss + _through_to_the_input(run)
    run.backward(loss)


@_way
def frozen_first_forward(run):
    with run.main.frozen():
        loss = _through_to_the_input(run)
    run.backward(loss + run.loss())


@_way
def gradient_penalty(run):
    def penalized(batch, rank):
        loss = run.usual_loss(batch.requires_grad_(), rank)
        first_runs = len(side_losses)
        (gradient,) = torch.autograd.grad(loss, batch, create_graph=True)
        del side_losses[first_runs:]  # a recomputation has added its own
        return loss + 0.1 * gradient.square().sum()

    run.backward(run.loss(penalized))


@_way
def adversarial_input(run):
    def adversarial(batch, rank):
        (gradient,) = torch.autograd.grad(run.usual_loss(batch.requires_grad_(), rank), batch)
        side_losses.clear()
        return run.usual_loss(batch.detach() + gradient, rank)

    run.backward(run.loss(adversarial))


@_way
def kept_gradient(run):
    """Mix the gradients of two tasks by hand."""
    simple(run)
    kept = {parameter: parameter.grad for parameter in run.main.model.parameters() if parameter.grad is not None}
    run.main.zero("by_hand")
    simple(run)
    run.main.fill_flat_gradients()
    for parameter, gradient in kept.items():
        if parameter.grad is not None:
            parameter.grad.add_(gradient, alpha=0.5)


@_way
def weight_used_outside(run):
    run.backward(run.loss(lambda batch, rank: run.usual_loss(batch, rank) + 0.1 * run.main.net.head.weight.norm()))


@_way
def penalty_on_parameters(run):
    with run.main.no_sync() if run.step.variant % 2 else contextlib.nullcontext():
        run.backward(run.loss() + _squares_of_parameters(run))
    run.backward(run.loss() + _squares_of_parameters(run))


@_way
def penalty_in_its_own_pass(run):
    for _ in range(1 + run.step.variant % 2):
        simple(run)
        run.backward(_squares_of_parameters(run))


@_way
def block_called_directly(run):
    def with_detour(batch, rank):
        loss = run.usual_loss(batch, rank)
        with run.as_rank(run.main, rank):
            return loss + unpack(run.main.net.blocks[0](batch)).square().mean()

    with run.main.no_sync() if run.step.variant % 2 else contextlib.nullcontext():
        run.backward(run.loss(with_detour))
    run.backward(run.loss(with_detour))


@_way
def write_on_one_rank(run):
    """The first element of the first parameter lies in the first rank's shard."""
    if run.side.rank == 0:
        next(run.main.model.parameters()).data.view(-1)[0] += 0.5
    simple(run)


@_way
def gan(run):
    def critic_loss(batch, rank):
        fake = run.call(run.main, batch, rank).detach()
        side_losses.clear()
        return run.call(run.critic, fake, rank).mean() - run.call(run.critic, batch, rank).mean()

    def generator_loss(batch, rank):
        return -run.call(run.critic, run.call(run.main, batch, rank), rank).mean()

    run.critic.zero(run.step.zero)
    run.backward(run.loss(critic_loss))
    run.update(run.critic)
    with [contextlib.nullcontext, run.critic.frozen, run.critic.no_sync][run.step.variant % 3]():
        run.backward(run.loss(generator_loss))
