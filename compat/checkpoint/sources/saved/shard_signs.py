"""Tell a local state dict from a whole one, and read the wrapping from `_metadata`."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.tensors.lazy import LazyTensor


def is_known_buffer(name: str) -> bool:
    return names.leaf(name) in assumptions.BUFFER_NAMES


def is_conventional_parameter(name: str) -> bool:
    return names.leaf(name).endswith(assumptions.PARAMETER_ENDINGS)


def likely_parameters(tensors: dict[str, LazyTensor]) -> list[str]:
    """The tensors that must not differ between replicas, where nothing lists the buffers.

    Beside torch's usual names, a vector under another name is taken for a statistic. A matrix never is.
    """
    has_usual_names = any(map(is_conventional_parameter, tensors))
    parameters = []
    for name, tensor in tensors.items():
        may_be_trained = tensor.dtype.is_floating_point and (len(tensor.shape) > 1 or not has_usual_names)
        if is_conventional_parameter(name) or (may_be_trained and not is_known_buffer(name)):
            parameters.append(name)
    return parameters


def has_flat_keys(weights: Weights) -> bool:
    return any(map(names.is_flat_key, weights.tensors))


def wrapper_paths(weights: Weights) -> list[str]:
    """The FSDP wrappers that `_metadata` shows, parents first."""
    marked = [module for module in weights.modules or () if names.leaf(module) in names.WRAPPER_CHILDREN]
    return list(dict.fromkeys(map(names.unwrapped, marked)))


def module_order(weights: Weights) -> list[str] | None:
    """The plain model's modules in their order, if `_metadata` records them."""
    return None if weights.modules is None else list(dict.fromkeys(map(names.unwrapped, weights.modules)))


def without_wrappers(weights: Weights, model: PlainModel | None) -> Weights:
    """The keys as the unwrapped model has them."""
    weights = _renamed(weights, "")
    while prefix := next(
        (prefix for prefix in assumptions.WRAPPER_PREFIXES if _is_wrapper_prefix(prefix, weights, model)), None
    ):
        weights = replace(_renamed(weights, prefix), prefixes=(*weights.prefixes, prefix))
    if model is not None and any(".module." in key for key in weights.tensors):
        # `checkpoint_wrapper` of 0.3.0 inserts `module`. Only the model tells that from a real child.
        known = set(model.order)
        plain = {key: key.replace(".module.", ".") for key in weights.tensors.keys() - known}
        plain = {key: name for key, name in plain.items() if name in known and name not in weights.tensors}
        weights = replace(weights, tensors={plain.get(key, key): tensor for key, tensor in weights.tensors.items()})
    return weights


def _is_wrapper_prefix(prefix: str, weights: Weights, model: PlainModel | None) -> bool:
    """Whether all keys start with `prefix` because of a wrapper, and not because the model has such a child."""
    if model is not None and _depth(prefix, model.order) >= max(_depth(prefix, weights.tensors), 1):
        return False  # the model has a child of that name
    if weights.has_final_names and model is None:
        return False
    if "" in wrapper_paths(weights):  # below FSDP, it is the name of a real child
        return False
    # Up to 0.3.0 the flat parameter stands beside the wrapped `module`, and has no prefix itself.
    keys = [key for key in weights.tensors if key != "flat_param" or prefix != "module"]
    below = [module for module in weights.modules or () if module]
    if not keys:
        return bool(below) and all(names.is_within(module, prefix) for module in below)
    return all(key.startswith(f"{prefix}.") for key in keys)


def _depth(prefix: str, keys: Iterable[str]) -> int:
    """How often a prefix stands at the start of a key, at most."""
    return max((len(list(itertools.takewhile(prefix.__eq__, key.split(".")[:-1]))) for key in keys), default=0)


def _renamed(weights: Weights, prefix: str) -> Weights:
    """The weights without a prefix, and without the children that FSDP puts into names."""

    def strip(name: str) -> str:
        return name[len(prefix) + 1 :] if prefix and names.is_within(name, prefix) else name

    def renamed(items: dict[str, Any]) -> dict[str, Any]:
        keys = " ".join(items)
        if not prefix and not any(child in keys for child in names.WRAPPER_CHILDREN):
            return dict(items)
        return {names.unwrapped(strip(key)): value for key, value in items.items()}

    modules = weights.modules
    if prefix and modules is not None:
        modules = tuple(map(strip, modules))
    return replace(
        weights,
        tensors=renamed(weights.tensors),
        others=renamed(weights.others),
        modules=modules,
        versions=renamed(weights.versions),
    )


