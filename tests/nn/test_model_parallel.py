"""The model parallel layers, against real fairscale and, where that is wrong, against plain torch."""

import copy
import importlib
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import compat.nn.model_parallel as mp
from compat._tables.arguments import ARGUMENTS
from compat.checkpoint.descriptions.protocol import splits_of
from compat.nn.model_parallel import initialize, layers, mappings
from compat.testing import run_ranks

TOKENS = torch.tensor([[0, 7, 7, 11, 4], [5, 1, 7, 8, 4]])
LAYERS = [
    ("ColumnParallelLinear", (6, 18), {}),
    ("ColumnParallelLinear", (6, 18), {"bias": False, "gather_output": False, "stride": 3}),
    ("RowParallelLinear", (6, 5), {}),
    ("RowParallelLinear", (18, 5), {"bias": False, "input_is_parallel": True, "stride": 2}),
    ("VocabParallelEmbedding", (12, 6), {}),
    ("ParallelEmbedding", (12, 6), {"padding_idx": 7, "init_method": nn.init.normal_}),
]


def both_libraries():
    return [importlib.import_module(f"{name}.nn.model_parallel") for name in ("compat", "fairscale")]


def own_part(whole, place):
    indices = [index for held in place.ranges(whole.size(place.split.dim)) for index in held]
    return whole.index_select(place.split.dim, torch.tensor(indices))


@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (2, 2), (8, 1)])
def test_groups_are_fairscales(shape):
    libraries = both_libraries()

    def describe(library):
        library.initialize_model_parallel(*shape, ddp_backend="gloo")
        getters = {name: getter for name, getter in vars(library.initialize).items() if name.startswith("get_")}
        return {
            name: dist.get_process_group_ranks(getter()) if name.endswith("group") else getter()
            for name, getter in getters.items()
        }

    for ours, theirs in run_ranks(lambda rank: [describe(library) for library in libraries], 4):
        assert ours == theirs


def test_the_groups_keep_the_backend_on_a_machine_with_a_gpu():
    def backends(rank):
        with mock.patch("torch.cuda.is_available", return_value=True):
            mp.initialize_model_parallel(2)
        return [dist.get_backend(group) for group in initialize._groups()]

    assert run_ranks(backends, 2) == [["gloo"] * 3] * 2


def test_a_backend_that_is_asked_for_goes_to_its_own_group():
    def backends(rank):
        mp.initialize_model_parallel(2, model_parallel_backend="cpu:gloo")
        return [dist.get_backend(group) for group in (mp.get_model_parallel_group(), mp.get_data_parallel_group())]

    assert run_ranks(backends, 2) == [["cpu:gloo", "gloo"]] * 2


@pytest.mark.parametrize("size", [1, 3])
def test_layers_start_and_train_as_in_fairscale(size):
    libraries = both_libraries()

    def exercise(library, name, shape, options):
        torch.manual_seed(0)
        layer = getattr(library.layers, name)(*shape, **options)
        initial = copy.deepcopy(layer.state_dict())
        if getattr(layer, "bias", None) is not None:
            nn.init.normal_(layer.bias)
        width = shape[0] // size if options.get("input_is_parallel") else shape[0]
        inputs = TOKENS if "Embedding" in name else torch.randn(2, 5, width, requires_grad=True)
        outputs = layer(inputs)
        outputs.backward(torch.randn_like(outputs))
        with torch.inference_mode():
            inferred = layer(inputs).clone()
        counts = {key: value for key, value in vars(layer).items() if isinstance(value, int) and key[0] != "_"}
        counts.pop("norm_type", None)  # fairscale stores another argument there
        return initial, outputs, inferred, inputs.grad, [p.grad for p in layer.parameters()], counts

    def check(rank):
        for library in libraries:
            library.initialize_model_parallel(size)
        for case in LAYERS:
            ours, theirs = (exercise(library, *case) for library in libraries)
            assert_close(ours, theirs, rtol=0, atol=0)

    run_ranks(check, 3)


