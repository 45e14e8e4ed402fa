"""AdaScale's moving averages, in the form that fairscale keeps under `optimizer.state["adascale"]`.

For each parameter group there is the squared norm of the true gradient, and the variance of the batches' gradients.
Arrays are replaced and never changed, because state dicts share them.
"""

import numpy as np

Averages = dict[str, np.ndarray]

SQUARE, VARIANCE = "grad_sqr_avg", "grad_var_avg"


def initial(groups: int) -> Averages:
    """The averages that give a gain of 1."""
    return {SQUARE: np.ones(groups), VARIANCE: np.zeros(groups)}


def add_group(averages: Averages) -> None:
    """Extend the averages by the values with which a new parameter group starts."""
    for key, values in averages.items():
        if not key.endswith("_count"):  # which all groups share
            averages[key] = np.append(values, 1 if key == SQUARE else 0)


def scale_variance(averages: Averages, factor: float) -> None:
    """Multiply the variance, and the sums that it is computed from."""
    for key in averages.keys() & {VARIANCE, f"{VARIANCE}_biased", f"{VARIANCE}_total"}:
        averages[key] = averages[key] * factor


def estimate(apart: np.ndarray, together: np.ndarray, batches: int, scale: float) -> Averages:
    """One step's values (Johnson et al., 2020, appendix B.3).

    `apart` is the sum of the squared norms of the batches' gradients, and `together` the squared norm of their mean.
    """
    variance = apart * (scale / batches) / (batches - 1) - together * scale / (batches - 1)
    return {SQUARE: np.maximum(together - variance / scale, 0.0), VARIANCE: np.maximum(variance, 1e-6)}


def update_debiased(averages: Averages, key: str, latest: np.ndarray, smoothing: float) -> None:
    """An exponential average from zero, divided by the weight that its samples have so far."""
    for part, sample in ((f"{key}_biased", latest), (f"{key}_unbias", np.ones_like(latest))):
        averages[part] = smoothing * averages.get(part, 0.0) + (1 - smoothing) * sample
    averages[key] = averages[f"{key}_biased"] / averages[f"{key}_unbias"]


def update_after_warmup(averages: Averages, key: str, latest: np.ndarray, smoothing: float) -> None:
    """The plain mean of the first samples, and an exponential average from there on."""
    count = averages[f"{key}_count"] = averages.get(f"{key}_count", np.zeros(1)) + 1
    if count[0] < 1 / (1 - smoothing):
        averages[f"{key}_total"] = averages.get(f"{key}_total", 0.0) + latest
        averages[key] = averages[f"{key}_total"] / count
    else:
        averages[key] = smoothing * averages[key] + (1 - smoothing) * latest