def key_of_unit(key: str, weights: Weights) -> str:
    """Metadata of 0.3.7 and 0.3.8 does not say whether the flat key ends in `_0`."""
    is_older = key.endswith("flat_param_0") and key not in weights.tensors and key[:-2] in weights.tensors
    return key[:-2] if is_older else key


def is_whole_under(weights: Weights, layout: Layout) -> bool:
    """Whether weights are whole, though shard metadata is beside them. fairseq and metaseq save them so."""
    for unit in layout.units:
        for member in unit.members:
            tensor = weights.tensors.get(member.name)
            if tensor is not None and tensor.shape != member.shape and len(tensor.shape) == 1:
                return False
    return not has_flat_keys(weights)


def is_local(weights: Weights, layout: Layout | None, model: PlainModel | None) -> bool:
    """Whether units have to be joined or unflattened."""
    if has_flat_keys(weights):
        return True
    if layout is not None and layout.units:
        return not is_whole_under(weights, layout)
    if model is not None and not model.parameters.keys().isdisjoint(weights.tensors):
        return _is_cut_from(weights, model)
    return not weights.is_known_whole and _looks_local(weights)


def _is_cut_from(weights: Weights, model: PlainModel) -> bool:
    """Whether the weights have vectors where the model has other shapes."""
    held = weights.shapes
    cut = [(held[name], shape) for name, shape in model.shapes.items() if held.get(name, shape) != shape]
    return any(len(saved) == 1 and len(whole) != 1 for saved, whole in cut) or (bool(cut) and _is_all_1d(weights))


def _looks_local(weights: Weights) -> bool:
    """Whether a state dict is one rank's, where neither metadata nor a model can tell."""
    if _has_cut_wrapper(weights):
        return True
    if _is_recorded_as_whole(weights):
        return False
    # A whole state dict has `_fsdp_wrapped_module` in its `_metadata`, and so has a local one up to 0.3.8.
    may_be_local = weights.modules is None or bool(wrapper_paths(weights))
    return _has_cut_layer(weights) or (may_be_local and _is_all_1d(weights))


def _is_recorded_as_whole(weights: Weights) -> bool:
    return set(map(names.leaf, weights.modules or ())) >= set(names.WRAPPER_CHILDREN)


def _has_cut_layer(weights: Weights) -> bool:
    """No whole layer has a 1-D weight and a bias of another length."""
    vectors = {
        name: tensor.numel
        for name, tensor in weights.tensors.items()
        if len(tensor.shape) == 1 and tensor.dtype.is_floating_point
    }
    layers = (names.parent(name) for name in vectors if names.leaf(name) == "weight")
    pairs = ((vectors[names.join(layer, "weight")], vectors.get(names.join(layer, "bias"))) for layer in layers)
    return any(bias not in (None, weight, 1) for weight, bias in pairs)


def _has_cut_wrapper(weights: Weights) -> bool:
    """From 0.3.9, only a local state dict lacks `_fsdp_wrapped_module` in its `_metadata`."""
    leaves = set(map(names.leaf, weights.modules or ()))
    is_local_record = names.FLATTEN_CHILD in leaves and names.FSDP_CHILD not in leaves
    return is_local_record and all(len(tensor.shape) <= 1 for tensor in weights.tensors.values())


def _is_all_1d(weights: Weights) -> bool:
    shapes = [tensor.shape for name, tensor in weights.tensors.items() if is_conventional_parameter(name)]
    return len(shapes) > 1 and all(len(shape) == 1 for shape in shapes)


def is_partial(weights: Weights, layouts: Iterable[Layout], model: PlainModel | None) -> bool:
    """Whether other ranks' files are needed, as far as one file tells. A run on one rank saves whole flat tensors."""
    weights = without_wrappers(weights, model)
    for layout in layouts:
        held = [(weights.tensors.get(key_of_unit(unit.key, weights)), unit.numel) for unit in layout.units]
        if held and all(tensor is not None for tensor, _ in held):
            return any(tensor is not None and tensor.numel < numel for tensor, numel in held)
    if model is None or not is_local(weights, None, model):
        return is_local(weights, None, model)
    saved = sum(tensor.numel for name, tensor in weights.tensors.items() if name not in model.buffers)
    return saved < sum(math.prod(model.parameters[name].shape) for name in model.owners)
