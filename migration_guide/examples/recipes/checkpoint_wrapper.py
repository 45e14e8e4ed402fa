"""`checkpoint_wrapper` becomes `torch.utils.checkpoint` around the module's own `forward`, so no name changes.

torch runs a batch norm twice, and would count the batch twice. `recompute` puts its statistics back. In a module
without batch norms or flags, `checkpoint(module, inputs, use_reentrant=False)` is all that is needed.
"""

import contextlib

import torch
from fairscale.nn.checkpoint import checkpoint_wrapper, is_checkpointing, is_recomputing
from fairscale.nn.checkpoint.checkpoint_activations import disable_checkpointing
from fairscale.nn.checkpoint.checkpoint_utils import patch_batchnorm
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from toy import ADAM, batch, network, train

passes = []  # "first" or "second", while one is under way


@contextlib.contextmanager
def in_pass(name, restored=()):
    saved = [(buffer, buffer.clone()) for buffer in restored]
    passes.append(name)
    try:
        yield
    finally:
        passes.pop()
        for buffer, value in saved:
            buffer.data.copy_(value)


def recompute(module, offload_to_cpu=False):
    """Make a module drop its activations, and compute them again in the backward pass. Call it before `fully_shard`."""
    forward = module.forward

    def contexts():
        return in_pass("first"), in_pass("second", restored=module.buffers())

    def checkpointed(*args, **kwargs):
        if not (module.recomputes and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        with torch.autograd.graph.save_on_cpu() if offload_to_cpu else contextlib.nullcontext():
            return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    module.forward, module.recomputes = checkpointed, True


def with_batch_norm_and_dropout():
    model = network()
    model[1].insert(2, nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2)))
    return model


def before():
    model, seen = with_batch_norm_and_dropout(), []
    model[1][0].register_forward_pre_hook(lambda *_: seen.append([is_checkpointing(), is_recomputing()]))
    checkpoint_wrapper(model[1], offload_to_cpu=True)
    weights = train(DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), **ADAM))
    with disable_checkpointing():
        model(batch(0)).sum().backward()
    return weights, seen


def after():
    model, seen = with_batch_norm_and_dropout(), []
    model[1][0].register_forward_pre_hook(lambda *_: seen.append(["first" in passes, "second" in passes]))
    recompute(model[1], offload_to_cpu=True)
    weights = train(DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), **ADAM))
    model[1].recomputes = False
    model(batch(0)).sum().backward()
    return weights, seen


def before_own_checkpointing():
    norm = nn.BatchNorm1d(8)
    patch_batchnorm(norm)
    checkpoint(norm, batch(0).requires_grad_(), use_reentrant=True).sum().backward()
    return norm.state_dict()


def after_own_checkpointing():
    norm = nn.BatchNorm1d(8)
    recompute(norm)
    norm(batch(0).requires_grad_()).sum().backward()
    return norm.state_dict()
