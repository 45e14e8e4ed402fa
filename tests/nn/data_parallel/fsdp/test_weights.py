"""Whole parameters, state dicts and their mistakes."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.descriptions.protocol import live_shards, reshard
from compat.checkpoint.errors import CheckpointError
from compat.fair_dev.testing.testing import DummyProcessGroup
from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn.data_parallel import no_pre_load_state_dict_hook
from tests.nn.data_parallel.fsdp.harness import (
    CLOSE,
    WORLD,
    Model,
    adam,
    assert_same_weights,
    loss,
    no_warnings,
    on_ranks,
    snapshot,
    train,
    trained_plainly,
    wrapped,
)

BOTH_LAYOUTS = ({}, {"flatten_parameters": False})


def offline(rank, world_size=WORLD, model=None, **options):
    """One rank's wrapper, for the methods that do not communicate."""
    return wrapped(FSDP, model, process_group=DummyProcessGroup(rank, world_size), **options)


def shards_of(models):
    return [model.local_state_dict() for model in models], [model.local_metadata_dict() for model in models]


def assert_computes_like(model, plain):
    with torch.no_grad():
        torch.testing.assert_close(loss(model, 0, 0), loss(plain, 0, 0), **CLOSE)


def test_summon_and_apply():
    def edit(model):
        model.embed.weight.data.mul_(2)
        model.blocks[1].up.bias.data = torch.arange(10.0)

    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.bias, module.weight.sum().item())

    def scenario(rank):
        for options in BOTH_LAYOUTS:
            model, plain = wrapped(FSDP, **options), Model()
            shards = list(model.parameters())
            assert_computes_like(model, plain)  # leaves the root gathered
            with model.summon_full_params(volatile=True):
                torch.testing.assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
                edit(model)
            assert_same_weights(model, plain)
            with model.summon_full_params():
                edit(model)
                edit(plain)
                assert_computes_like(model, plain)
                assert_same_weights(model, plain)
            assert_computes_like(model, plain)
            assert model.apply(initialise) is model
            assert_same_weights(model, plain.apply(initialise))
            assert all(now is before for now, before in zip(model.parameters(), shards, strict=True))

        model = wrapped(FSDP, mixed_precision=True)
        with model.summon_full_params(recurse=False):
            assert torch.equal(model.embed.weight, Model().embed.weight)
            assert model.blocks[0].flat_param_0.shape == (59,)
        layer = FSDP(nn.LayerNorm(5), allow_reset_parameters=True)
        layer.flat_param_0.data.fill_(7)
        layer.reset_parameters()
        assert layer.state_dict()["weight"].tolist() == [1] * 5

    on_ranks(scenario)


def test_calls_in_the_wrong_order_raise():
    def scenario(rank):
        model = wrapped(FSDP)
        whole = model.state_dict()
        with model.summon_full_params():
            for call in (
                model.local_state_dict,
                lambda: model.load_state_dict(whole),
                lambda: model.summon_full_params().__enter__(),
                lambda: model.clip_grad_norm_(1),
                lambda: model.gather_full_optim_state_dict(adam(model.parameters())),
                model.half,
            ):
                with pytest.raises(ValueError, match="is in SUMMON_FULL_PARAMS"):
                    call()
            with pytest.raises(ValueError, match="no_grad"):
                loss(model, 0, rank)
        with pytest.raises(RuntimeError, match=r"weight is sharded.*summon_full_params"):
            model.blocks[0].up(torch.ones(7))
        with pytest.raises(RuntimeError, match="create_graph"):
            inputs = torch.ones(7, requires_grad=True)
            torch.autograd.grad(model.blocks[0](inputs).sum(), inputs, create_graph=True)
        with pytest.raises(RuntimeError, match="allow_reset_parameters"):
            model.reset_parameters()
        train(model, adam(model.parameters()), range(2))
        assert_same_weights(model, trained_plainly(range(2)))

        model = wrapped(FSDP, flatten_parameters=False)
        model.head.bias = nn.Parameter(torch.zeros(11))
        with pytest.raises(RuntimeError, match=r"head\.bias was replaced"):
            loss(model, 0, rank)

    on_ranks(scenario)


