"""The ways in which ranks cut a model. To add one, write a module with a `Scheme`, and list it here.

Start at `scheme`. fsdp/, torch_fsdp/, whole/ and `rows` each join one kind of weights, with the optimizer state that
goes with it. `optimizer_forms` tells which kind of state the files have. The other modules serve several schemes.
"""

from collections.abc import Collection

from compat.checkpoint.combining.ranked import Ranked, first_difference
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.schemes import rows
from compat.checkpoint.sources.schemes.fsdp import weights as fsdp_weights
from compat.checkpoint.sources.schemes.scheme import Scheme
from compat.checkpoint.sources.schemes.torch_fsdp import weights as torch_fsdp_weights
from compat.checkpoint.sources.schemes.whole import weights as whole_weights

# The first that recognises the weights counts.
_SCHEMES = (torch_fsdp_weights.SCHEME, rows.SCHEME, fsdp_weights.SCHEME, whole_weights.SCHEME)


def scheme_of(weights: Weights, layout: Layout | None, model: PlainModel | None) -> Scheme:
    """The scheme for the first rank's state dict."""
    return next(scheme for scheme in _SCHEMES if scheme.recognise(weights, layout, model))


def needs_other_ranks(weights: Weights, layouts: Collection[Layout], model: PlainModel | None) -> bool:
    return any(scheme.needs_other_ranks(weights, layouts, model) for scheme in _SCHEMES)


def require_same_tensors(ranks: Ranked[Weights]) -> None:
    """Files of one save have the same names, shapes and dtypes, as far as their scheme says so."""
    if not ranks.values:
        return
    alike = scheme_of(ranks.first, None, None).alike_on_all_ranks

    def signature(weights: Weights) -> dict[str, tuple[tuple[int, ...], str]]:
        return {key: (tensor.shape, tensor.dtype.name) for key, tensor in alike(weights).items()}

    first = signature(ranks.first)
    if any(signature(weights) != first for weights in ranks.values[1:]):
        ranks.require_same(
            signature, lambda *pair: f"another world size or model ({first_difference(*map(_shown, pair))})"
        )


def _shown(signature: dict[str, tuple[tuple[int, ...], str]]) -> dict[str, str]:
    return {key: f"{dtype}{list(shape)}" for key, (shape, dtype) in signature.items()}
