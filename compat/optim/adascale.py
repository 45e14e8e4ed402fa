"""AdaScale (Johnson et al., 2020): raise the learning rate as far as a larger batch has lowered the gradient noise."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from compat._collectives import combined, sending_from
from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.autograd import backward_pass_id
from compat._torch.optimizer_wrapper import OptimizerWrapper, call_last_in_backward, pass_accumulates_into
from compat.optim import _gradient_noise as noise
from compat.optim.oss import OSS

_STATE_KEY = "adascale"

_Squares = list[tuple[int, torch.Tensor]]  # squared norms of gradients, each with the index of its group


class AdaScale(OptimizerWrapper):
    """Steps `optimizer` with each group's learning rate multiplied by its `gain`, which lies between 1 and `scale`.

    The gain comes from comparing the gradients of `world_size` ranks, and of `num_gradients_to_accumulate` backward
    passes on each, with their mean. Every rank must run that many passes for each step.
    """

    @takes_older_arguments("AdaScale")
    def __init__(
        self,
        optimizer: Optimizer,
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        is_scaled_loss: bool = True,
        debias_ewma: bool = True,
    ) -> None:
        super().__init__(optimizer)
        if world_size is None:
            world_size = dist.get_world_size() if dist.is_initialized() else 1
        self._world_size = world_size
        self._is_scaled_loss = is_scaled_loss
        self._update_average = noise.update_debiased if debias_ewma else noise.update_after_warmup
        self._hook_handles: list[RemovableHandle] = []
        self._squares: _Squares = []  # of this rank's gradients, since the last estimate
        self._awaited_passes: set[int] = set()
        self._finished_passes = 0
        self.set_num_gradients_to_accumulate(num_gradients_to_accumulate)
        if smoothing is not None:
            self._smoothing = smoothing
        self.set_scale(self._batches if scale is None else scale, update_estimate=False)
        self._kept_state.setdefault(_STATE_KEY, noise.initial(len(self.param_groups)))
        self._hook()

    @property
    def scale(self) -> float:
        """How many times larger the batch is than the one that the learning rate was chosen for."""
        return self._scale

    @property
    def smoothing(self) -> float:
        """The weight of the past in the moving averages."""
        return self._smoothing

    def gain(self, pg_idx: int | None = None) -> float:
        """How many steps at scale 1 the next step is worth, for one parameter group or for all together."""
        groups = slice(None) if pg_idx is None else pg_idx
        square, variance = (self._state[key][groups].sum() for key in (noise.SQUARE, noise.VARIANCE))
        return float((variance + square) / (variance / self._scale + square))

    def set_scale(self, scale: float, update_estimate: bool = True) -> None:
        """Follow a change of the batch size. `update_estimate` carries the averaged variance over to it."""
        self._require_whole_step("set_scale")
        if not scale >= 1:
            raise AssertionError(f"scale must be at least 1, not {scale!r}")
        if update_estimate:
            noise.scale_variance(self._state, self._scale / scale)
        self._scale: float = scale

    def set_num_gradients_to_accumulate(self, num_gradients_to_accumulate: int, update_smoothing: bool = True) -> None:
        """Change the number of backward passes in a step. The scale stays as it is until `set_scale`."""
        self._require_whole_step("set_num_gradients_to_accumulate")
        if num_gradients_to_accumulate < 1:
            raise AssertionError(f"num_gradients_to_accumulate must be at least 1, not {num_gradients_to_accumulate}")
        if self._world_size * num_gradients_to_accumulate <= 1:
            raise RuntimeError("AdaScale compares gradients, so it needs several ranks or gradient accumulation.")
        self._passes_per_step = num_gradients_to_accumulate
        if update_smoothing:
            self._smoothing = max(1 - self._batches / 1000, 0)

    def scale_grad_by_num_grads_to_accum(self) -> None:
        """With `is_scaled_loss=False`, turn the sum of the accumulated gradients into their mean."""
        self._require_whole_step("scale_grad_by_num_grads_to_accum")
        if self._is_scaled_loss or self._passes_per_step == 1:
            raise AssertionError("Gradients are scaled only with accumulation, and with is_scaled_loss=False.")
        for _, parameter in _with_gradients(self.param_groups):
            parameter.grad.div_(self._passes_per_step)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step the wrapped optimizer, with each learning rate multiplied by its gain for this call alone."""
        self._require_whole_step("step")
        rates = [group["lr"] for group in self.param_groups]
        try:
            for index, group in enumerate(self.param_groups):
                group["lr"] = rates[index] * self.gain(index)
            return self._optimizer.step(*args, **kwargs)
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._require_whole_step("zero_grad")
        self._optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, pg: dict[str, Any]) -> None:
        self._require_whole_step("add_param_group")
        averages = self._state
        self._optimizer.add_param_group(pg)
        noise.add_group(averages)
        self._hook()

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state dict, with the moving averages under `["state"]["adascale"]`."""
        self._require_whole_step("state_dict")
        saved = self._optimizer.state_dict()
        return {**saved, "state": {**saved["state"], _STATE_KEY: dict(self._state)}}

    def load_state_dict(self, data: dict[str, Any]) -> None:
        """Load a state dict. One that was saved without AdaScale starts the moving averages afresh."""
        self._require_whole_step("load_state_dict")
        averages = noise.initial(len(self.param_groups))
        if _STATE_KEY in data.get("state", ()):
            data = {**data, "state": dict(data["state"])}
            averages = dict(data["state"].pop(_STATE_KEY))
        self._optimizer.load_state_dict(data)
        self._kept_state[_STATE_KEY] = averages

    def unhook(self) -> None:
        """Stop watching the gradients. Until then, the parameters and this object keep each other alive."""
        while self._hook_handles:
            self._hook_handles.pop().remove()

    def _wrapped_optimizer(self) -> Optimizer:
        return self._optimizer

    def _wrapper_state(self) -> dict[str, Any]:
        return {_STATE_KEY: dict(self._state)}

    def _load_wrapper_state(self, state: dict[str, Any]) -> None:
        averages = state.get(_STATE_KEY) or noise.initial(len(self.param_groups))
        self._kept_state[_STATE_KEY] = {key: torch.as_tensor(values).numpy() for key, values in averages.items()}

    @property
    def _batches(self) -> int:
        return self._world_size * self._passes_per_step

    @property
    def _local_optimizer(self) -> Optimizer:
        """The optimizer that updates parameters on this rank, and whose state is saved."""
        return self._optimizer.optim if isinstance(self._optimizer, OSS) else self._optimizer

    @property
    def _kept_state(self) -> dict[Any, Any]:
        return self._local_optimizer.state

    @property
    def _state(self) -> noise.Averages:
        # A load that goes to the wrapped optimizer directly may drop the entry.
        return self._kept_state.setdefault(_STATE_KEY, noise.initial(len(self.param_groups)))

    def _require_whole_step(self, method: str) -> None:
        if self._squares:
            raise AssertionError(
                f"{method}() was called after {self._finished_passes} of the {self._passes_per_step} backward passes "
                "that AdaScale expects in a step. Run as many as num_gradients_to_accumulate says."
            )

    def _hook(self) -> None:
        self.unhook()
        for index, parameter in _members(self.param_groups):
            if parameter.is_floating_point():
                is_trainable = parameter.requires_grad  # a frozen one takes no hook, and may be unfrozen later
                hook = functools.partial(self._note_gradient, index, parameter)
                self._hook_handles.append(parameter.requires_grad_().register_hook(hook))
                parameter.requires_grad_(is_trainable)

    def _note_gradient(self, group: int, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """A hook on each parameter, which records the squared norm of this pass's own gradient."""
        if gradient is None or not pass_accumulates_into(parameter):
            return
        self._squares.append((group, _squared_norm(gradient)))
        if backward_pass_id() not in self._awaited_passes:
            self._awaited_passes.add(backward_pass_id())
            call_last_in_backward(self._finish_pass)

    def _finish_pass(self) -> None:
        """Count a backward pass, and update the averages if it is the step's last."""
        if not self._awaited_passes:  # nested passes end together, and count once
            return
        self._awaited_passes.clear()
        self._finished_passes += 1
        if self._finished_passes == self._passes_per_step:
            squares, self._squares, self._finished_passes = self._squares, [], 0
            with sending_from(squares[0][1].device):
                self._update_estimate(squares)

    def _update_estimate(self, squares: _Squares) -> None:
        """Compare the batches' squared gradients with that of their mean, and add the result to the averages."""
        apart = _sums(squares, len(self.param_groups), np.float32)
        if self._world_size > 1:
            apart = _summed_over(dist.group.WORLD, apart)
        together = self._squares_of_the_mean()
        if self._is_scaled_loss:
            apart = apart * self._passes_per_step**2
        else:
            together = together / self._passes_per_step**2
        if np.isfinite(apart).all() and np.isfinite(together).all():  # a gradient scaler skips the other steps
            for key, latest in noise.estimate(apart, together, self._batches, self._scale).items():
                self._update_average(self._state, key, latest, self._smoothing)

    def _squares_of_the_mean(self) -> np.ndarray:
        """Each group's squared norm of the averaged gradient, of which a rank may hold only a part."""
        groups = self._local_optimizer.param_groups  # with OSS, a rank measures the gradients that it owns
        of_wholes: _Squares = []
        of_shards: _Squares = []
        for index, parameter in _with_gradients(groups):
            square, shard_count = _squared_norm(parameter.grad), getattr(parameter, "_shard_count", 1)
            if shard_count > 1:  # FullyShardedDataParallel's. Each replica of a shard adds its share of the square
                of_shards.append((index, square * (shard_count / dist.get_world_size())))
            else:
                of_wholes.append((index, square))
        sums = _sums(of_wholes, len(groups), np.float64)
        if of_shards:
            sums += _summed_over(dist.group.WORLD, _sums(of_shards, len(groups), np.float64))
        return _summed_over(self._optimizer.group, sums) if isinstance(self._optimizer, OSS) else sums


