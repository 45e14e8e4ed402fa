"""Follow backward passes, and average their gradients while they run.

Nothing is decided in the forward pass. So a parameter may be used outside `forward` or not at all, one forward pass may
have two backward passes, and `no_sync` may cover the backward pass alone.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from compat._torch.autograd import call_after_backward, is_in_backward, is_in_full_backward, pass_keeps_graph
from compat._torch.optimizer_wrapper import pass_accumulates_into
from compat.nn.data_parallel._hooks import can_get_gradients, hook_even_if_frozen, remove_all, weakly
from compat.nn.data_parallel._reducer import layout, sparse
from compat.nn.data_parallel._reducer.bucket import Bucket
from compat.nn.data_parallel._reducer.owned_averages import OwnedAverages
from compat.nn.data_parallel._reducer.schedule import Schedule


class TrainingLoopView(Protocol):
    """What a reducer asks of the code that trains."""

    is_accumulating: bool

    def parameters(self) -> list[torch.Tensor]:
        """The parameters whose gradients are averaged, frozen ones included."""

    def assign_gradients(self, parameters: list[torch.Tensor]) -> list[layout.Owner]:
        """The rank that keeps the gradient of each of these trainable parameters."""

    def wants_averaging(self, came_through_outputs: bool) -> bool:
        """Whether the backward pass that is running counts."""

    def note_graph_is_used_up(self) -> None:
        """Note that a pass through the outputs was averaged, and has freed their graph."""


@dataclass
class _Pass:
    """What is known about the backward pass in progress. Parameters are given by their `id`."""

    end_is_awaited: bool = False
    uses_up_outputs: bool = False
    has_begun: bool = False
    sends_early: bool = False
    arrivals: dict[int, None] = field(default_factory=dict)  # an ordered set
    newest: dict[int, int] = field(default_factory=dict)  # for each thread, the arrival that is not yet added
    added: set[int] = field(default_factory=set)


class Reducer:
    """Averages gradients over `group`, for all ranks or for each gradient's owner alone."""

    def __init__(
        self, model: nn.Module, training: TrainingLoopView, group: Any, *, bucket_elements: int, as_float16: bool
    ) -> None:
        self._model, self._training, self._group = model, training, group
        self._bucket_elements, self._as_float16 = bucket_elements, as_float16
        self.averages = OwnedAverages(dist.get_world_size(group))
        self._pass = _Pass()
        self._lock = threading.Lock()  # each device has a thread of its own in a backward pass
        self._schedule = Schedule([], [], group)
        self._built_for: list[object] | None = None
        self._owned: list[torch.Tensor] = []
        self._layout: tuple[int, ...] = ()  # tells schedules apart, alike on all ranks
        self._orders: dict[tuple[int, ...], list[int]] = {}  # by layout, for loops that alternate between a few
        self._hooks: dict[int, RemovableHandle] = {}
        self._owner_hooks: dict[int, RemovableHandle] = {}
        for handles in (self._hooks, self._owner_hooks):
            weakref.finalize(self, remove_all, handles)
        self.refresh()
        _reducers.add(self)

    def refresh(self) -> None:
        """Notice new parameters, and recover from a backward pass that raised. This does not communicate."""
        if is_in_backward():
            return
        if self._pass.has_begun:
            self._built_for = None
        self._pass = _Pass()
        self.averages.forget_cleared()
        for parameter in self._training.parameters():
            if id(parameter) not in self._hooks and can_get_gradients(parameter):
                self._hooks[id(parameter)] = hook_even_if_frozen(parameter, weakly(self._on_gradient))

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        """Notice a pass at the model's outputs. Reentrant checkpointing nests passes, and that one ends last."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(weakly(self._at_output))

    @torch.inference_mode(False)
    def average_now(self) -> None:
        """Average what `.grad` holds, outside a backward pass."""
        self.refresh()
        self._begin()
        self._end()

    def _at_output(self, *_: object) -> None:
        """A hook for when a backward pass reaches one of the wrapper's outputs."""
        with self._lock:
            self._await_end()
            self._pass.uses_up_outputs = not pass_keeps_graph()
            if is_in_full_backward():  # even if no parameter gets a gradient here, one may on another rank
                self._joins_pass()

    def _before_owned_gradient(self, key: int, _: torch.Tensor | None) -> None:
        """A hook for just before autograd adds to a `.grad` that only this rank keeps, and that may be an average."""
        parameter = self.averages.holds(key)
        if parameter is None or not parameter.requires_grad or not pass_accumulates_into(parameter):
            return
        training = self._training
        if self._pass.has_begun or training.is_accumulating or training.wants_averaging(self._pass.end_is_awaited):
            self.averages.make_local(key)
        else:
            self.averages.note_bare_pass(key)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        """A hook for after autograd has added to a `.grad`. It hands the one before it to the schedule."""
        with self._lock:
            if not (self._pass.has_begun or self._joins_pass()):
                return
            current, key, thread = self._pass, id(parameter), threading.get_ident()
            if current.sends_early and key in current.arrivals:
                raise RuntimeError(
                    "A parameter got a second gradient in one backward pass, after the first had been sent. This "
                    "happens when reentrant activation checkpointing runs a layer twice. Pass `use_reentrant=False`."
                )
            current.arrivals[key] = None
            # A gradient is final only when the next one comes: other hooks may follow, and autograd still refers to it.
            previous, current.newest[thread] = current.newest.get(thread), key
            if current.sends_early and previous is not None:
                current.added.add(previous)
                self._schedule.add(previous)

    def _await_end(self) -> None:
        if not self._pass.end_is_awaited:
            self._pass.end_is_awaited = True
            call_after_backward(self._end)

    def _joins_pass(self) -> bool:
        """Whether the running pass is averaged. The first yes begins the averaging."""
        if not self._pass.has_begun and self._training.wants_averaging(self._pass.end_is_awaited):
            self._await_end()
            self._begin()
        return self._pass.has_begun

    def _begin(self) -> None:
        """Start averaging a pass, with new buckets if the trainable parameters have changed."""
        # The buckets of two models would interleave differently on ranks that use different parameters.
        self._pass.sends_early = not any(other._pass.has_begun for other in _reducers)
        self._pass.has_begun = True
        trainable = [p for p in self._training.parameters() if p.requires_grad and p.numel()]
        description: list[object] = [(id(p), p.dtype, p.device, p.shape, p.stride()) for p in trainable]
        if description != self._built_for:
            self._build(trainable)
            self._built_for = description

    def _end(self) -> None:
        """Send what is left of a pass, and wait for the averages."""
        if self._pass.has_begun:
            for parameter in self._owned:
                self.averages.make_local(id(parameter))
            self._schedule.finish(self._pass.added)
            self.averages.hold(self._owned)
            if self._pass.uses_up_outputs:
                self._training.note_graph_is_used_up()
            if self._schedule.depends_on_order and self._layout not in self._orders:
                # Otherwise a parameter that is never used would hold up every bucket behind its own.
                self._orders[self._layout] = self._schedule.agree_on_order(list(self._pass.arrivals))
                self._schedule.reorder(self._orders[self._layout])
        self._pass = _Pass()

    def _build(self, trainable: list[torch.Tensor]) -> None:
        """Make the buckets for these parameters, and hook those whose gradients this rank alone keeps."""
        places = {id(parameter): place for place, parameter in enumerate(self._model.parameters())}
        backwards = sorted(trainable, key=lambda parameter: places.get(id(parameter), -1), reverse=True)
        owners = dict(zip(backwards, self._training.assign_gradients(backwards), strict=True))
        sparse_ids = sparse.sparse_weight_ids(self._model)
        dense = {parameter: owner for parameter, owner in owners.items() if id(parameter) not in sparse_ids}
        buckets = [
            Bucket(members, owner, self._group, as_float16=self._as_float16)
            for owner, members in layout.bucket_members(dense, self._bucket_elements)
        ]
        sparse_weights = [(parameter, owner) for parameter, owner in owners.items() if parameter not in dense]
        self._schedule = Schedule(buckets, sparse_weights, self._group)
        self._layout = (len(buckets), *map(id, backwards))
        if self._layout in self._orders:
            self._schedule.reorder(self._orders[self._layout])

        rank = dist.get_rank(self._group)
        self._owned = [parameter for parameter, owner in owners.items() if owner == rank]
        for parameter in self._owned:
            if id(parameter) not in self._owner_hooks:
                hook = functools.partial(weakly(self._before_owned_gradient), id(parameter))
                self._owner_hooks[id(parameter)] = parameter.register_hook(hook)


_reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
