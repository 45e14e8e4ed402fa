"""`load`: read, compare and check on all ranks, and only then change the model."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.contents.integrity import require_unchanged
from compat.checkpoint.errors import CheckpointError, MismatchError, blaming
from compat.checkpoint.live.load.fit import Fit, describe
from compat.checkpoint.live.load.hook_loading import HookLoading
from compat.checkpoint.live.load.opening import read_for
from compat.checkpoint.live.load.optimizer_loading import OptimizerLoading, usable_state
from compat.checkpoint.live.load.saved_names import SavedNames
from compat.checkpoint.live.load.weight_loading import WeightLoading
from compat.checkpoint.live.view import hooks, marked_splits, values
from compat.checkpoint.live.view.log import log
from compat.checkpoint.live.view.model import LiveModel
from compat.checkpoint.live.view.optimizer import LiveOptimizer
from compat.checkpoint.live.view.wrappers import team_of
from compat.checkpoint.options import Caller, Reading, called_from
from compat.checkpoint.ranks import checks
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.sources.named import Source, located
from compat.checkpoint.stores import StorageOptions
from compat.checkpoint.transforms import casting


def load(
    source: Source,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
    tensor_parallel_group: dist.ProcessGroup | None = None,
    saved_model: Any = None,
    storage_options: StorageOptions = None,
    **reading_options: Any,
) -> dict[Any, Any]:
    """Load a fairscale or native checkpoint into a model and its optimizer, and return the checkpoint's `extra`.

    The model can be plain, or wrapped and sharded in any way. Every rank of it must make this call, and reads only its
    own part. `process_group` names those ranks where the model's own groups do not. Parameters with Megatron's marks
    are split across `tensor_parallel_group`.

    What does not fit raises a `CheckpointError` on every rank, before anything is changed. With `strict=False` the
    rest is loaded, and a warning lists what was not. The reading options are those of `convert`, whose `model` is
    `saved_model` here: it describes a saving run that was built in another way. `storage_options` go to the
    fsspec driver of a URL.
    """
    reading = Reading(model=saved_model, **reading_options)
    team = team_of(model, optimizer, process_group, tensor_parallel_group)
    optimizer = None if reading.weights_only else optimizer
    may_be_slices = tensor_parallel_group is None and any(marked_splits.marked_names(model))
    named = team.run(lambda: located(source, storage_options))
    with blaming(named.paths[0]), called_from(Caller.LOAD):
        loading = team.run(
            lambda: _RankLoad(named, reading, LiveModel(model, optimizer, tensor_parallel_group), optimizer, team)
        )
        share = (team.index, team.size) if checks.reads_same_files(loading.checkpoint, team) else (0, 1)
        _require_fit(team, lambda: loading.fit, strict, may_be_slices)  # at once, because the checks read everything
        fits = _require_fit(team, lambda: loading.check(*share), strict, may_be_slices)
        extra = team.run(lambda: values.loaded(_extra_of_this_rank(loading.checkpoint, team)))
        try:
            team.run(loading.apply)
        except CheckpointError as error:
            error.advice = f"Loading had begun, so the model is now incomplete: load again before use. {error.advice}"
            raise
    if team.is_first:
        log(named.paths[0], _notices(loading.checkpoint, fits))
    if lines := describe(fits):
        warnings.warn(str(MismatchError("was loaded in part", file=named.paths[0], details=lines)), stacklevel=2)
    return extra


def _notices(checkpoint: Checkpoint, fits: list[Fit]) -> list[str]:
    """All that the ranks and the readers have to tell the user."""
    findings = checkpoint.findings
    notices = []
    for given in (*(fit.notices for fit in fits), findings.notices):
        notices += [notice for notice in given if notice not in findings.assumed]
    notices += [f"Assumed: {item}" for item in findings.assumed]
    notices += [f"Not in extra: {item}" for item in findings.not_kept]
    return notices


def _extra_of_this_rank(checkpoint: Checkpoint, team: Team) -> dict[Any, Any]:
    """This rank's `extra`, where the saving ranks' differed and there are as many now. Otherwise the first rank's."""
    saved = checkpoint.rank_extras
    if saved is None:
        return checkpoint.extra
    is_same_job = dist.is_initialized() and dist.get_world_size() == saved.world_size
    if team.size == len(saved.ranks):
        extra = saved.extras[team.index]
    elif team.size == 1 and is_same_job and dist.get_rank() in saved.ranks:  # each rank loads before it wraps
        extra = saved.extras[saved.ranks.index(dist.get_rank())]
    else:
        checkpoint.findings.notice(
            f"Each of {len(saved.ranks)} ranks saved an extra of its own. This is another number of ranks, so all get "
            "the first one's."
        )
        extra = None
    return checkpoint.extra if extra is None else extra


def _require_fit(team: Team, find_fit: Callable[[], Fit], strict: bool, may_be_slices: bool) -> list[Fit]:
    """All ranks' fits. If anything does not fit and any rank is strict, all of them raise."""
    fits, demands = zip(*team.gather(lambda: (find_fit(), strict)), strict=True)
    if any(demands) and (lines := describe(fits)):
        advice = "Nothing was loaded. Build the model as the saving run did, or pass strict=False to load what fits."
        if may_be_slices:
            advice = f"Nothing was loaded. The model has parameters that are marked as split. {marked_splits.ADVICE}"
        raise MismatchError("does not fit the model", details=lines, advice=advice)
    return list(fits)


class _RankLoad:
    """One rank's part of a load. The constructor pairs the names, `check` reads, and only `apply` changes anything."""

    def __init__(self, source: Source, reading: Reading, live_model: LiveModel, optimizer: Any, team: Team) -> None:
        live = None if optimizer is None else LiveOptimizer(optimizer, live_model)
        self.checkpoint, self.fit = read_for(source, reading, live_model, live), Fit()
        self.fit.notices += hooks.notices(live_model)
        loading = HookLoading if hooks.has_load_hooks(live_model) else WeightLoading
        names = SavedNames(self.checkpoint, live_model, team, reading.keep_experts, self.fit)
        self._weights = loading(self.checkpoint, live_model, names, self.fit)
        self._optimizer = None
        if live is not None and (saved := usable_state(self.checkpoint, live, self.fit)) is not None:
            self._optimizer = OptimizerLoading(self.checkpoint, saved, live, live_model, self._weights, self.fit)
        self._unused_storages = [] if live is None else self.checkpoint.origin.storages

    def check(self, index: int, count: int) -> Fit:
        """Do this rank's share of the checks that have to read values."""
        checkpoint = self.checkpoint
        checks.check_share_of_storages(checkpoint, checkpoint.tensors(), self._unused_storages, index, count)
        self.fit.notices += checks.run_share_of_checks(checkpoint, index, count)
        self._weights.compare_ties(index, count, self.fit)
        casting.try_casts(list(checkpoint.weights.values())[index::count])
        return self.fit

    def apply(self) -> None:
        self._weights.apply()
        if self._optimizer is not None:
            with torch.inference_mode(False):  # or no step could change the new state
                self._optimizer.apply()
        require_unchanged([*self.checkpoint.origin.files, *self.checkpoint.origin.members])