class AdaScaleWrapper(AdaScale):
    """AdaScale with an optimizer's signature. It builds `optim_cls` from `params` and the remaining keywords."""

    def __init__(
        self,
        params: Iterable[Any],
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        debias_ewma: bool = True,
        optim_cls: Callable[..., Optimizer] = SGD,
        **additional_optim_args: Any,
    ) -> None:
        optimizer = optim_cls(params, **additional_optim_args)
        # fairscale 0.4.13 hands `debias_ewma` on under this other name, and its runs and files depend on that.
        super().__init__(
            optimizer, world_size, scale, smoothing, num_gradients_to_accumulate, is_scaled_loss=debias_ewma
        )


def _members(groups: list[dict[str, Any]]) -> Iterator[tuple[int, Any]]:
    """Each parameter, after the index of its group."""
    for index, group in enumerate(groups):
        for parameter in group["params"]:
            yield index, parameter


def _with_gradients(groups: list[dict[str, Any]]) -> list[tuple[int, Any]]:
    return [(index, parameter) for index, parameter in _members(groups) if parameter.grad is not None]


def _squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    return values.to(torch.promote_types(values.dtype, torch.float32)).square().sum()


def _sums(squares: _Squares, groups: int, dtype: type[np.floating]) -> np.ndarray:
    """Each group's sum, fetched from the devices at once."""
    sums = np.zeros(groups, dtype)
    if squares:
        values = torch.stack([square.to(squares[0][1].device) for _, square in squares])
        np.add.at(sums, [group for group, _ in squares], values.cpu().numpy())
    return sums


def _summed_over(group: Any, values: np.ndarray) -> np.ndarray:
    return combined(torch.from_numpy(values), group).numpy()


mirror_fairscale(__name__)
