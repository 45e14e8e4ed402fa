"""FlattenParamsWrapper on its own."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

from compat.nn import FlattenParamsWrapper
from compat.nn.misc.flatten_params_wrapper import FlatParameter
from tests.nn.data_parallel.fsdp.harness import (
    Model,
    adam,
    assert_same,
    assert_same_weights,
    mean_loss,
    train,
    trained_plainly,
)

CHOICES = {
    "all": lambda model: {},
    "some": lambda model: {"param_list": list(model.blocks[1].parameters())},
    "none": lambda model: {"param_list": [[]]},
    "named lists": lambda model: {
        "param_list": [list(model.blocks[2].parameters())[::-1], list(model.embed.parameters())],
        "flat_param_names": ["block", "table"],
    },
}


def flattened(choice, seed=0, wrapper=FlattenParamsWrapper):
    model = Model(seed)
    return wrapper(model, **CHOICES[choice](model))


@pytest.mark.parametrize("choice", CHOICES)
def test_it_trains_like_the_plain_model_and_loads_both_kinds_of_state_dict(choice):
    model, plain = flattened(choice), trained_plainly(range(2))
    train(model, adam(model.parameters()), range(2), mean_loss)
    assert_same_weights(model, plain)
    torch.testing.assert_close(model.embed.weight * 1, plain.embed.weight)  # usable between passes
    for state in (model.state_dict(), model.flat_state_dict()):
        other = flattened(choice, seed=1)
        other.load_state_dict(state)
        assert_same_weights(other, plain)


@pytest.mark.parametrize("choice", CHOICES)
def test_state_dicts_and_metadata_equal_fairscales(choice):
    def described(model):
        metadata = [model.metadata(index) for index in range(len(model.flat_params))]
        return model.state_dict(), model.flat_state_dict(), metadata, [name for name, _ in model.named_parameters()]

    theirs = flattened(choice, wrapper=importlib.import_module("fairscale.nn").FlattenParamsWrapper)
    assert_same(described(flattened(choice)), described(theirs))


def test_unflattening_over_other_memory_leaves_the_flat_parameter_alone():
    model = flattened("all")
    flat = model.flat_param
    with model.unflatten_params([torch.full_like(flat, 3.0)]):
        assert model.head.weight is model.embed.weight and not model.is_flattened
        assert {value for p in model.parameters() for value in p.flatten().tolist()} == {3.0}
    assert model.flat_param is flat
    assert_same_weights(model, Model())
    assert model.double().embed.weight.dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_memory_of_its_own(duplicate):
    model = flattened("all")
    twin = duplicate(model)
    assert isinstance(twin.flat_param, FlatParameter) and twin.metadata(0) == model.metadata(0)
    train(twin, adam(twin.parameters()), range(2), mean_loss)
    assert_same_weights(twin, trained_plainly(range(2)))
    assert_same_weights(model, Model())


def test_what_cannot_be_flattened_is_refused():
    layer = nn.Linear(2, 2)
    for arguments, message in (
        ({"param_list": [[layer.weight], [layer.weight]]}, "more than one list"),
        ({"param_list": [nn.Parameter(torch.ones(1))]}, "not the module's"),
        ({"flat_param_names": ["a", "b"]}, "a name of its own"),
    ):
        with pytest.raises(ValueError, match=message):
            FlattenParamsWrapper(layer, **arguments)
    with pytest.raises(ValueError, match="flattened again"):
        FlattenParamsWrapper(flattened("all"))
    layer.bias.requires_grad = False
    with pytest.raises(ValueError, match="same requires_grad, but weight has True, bias has False"):
        FlattenParamsWrapper(layer)
