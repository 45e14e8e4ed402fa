"""FlattenParamsWrapper is dropped: its state dict is already the plain module's.

An optimizer that treats each value alone, as Adam and SGD do, gives the same numbers. One that takes a norm of each
parameter, as LAMB does, saw one flat parameter. Where code wants a flat vector, torch makes a copy.
"""

import torch
from fairscale.nn.misc import FlattenParamsWrapper
from fairscale.nn.misc.flatten_params_wrapper import FlatParameter
from torch.nn.utils import parameters_to_vector
from toy import ADAM, network, train


def before():
    model = FlattenParamsWrapper(network())
    weights = train(model, torch.optim.AdamW(model.parameters(), **ADAM))
    assert isinstance(model.flat_param, FlatParameter) and model.flat_params[0] is model.flat_param_0
    vector = model.flat_state_dict()["flat_param_0"]
    views = [view.detach().clone() for view in model.get_param_views()]
    with model.unflatten_params():
        count = len(list(model.parameters()))
    return weights, vector, views, count


def after():
    model = network()
    weights = train(model, torch.optim.AdamW(model.parameters(), **ADAM))
    vector = parameters_to_vector(model.parameters()).detach()
    views = [parameter.detach() for parameter in model.parameters()]
    return weights, vector, views, len(views)
