"""Whether saved optimizer state is of the live optimizer's algorithm. Settings and state both have to agree."""

from typing import Any

import torch

from compat.checkpoint.contents.checkpoint import OptimizerState
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.algorithms import algorithm_of
from compat.checkpoint.live.load.group_settings import KERNEL_CHOICES
from compat.checkpoint.live.view.optimizer import LiveOptimizer

_MOMENTS = {"exp_avg", "exp_avg_sq"}
# The state that each of torch's optimizers reads in a step. With several sets, any one will do.
_STATE_KEYS = {
    "Adadelta": [{"square_avg", "acc_delta"}],
    "Adafactor": [{"row_var", "col_var"}, {"variance"}],
    "Adagrad": [{"sum"}],
    "Adam": [_MOMENTS],
    "AdamW": [_MOMENTS],
    "Adamax": [{"exp_avg", "exp_inf"}],
    "ASGD": [{"ax", "eta", "mu"}],
    "LBFGS": [{"func_evals"}],
    "Muon": [{"momentum_buffer"}],
    "NAdam": [{*_MOMENTS, "mu_product"}],
    "RAdam": [_MOMENTS],
    "RMSprop": [{"square_avg"}],
    "Rprop": [{"prev", "step_size"}],
    "SGD": [{"momentum_buffer"}],
    "SparseAdam": [_MOMENTS],
}
_BOOKKEEPING = {"params", "param_names", "initial_lr", "maximize", *KERNEL_CHOICES}


def other_algorithm(saved: OptimizerState, live: LiveOptimizer) -> str | None:
    """What shows that the state is another algorithm's. None if nothing does."""
    if not saved.groups:
        return None
    live_name, saved_name = type(live.inner).__name__, algorithm_of(saved.groups[0].settings).name
    if not _settings_agree(saved.groups[0].settings, live.inner.param_groups[0]):
        return f"the state is of {saved_name}, and this optimizer is {live_name}"
    accepted = _keys_that_it_reads(live)
    if not accepted and (lacking := _settings_only_live(saved.groups[0].settings, live.inner.param_groups[0])):
        return (
            f"the state is of another algorithm: its settings lack {lacking}, and have others than those of {live_name}"
        )
    for entry in filter(None, saved.entries):
        if accepted and not any(keys <= entry.keys() for keys in accepted):
            lacking = listing(sorted(map(str, accepted[0] - entry.keys())))
            return f"the state is of another algorithm: it has {listing(entry)}, and {live_name} needs {lacking}"
    return None


def _settings_agree(saved: dict, live: dict) -> bool:
    """Whether a saved group's settings and a live one's can be those of one algorithm."""
    theirs, ours = algorithm_of(saved), algorithm_of(live)
    if theirs is ours:
        return True
    if not ours.oldest_keys:  # an optimizer that we do not know takes the state of one that has all its settings
        return live.keys() - _BOOKKEEPING <= saved.keys()
    are_both_torchs = "maximize" in saved and "maximize" in live  # then no setting is lacking for its age or origin
    return not are_both_torchs and (theirs.oldest_keys <= ours.oldest_keys or ours.oldest_keys <= theirs.oldest_keys)


def _settings_only_live(saved: dict, live: dict) -> str:
    """The settings that only the live optimizer has, if we know neither algorithm and each has some of its own."""
    ours, theirs = live.keys() - _BOOKKEEPING, saved.keys() - _BOOKKEEPING
    are_unknown = not algorithm_of(saved).oldest_keys and not algorithm_of(live).oldest_keys
    return listing(sorted(map(str, ours - theirs))) if are_unknown and theirs - ours else ""


def _keys_that_it_reads(live: LiveOptimizer) -> list[set[str]]:
    """The keys that a parameter's state needs: known for torch's classes, and otherwise seen in the live state."""
    kind = type(live.inner)
    if kind.__module__.startswith("torch.optim.") and kind.__name__ in _STATE_KEYS:
        return _STATE_KEYS[kind.__name__]
    seen: list[set[str]] = []
    for parameter, entry in live.inner.state.items():
        if isinstance(parameter, torch.Tensor) and isinstance(entry, dict) and entry:
            keys = set(entry) - {"step"}
            if keys not in seen:
                seen.append(keys)
    return seen or _keys_of_inherited_step(kind)


def _keys_of_inherited_step(kind: Any) -> list[set[str]]:
    """The keys that a subclass of one of torch's optimizers needs, if it has left `step` as it is."""
    is_inherited = getattr(kind.step, "__module__", "").startswith("torch.optim.")
    if not is_inherited or issubclass(kind, torch.optim.SGD):  # which needs no state
        return []
    return next((_STATE_KEYS[base.__name__] for base in kind.__mro__ if base.__name__ in _STATE_KEYS), [])
