"""Groups other than the world: none at all, experts, proxies and hybrid sharding."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.descriptions.protocol import live_shards
from compat.fair_dev.testing.testing import DummyProcessGroup
from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import checkpoint_wrapper
from compat.nn.data_parallel import auto_wrap_bn, get_fsdp_instances
from compat.nn.misc.flatten_params_wrapper import FlatParameter
from tests.nn.data_parallel.fsdp.harness import (
    CLOSE,
    Model,
    adam,
    assert_same_weights,
    from_first_rank,
    loss,
    mean_loss,
    on_ranks,
    snapshot,
    train,
    trained_plainly,
    wrapped,
)

ALONE = DummyProcessGroup(0, 1)


@pytest.mark.parametrize("flatten", [True, False])
def test_one_rank_needs_no_torch_distributed(flatten):
    assert not dist.is_initialized()
    plain = Model()
    checkpoint_wrapper(plain.blocks[0])
    model = wrapped(FSDP, plain, process_group=ALONE, flatten_parameters=flatten)
    train(model, adam(model.parameters()), range(2), mean_loss)
    expected = trained_plainly(range(2))
    assert_same_weights(model, expected)
    assert_same_weights(copy.deepcopy(model), expected)
    assert {parameter._is_sharded for parameter in model.parameters()} == {False}
    torch.testing.assert_close(model.head(torch.ones(7)), expected.head(torch.ones(7)), **CLOSE)  # as in generation
    torch.testing.assert_close(model.clip_grad_norm_(1), nn.utils.clip_grad_norm_(expected.parameters(), 1))
    assert model.local_state_dict()["flat_param_0" if flatten else "embed.weight"].dim() == (1 if flatten else 2)


def test_one_rank_in_mixed_precision_with_divide_factors():
    model = FSDP(nn.Linear(2, 1), ALONE, mixed_precision=True)
    model.set_gradient_divide_factors(2, 2, recursive=False)
    result = model(torch.ones(2))
    result.backward()
    assert result.dtype == torch.float16
    assert torch.equal(model.flat_param_0.grad, torch.full((3,), 0.25))


@pytest.mark.parametrize("flatten", [True, False])
def test_a_model_from_the_meta_device(flatten):
    with torch.device("meta"):
        model = wrapped(FSDP, process_group=ALONE, flatten_parameters=flatten)
    model.to_empty(device="cpu").load_state_dict(Model().state_dict())
    train(model, adam(model.parameters()), range(2), mean_loss)
    assert_same_weights(model, trained_plainly(range(2)))


def test_the_attributes_that_frameworks_read():
    plain = Model()
    plain.set_num_updates = lambda count: count + 1
    group = DummyProcessGroup(1, 3)
    model = wrapped(FSDP, plain, process_group=group)
    assert model.module.module is plain and model._fsdp_wrapped_module._fpw_module is plain
    assert (model.rank, model.world_size, model.process_group, model.set_num_updates(1)) == (1, 3, group, 2)
    assert all(isinstance(p, FlatParameter) and p._is_sharded for p in model.parameters())
    assert sum(p._orig_size.numel() for p in model.parameters()) == sum(p.numel() for p in Model().parameters())
    assert get_fsdp_instances(FSDP(model, group), skip_empty=True) == [model, *model.blocks]
    assert "world_size=3" in repr(model)
    with pytest.raises(AttributeError, match="absent"):
        _ = model.absent


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"process_group": None}, RuntimeError, "init_process_group"),
        ({"process_group": "world"}, TypeError, "expected a process group"),
        ({"process_group": (ALONE,)}, ValueError, "shard_group, replicate_group"),
        ({"process_group": (ALONE, ALONE)}, TypeError, "two real process groups"),
        ({"fp32_reduce_scatter": True}, ValueError, "requires mixed_precision"),
        ({"move_grads_to_cpu": True}, ValueError, "move_params_to_cpu"),
    ],
)
def test_bad_arguments_leave_the_module_alone(options, error, message):
    module = nn.Linear(2, 2)
    with pytest.raises(error, match=message):
        FSDP(module, **{"process_group": ALONE, **options})
    assert [parameter.shape for parameter in module.parameters()] == [(2, 2), (2,)]


class Proxy:
    """Stands in front of a group, as vissl's memory tracker does."""

    def __init__(self, group):
        self.group = group

    def __getattr__(self, name):
        return getattr(self.group, name)