class Switching(FSDP):
    """Saves shards under the usual names, as fairseq's subclass does."""

    def state_dict(self, destination=None, prefix="", keep_vars=False):
        return super().local_state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(self, state_dict, strict=True):
        return super().load_local_state_dict(state_dict, strict=strict)


def test_state_dicts():
    def scenario(rank):
        other = Model(seed=1)
        for options in BOTH_LAYOUTS:
            model = wrapped(FSDP, **options)
            whole, local = model.state_dict(), snapshot(model.local_state_dict())
            assert len({tensor.untyped_storage().data_ptr() for tensor in whole.values()}) == len(whole)
            assert_computes_like(model, Model())
            given = other.state_dict()
            assert tuple(model.load_state_dict(given)) == ([], [])
            assert list(given) == list(other.state_dict())
            assert_computes_like(model, other)
            model.load_local_state_dict(local)
            assert_computes_like(model, Model())
            torch.testing.assert_close(dict(whole), dict(Model().state_dict()), rtol=0, atol=0)

            parent = nn.ModuleDict({"before": nn.Linear(1, 1), "model": model})
            expected = nn.ModuleDict({"before": parent.before, "model": other})
            parent.load_state_dict(expected.state_dict())
            assert_same_weights(parent, expected)

            switching = wrapped(Switching, Model(seed=2), **options)
            switching.load_state_dict(local)
            torch.testing.assert_close(dict(switching.state_dict()), dict(local), rtol=0, atol=0)

        assert len(wrapped(FSDP, state_dict_on_rank_0_only=True).state_dict()) == (len(whole) if rank == 0 else 0)

        block = FSDP(Model().blocks[0])  # saved and loaded before it has a root, as vissl and allennlp do
        block.load_state_dict(block.state_dict())
        assert block._is_root is None

        model = pickle.loads(pickle.dumps(wrapped(FSDP)))
        with pytest.raises(RuntimeError, match="process_group attribute"):
            loss(model, 0, rank)
        for wrapper in (model, *model.blocks):
            wrapper.process_group = dist.group.WORLD
        assert_computes_like(model, Model())

    on_ranks(scenario)


@pytest.mark.parametrize("options", BOTH_LAYOUTS)
def test_whole_state_dicts_that_do_not_fit(options):
    model = offline(1, **options)
    before = snapshot(model.local_state_dict())
    state = Model().state_dict()
    state["blocks.1.extra"] = state.pop("blocks.1.up.bias")
    assert tuple(model.load_state_dict(state, strict=False)) == (["blocks.1.up.bias"], ["blocks.1.extra"])
    with pytest.raises(RuntimeError, match=r'Missing key.*"blocks\.1\.up\.bias"'):
        model.load_state_dict(state)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({**Model().state_dict(), "head.bias": torch.zeros(3)})
    with pytest.raises(RuntimeError, match=r"load_local_state_dict|size mismatch"):
        model.load_state_dict(before, strict=False)
    torch.testing.assert_close(dict(model.local_state_dict()), dict(before), rtol=0, atol=0)


@pytest.mark.parametrize("options", BOTH_LAYOUTS)
@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_shards_of_another_world_size_are_refused_before_anything_changes(options, world_size):
    model = offline(0, **options)
    before = snapshot(model.local_state_dict())
    with pytest.raises(CheckpointError, match=r"(?s)world size 3.*python -m compat\.migrate convert"):
        model.load_local_state_dict(offline(0, world_size, Model(seed=1), **options).local_state_dict(), strict=False)
    torch.testing.assert_close(dict(model.local_state_dict()), dict(before), rtol=0, atol=0)


def test_local_loading_takes_old_flat_keys_and_refuses_whole_dicts():
    model, other = offline(2), offline(2, model=Model(seed=1))
    model.load_local_state_dict({key.removesuffix("_0"): value for key, value in other.local_state_dict().items()})
    torch.testing.assert_close(dict(model.local_state_dict()), dict(other.local_state_dict()), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"load_state_dict\(\)"):
        model.load_local_state_dict(Model().state_dict(), strict=False)


def test_keys_with_wrapper_names_load_on_request():
    model = FSDP(nn.Linear(2, 2, bias=False), DummyProcessGroup(0, 1))
    with no_pre_load_state_dict_hook():
        model.load_state_dict({"_fsdp_wrapped_module._fpw_module.weight": torch.eye(2)})
    assert torch.equal(model.state_dict()["weight"], torch.eye(2))