def test_cross_entropy():
    libraries = both_libraries()

    def check(rank):
        torch.manual_seed(0)
        whole, weights = (torch.randn(2, 5, 12) * 30).requires_grad_(), torch.rand(2, 5)
        expected = F.cross_entropy(whole.transpose(1, 2), TOKENS, reduction="none")
        expected.backward(weights)
        ignored = TOKENS.where(TOKENS != 7, -100)
        losses = []
        for library in libraries:
            library.initialize_model_parallel(3)
            logits = whole.detach().chunk(3, -1)[rank].clone().requires_grad_()
            loss = library.vocab_parallel_cross_entropy(logits.clone(), TOKENS)
            loss.backward(weights)
            assert_close((loss, logits.grad), (expected, whole.grad.chunk(3, -1)[rank]))
            losses.append(library.vocab_parallel_cross_entropy(logits.clone(), ignored))
        assert_close(*losses)

        logits = whole.detach().chunk(3, -1)[rank].transpose(0, 1)
        before = logits.clone()
        assert_close(mp.vocab_parallel_cross_entropy(logits, TOKENS.T), expected.T)
        assert torch.equal(logits, before)
        flat = mp.vocab_parallel_cross_entropy(torch.zeros(1, 40_000, dtype=torch.half), torch.tensor([3]))
        assert_close(flat, torch.tensor([120_000.0]).log().half())
        with pytest.raises(ValueError, match="do not fit"):
            mp.vocab_parallel_cross_entropy(logits, TOKENS[0])

    run_ranks(check, 3)


def test_mappings_take_any_strides_and_spare_shared_gradients():
    def check(rank):
        mp.initialize_model_parallel(2)
        values = torch.arange(12.0).view(3, 4)
        assert_close(mappings.reduce_from_model_parallel_region((values + rank).T), (2 * values + 1).T)
        assert_close(mappings.gather_from_model_parallel_region((values + rank).T), torch.cat([values, values + 1]).T)
        assert_close(mappings.scatter_to_model_parallel_region(values), values[:, 2 * rank : 2 * rank + 2])

        leaf = values.clone().requires_grad_()
        (leaf * 1 + mappings.copy_to_model_parallel_region(leaf)).backward(torch.ones(3, 4))
        assert_close(leaf.grad, torch.full((3, 4), 3.0))

        leaf = values.clone().requires_grad_()
        mappings.reduce_from_model_parallel_region(leaf).sum().backward()
        assert_close((leaf, leaf.grad), (values, torch.ones(3, 4)))

    run_ranks(check, 2)


@pytest.mark.parametrize("kind", [layers.VocabParallelEmbedding, layers.ParallelEmbedding])
def test_embedding_options_mean_what_they_do_in_torch(kind):
    def check(rank):
        mp.initialize_model_parallel(3)
        for options in [
            {"padding_idx": 7},
            {"padding_idx": -1},
            {"max_norm": 1.0, "norm_type": 1.0},
            {"scale_grad_by_freq": True},
            {"sparse": True, "padding_idx": 4},
        ]:
            torch.manual_seed(0)
            whole, gradient = torch.randn(12, 6), torch.randn(2, 5, 6)
            plain = nn.Embedding.from_pretrained(whole.clone(), freeze=False, **options)
            layer = kind(12, 6, init_method=lambda weight, whole=whole: weight.copy_(whole), **options)
            for tokens in (TOKENS, torch.full_like(TOKENS, 9)):
                outputs = [module(tokens) for module in (layer, plain)]
                assert_close(*outputs)
                torch.autograd.backward(outputs, [gradient, gradient])
            split = splits_of(layer)["weight"]
            assert_close(layer.weight, own_part(plain.weight, split))
            assert_close(layer.weight.grad.to_dense(), own_part(plain.weight.grad.to_dense(), split))

    run_ranks(check, 3)


