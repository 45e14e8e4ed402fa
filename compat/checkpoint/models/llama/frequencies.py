"""The rotary frequencies that Llama 1 and 2 saved. They show the theta with which the model was built."""

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.options import option
from compat.checkpoint.tensors.floats import as_floats
from compat.checkpoint.tensors.lazy import LazyTensor

_MOST_FREQUENCIES = 1024
_PRECISION, _SMALLEST = 2**-7, 2**-24  # of bfloat16, with room for a second rounding; of float16


def is_saved_table(name: str) -> bool:
    """Whether a tensor holds frequencies.

    Llama 2 saved them once, Llama 1 in each layer, and torchtitan as complex numbers for each position.
    """
    return f".{name}".endswith(".rope.freqs") or name == "freqs_cis"


def agreed_theta(checkpoint: Checkpoint, stated: float | None) -> float | None:
    """The stated theta, or else the one that the frequencies show. Those that fit no theta are no evidence."""
    name = next((name for name in checkpoint.weights if f".{name}".endswith(".rope.freqs")), None)
    values = None if name is None else _values(checkpoint.weights[name])
    if values is None or (isinstance(stated, int | float) and stated > 0 and _fit(values, stated)):
        return stated
    shown = _theta_of(values)
    if stated is not None and shown is not None:
        raise MismatchError(
            f"has {name} of a rope_theta of {shown:,.0f}, and its settings say {stated}",
            advice=f"Pass the one that it was trained with, as in {option('config', {'rope_theta': shown})}.",
        )
    return stated if shown is None else shown


def _values(tensor: LazyTensor) -> np.ndarray | None:
    if len(tensor.shape) != 1 or not 1 < tensor.numel <= _MOST_FREQUENCIES or not tensor.dtype.is_floating_point:
        return None
    return as_floats(tensor.run(0, tensor.numel), tensor.dtype).astype(np.float64)


def _fit(values: np.ndarray, theta: float) -> bool:
    """Whether these are the frequencies of this theta, as far as half precision can show."""
    exact = float(theta) ** -(np.arange(len(values)) / len(values))
    return bool(np.all(np.abs(values - exact) <= exact * _PRECISION + _SMALLEST))


def _theta_of(values: np.ndarray) -> float | None:
    """The roundest theta that fits. The last frequency that float16 still holds well gives the estimate."""
    (usable,) = np.nonzero((values > 2**-14) & (values < 1))
    if not len(usable) or not usable[-1]:
        return None
    estimate = values[usable[-1]] ** -(len(values) / usable[-1]) if len(values) / usable[-1] < 32 else 0
    rounded = (float(f"{estimate:.{digits}e}") for digits in range(4))
    return next((theta for theta in rounded if theta > 1 and _fit(values, theta)), None)