@pytest.mark.parametrize("options", BOTH_LAYOUTS)
@pytest.mark.parametrize("world_size", [1, 3, 13])
def test_consolidation_keeps_ties_and_skips_transient_buffers(options, world_size):
    def build():
        model = Model()
        model.blocks[0].register_buffer("cache", torch.ones(2), persistent=False)
        return model

    states, metadata = shards_of([offline(rank, world_size, build(), **options) for rank in range(world_size)])
    with no_warnings():
        whole = FSDP.consolidate_shard_weights(states, metadata)
    torch.testing.assert_close(whole, dict(build().state_dict()), rtol=0, atol=0)
    without_buffers = FSDP.consolidate_shard_weights(states, metadata, with_module_buffers=False)
    assert set(without_buffers) == {name for name, _ in build().named_parameters(remove_duplicate=False)}


def test_consolidation_refuses_shards_that_do_not_belong_together():
    states, metadata = shards_of([offline(rank) for rank in range(WORLD)])
    for order in ([0, 1], [2, 1, 0]):
        with pytest.raises(CheckpointError, match="every rank, in rank order"):
            FSDP.consolidate_shard_weights([states[i] for i in order], [metadata[i] for i in order])
    with pytest.raises(ValueError, match="for each rank"):
        FSDP.consolidate_shard_weights(states, metadata[:1])
    for state in states:
        del state["blocks.0.flat_param_0"]
    with pytest.raises(KeyError, match=r"blocks\.0\.flat_param_0"):
        FSDP.consolidate_shard_weights(states, metadata)
    assert "blocks.0.up.weight" not in FSDP.consolidate_shard_weights(states, metadata, strict=False)


def test_consolidation_does_not_drop_experts_in_silence():
    def with_expert(rank):
        model = Model()
        model.expert = FSDP(Model(seed=rank).blocks[0], DummyProcessGroup(0, 1))
        return offline(rank, model=model)

    states, metadata = shards_of([with_expert(rank) for rank in range(WORLD)])
    with pytest.raises(CheckpointError, match=r"expert\.flat_param_0 is an expert"):
        FSDP.consolidate_shard_weights(states, metadata)
    with pytest.warns(UserWarning, match="Only rank 0's"):
        whole = FSDP.consolidate_shard_weights(states, metadata, strict=False)
    assert torch.equal(whole["expert.up.weight"], Model().blocks[0].up.weight)


def test_a_mixed_precision_model_runs_while_it_is_summoned():
    model = FSDP(nn.BatchNorm1d(2), DummyProcessGroup(0, 1), mixed_precision=True).eval()
    assert model(torch.ones(1, 2)).dtype == torch.float16
    with torch.no_grad(), model.summon_full_params():
        torch.testing.assert_close(model(torch.ones(1, 2)), nn.BatchNorm1d(2).eval()(torch.ones(1, 2)), **CLOSE)
    assert model.running_mean.dtype == torch.float16


def test_a_sharded_parameter_shows_its_shape_and_hides_its_values():
    model = offline(0)
    weight = model.embed.weight
    assert (weight.shape, weight.dtype, weight.new_zeros(2).tolist()) == ((11, 7), torch.float32, [0, 0])
    assert model.half().embed.weight.dtype == torch.float16
    with pytest.raises(RuntimeError, match=r"embed\.weight is sharded"):
        weight.data.normal_()


@pytest.mark.parametrize("options", BOTH_LAYOUTS)
def test_shards_describe_themselves_to_the_checkpoint_package(options):
    plain = Model(seed=1)
    models = [offline(rank, **options) for rank in range(WORLD)]
    for model in models:
        reshard(model)
        shards = live_shards(model)
        assert {shard.parameter for shard in shards} == set(model.parameters())
        assert [tie for shard in shards for tie in shard.ties] == [("embed.weight", "head.weight")]
        for shard in shards:
            whole = torch.cat([plain.get_parameter(member.name).detach().flatten() for member in shard.unit.members])
            shard.values.copy_(whole[slice(*shard.span)])
    merged = FSDP.consolidate_shard_weights(*shards_of(models), with_module_buffers=False)
    torch.testing.assert_close(merged, dict(plain.named_parameters(remove_duplicate=False)), rtol=0, atol=0)