def test_layers_describe_their_splits():
    class SkipsTheConstructor(layers.ColumnParallelLinear):
        def __init__(self):
            nn.Module.__init__(self)
            self.weight = nn.Parameter(torch.zeros(2, 2))

    class Forwarding(nn.Module):
        def __getattr__(self, name):
            return getattr(SkipsTheConstructor(), name)

    def check(rank):
        mp.initialize_model_parallel(2)
        place = (mp.get_model_parallel_group(), rank % 2, 2)
        with torch.device("meta"):
            column, row = layers.ColumnParallelLinear(4, 12, stride=3), layers.RowParallelLinear(4, 12)
        assert column.weight.is_meta
        column = copy.deepcopy(column.to_empty(device="cpu").to(torch.bfloat16))
        assert splits_of(column) == {"weight": ((0, 3), *place), "bias": ((0, 3), *place)}
        assert splits_of(row) == {"weight": ((1, 1), *place)}
        assert splits_of(SkipsTheConstructor()) == {"weight": ((0, 1), *place)}
        assert splits_of(Forwarding()) == splits_of(nn.Linear(1, 1)) == {}

        torch.manual_seed(0)
        for kind in (layers.ColumnParallelLinear, layers.RowParallelLinear):
            layer = kind(12, 18, stride=3, keep_master_weight_for_test=True)
            assert torch.equal(layer.weight, own_part(layer.master_weight, splits_of(layer)["weight"]))
            assert torch.equal(layer.get_master_weight(), layer.master_weight)

    run_ranks(check, 4)


def test_an_assigned_group_is_used():
    def check(rank):
        initialize._MODEL_PARALLEL_GROUP = [dist.new_group([member]) for member in range(2)][rank]
        assert mp.get_model_parallel_src_rank() == rank
        assert layers.ColumnParallelLinear(3, 4)(torch.ones(3)).shape == (4,)

    run_ranks(check, 2)


def test_mistakes_are_explained():
    with pytest.raises(AssertionError, match="init_process_group"):
        mp.initialize_model_parallel(2)
    with pytest.raises(AssertionError, match="initialize_model_parallel"):
        layers.RowParallelLinear(2, 2)

    def check(rank):
        with pytest.raises(AssertionError, match="3 is not divisible by 2"):
            mp.initialize_model_parallel(2)
        with pytest.raises(ValueError, match="positive"):
            mp.initialize_model_parallel(0)
        assert not initialize.model_parallel_is_initialized()
        mp.initialize_model_parallel(3)
        with pytest.raises(AssertionError, match="already initialized"):
            mp.initialize_model_parallel(3)
        with pytest.raises(AssertionError, match="4 is not divisible by 3"):
            layers.ColumnParallelLinear(3, 4)
        with pytest.raises(ValueError, match="padding_idx"):
            layers.VocabParallelEmbedding(3, 4, padding_idx=3)
        layer = layers.RowParallelLinear(3, 4, input_is_parallel=True)
        mp.destroy_model_parallel()
        mp.initialize_model_parallel(1)
        with pytest.raises(RuntimeError, match=f"holds part {rank} of 3"):
            layer(torch.ones(1))

    run_ranks(check, 3)


@pytest.mark.parametrize("name", sorted({name for name, _, _ in LAYERS} | {"initialize_model_parallel"}))
def test_signatures_are_fairscales_and_the_tables(name):
    ours, theirs = (
        {
            argument.name: (argument.kind, argument.default)
            for argument in inspect.signature(
                getattr(library.layers, name, None) or getattr(library, name)
            ).parameters.values()
        }
        for library in both_libraries()
    )
    assert list(ours.items()) == list(theirs.items())
    assert list(ours) == list(ARGUMENTS[name])


def _feed_forward_on_gpus(rank):
    mp.initialize_model_parallel(2)
    torch.manual_seed(0)
    up = layers.ColumnParallelLinear(4, 8, gather_output=False).cuda()
    down = layers.RowParallelLinear(8, 4, input_is_parallel=True).cuda()
    inputs = torch.randn(3, 4).cuda().requires_grad_()
    outputs = down(up(inputs).relu())
    expected = F.linear(F.linear(inputs, up.get_master_weight()).relu(), down.get_master_weight())
    assert_close(outputs, expected)
    assert_close(torch.autograd.grad(outputs.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layers_on_gpus():
    run_ranks(_feed_forward_on_gpus, 2, backend="nccl")
