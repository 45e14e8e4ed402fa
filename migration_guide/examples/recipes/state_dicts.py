"""FSDP's local and gathered state dicts become those of `torch.distributed.checkpoint`.

These functions write new files. To continue from the ones that fairscale wrote, see going_native.md.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fairscale.nn import FullyShardedDataParallel
from fairscale.nn.data_parallel import no_pre_load_state_dict_hook
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from toy import ADAM, network, train


def with_optimizer(model):
    return model, torch.optim.AdamW(model.parameters(), **ADAM)


def before_shards():
    model, optimizer = with_optimizer(FullyShardedDataParallel(network()))
    train(model, optimizer)
    saved = {"model": model.local_state_dict(), "metadata": model.local_metadata_dict()}
    torch.save({**saved, "optimizer": optimizer.state_dict()}, f"shard{dist.get_rank()}.pt")
    dist.barrier()

    shards = [torch.load(f"shard{rank}.pt") for rank in range(dist.get_world_size())]
    merged = FullyShardedDataParallel.consolidate_shard_weights(
        [shard["model"] for shard in shards], [shard["metadata"] for shard in shards]
    )
    model, optimizer = with_optimizer(FullyShardedDataParallel(network()))
    with no_pre_load_state_dict_hook():
        model.load_local_state_dict(shards[dist.get_rank()]["model"])
    optimizer.load_state_dict(shards[dist.get_rank()]["optimizer"])
    return merged, train(model, optimizer)


def after_shards():
    model, optimizer = with_optimizer(fully_shard(network()))
    train(model, optimizer)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="last")

    dcp_to_torch_save("last", f"merged{dist.get_rank()}.pt")  # one process is enough for this
    merged = torch.load(f"merged{dist.get_rank()}.pt")["model"]
    model, optimizer = with_optimizer(fully_shard(network()))  # on any number of ranks
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id="last")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return merged, train(model, optimizer)


def before_one_file():
    model, optimizer = with_optimizer(FullyShardedDataParallel(network()))
    train(model, optimizer)
    weights, moments = model.state_dict(), model.gather_full_optim_state_dict(optimizer)
    if dist.get_rank() == 0:
        torch.save((weights, moments), "old.pt")
    dist.barrier()

    weights, moments = torch.load("old.pt")
    model, optimizer = with_optimizer(FullyShardedDataParallel(network()))
    model.load_state_dict(weights)
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(moments))
    return train(model, optimizer)


def after_one_file():
    model, optimizer = with_optimizer(fully_shard(network()))
    train(model, optimizer)
    weights, moments = get_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    if dist.get_rank() == 0:
        torch.save((weights, moments), "new.pt")
    dist.barrier()

    weights, moments = torch.load("new.pt")
    model, optimizer = with_optimizer(fully_shard(network()))
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
    return train(model, optimizer)
