"""The ways in which ranks cut a model. To add one, write a module with a `Scheme`, and list it here."""

from collections.abc import Collection

from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.weights import fsdp_weights, torch_fsdp_weights, whole_weights
from compat.checkpoint.sources.weights.scheme import Scheme

# The first that recognises the weights counts.
_SCHEMES = (torch_fsdp_weights.SCHEME, fsdp_weights.SCHEME, whole_weights.SCHEME)


def scheme_of(weights: Weights, layout: Layout | None, model: PlainModel | None) -> Scheme:
    return next(scheme for scheme in _SCHEMES if scheme.recognise(weights, layout, model))


def needs_other_ranks(weights: Weights, layouts: Collection[Layout], model: PlainModel | None) -> bool:
    return any(scheme.needs_other_ranks(weights, layouts, model) for scheme in _SCHEMES)