def test_subgroups_experts_and_proxies():
    def with_own_expert(rank, wrap):
        model = Model()
        model.blocks[1] = wrap(Model(seed=rank + 1).blocks[1])
        return model

    def scenario(rank):
        alone = [dist.new_group([other]) for other in range(4)][rank]
        pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        model = wrapped(FSDP, process_group=Proxy(pair))
        train(model, adam(model.parameters()), range(2))
        assert_same_weights(model, trained_plainly(range(2), ranks=[rank % 2, rank % 2 + 2]))

        for group, ranks in ((alone, [rank]), (pair, [rank % 2, rank % 2 + 2])):
            model = FSDP(with_own_expert(ranks[0], lambda block, group=group: FSDP(block, group)))
            plain = with_own_expert(ranks[0], lambda block: block)
            optimizer = adam(model.parameters())
            train(model, optimizer, [0])
            expected = trained_plainly([0], plain, ranks).blocks[1].up.weight
            torch.testing.assert_close(model.state_dict()["blocks.1.up.weight"], expected, **CLOSE)
            assert [shard.expert for shard in live_shards(model)] == [False, group is alone]
            gathered = from_first_rank(model.gather_full_optim_state_dict(optimizer))
            assert gathered["uncollected_local_ids"] == ([1] if group is alone else [])
            if rank == 0:
                shard = model.get_shard_from_optim_state_dict(gathered)
                torch.testing.assert_close(shard["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
            elif group is alone:
                with pytest.warns(UserWarning, match="only rank 0's experts"):
                    model.get_shard_from_optim_state_dict(gathered)
            with pytest.raises(NotImplementedError, match="same ranks"):
                model.clip_grad_norm_(1)

        for single_rank_pg in (False, True):
            model = FSDP(auto_wrap_bn(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), single_rank_pg))
            model(torch.randn(5, 3)).sum().backward()
            assert not model[1].flatten_parameters
            assert model[1].module.bias.grad.tolist() == [5] * (4 if single_rank_pg else 1)

    on_ranks(scenario, 4)


MEMBERS = [1, 2, 3, 4]  # rank 0 belongs to no group of the model


def my_groups(rank, *partitions):
    """This rank's group in each partition of the ranks, or None. Every rank helps to make every group."""
    mine = [None] * len(partitions)
    for index, partition in enumerate(partitions):
        for ranks in partition:
            group = dist.new_group(ranks)
            if rank in ranks:
                mine[index] = group
    return tuple(mine)


def check_hybrid(rank, groups, **options):
    model = wrapped(FSDP, Model(seed=rank - 1), process_group=groups, sync_module_states=True, **options)
    assert_same_weights(model, Model())  # buffers too
    optimizer = adam(model.parameters())
    train(model, optimizer, [0])
    plain = trained_plainly([0], ranks=MEMBERS)
    assert_same_weights(model, plain)
    torch.testing.assert_close(model.clip_grad_norm_(1e9), nn.utils.clip_grad_norm_(plain.parameters(), 1e9))

    whole, local = model.state_dict(), snapshot(model.local_state_dict())
    parts = [None] * model.world_size
    dist.all_gather_object(parts, (local, model.local_metadata_dict()), group=groups[0])
    torch.testing.assert_close(FSDP.consolidate_shard_weights(*zip(*parts, strict=True)), dict(whole), rtol=0, atol=0)
    state = snapshot(optimizer.state_dict())
    if model.flatten_parameters:
        box = [model.gather_full_optim_state_dict(optimizer)]
        dist.broadcast_object_list(box, group=groups[0], group_src=0)
        state = model.get_shard_from_optim_state_dict(box[0])

    expected = Model()
    train(expected, adam(expected.parameters()), range(2), lambda model, step: mean_loss(model, step, MEMBERS))
    for load, weights in ((FSDP.load_state_dict, whole), (FSDP.load_local_state_dict, local)):
        model = wrapped(FSDP, Model(seed=9), process_group=groups, **options)
        optimizer = adam(model.parameters())
        load(model, weights)
        optimizer.load_state_dict(snapshot(state))
        with model.no_sync():
            (loss(model, 1, rank) / 2).backward()
        (loss(model, 1, rank) / 2).backward()
        optimizer.step()
        assert_same_weights(model, expected)


@pytest.mark.slow
def test_hybrid_sharding_starts_from_the_first_rank_and_leaves_other_ranks_alone():
    def scenario(rank):
        rows, columns, crossed, singles, everyone = my_groups(
            rank, [[1, 2], [3, 4]], [[1, 3], [2, 4]], [[1, 4], [2, 3]], [[1], [2], [3], [4]], [MEMBERS]
        )
        if rank not in MEMBERS:
            return
        check_hybrid(rank, (rows, columns))
        check_hybrid(rank, (columns, rows), flatten_parameters=False)
        check_hybrid(rank, (singles, everyone))
        check_hybrid(rank, (everyone, singles))
        for groups in ((rows, crossed), (rows, rows)):
            with pytest.raises(ValueError, match="do not form a grid"):
                FSDP(Model(), groups)
        synced = FSDP(Model(seed=rank - 1), everyone, sync_module_states=True)
        assert_same_weights(synced, Model())

    on_ranks(scenario, 5)


def test_distributed_data_parallel_around_the_shards_is_refused():
    def check(rank):
        model = nn.parallel.DistributedDataParallel(nn.Sequential(FSDP(nn.Linear(3, 3))))
        with pytest.raises(RuntimeError, match="inside a DistributedDataParallel"):
            model(torch.ones(1, 3))

    on_ranks(check)
