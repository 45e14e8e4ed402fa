"""A tensor that has no values until they are used. A model's own code can pass it on, and nothing is read."""

from collections.abc import Callable
from typing import Any

import torch

from compat._torch.tensors import become, mark_as_parameter
from compat.checkpoint.live.view import pieces
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor

_SAME_TENSOR = {"data", "detach"}
_SAME_VALUES = {"clone", "contiguous", "cpu"}
_OF_THE_SHAPE = {
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "__len__",
    "dtype",
    "is_floating_point",
    "layout",
    "requires_grad",
}
_OF_THE_DEVICE = {"device", "is_meta", "is_cpu", "is_cuda"}
_NEW_TENSOR = {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")}
_NEW_TENSOR |= {f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "tensor")}


class Deferred(torch.Tensor):
    """A tensor with a shape and no values yet. Whatever needs the values turns it into a plain tensor, in place."""

    label: str  # where it came from
    saved: LazyTensor | None  # its values; without these, `current` gives them
    current: Callable[[], torch.Tensor] | None
    copies: list[tuple[str, LazyTensor]]  # all that was copied into it, by label
    _blank: torch.Tensor
    _place: torch.device

    @classmethod
    def of_saved(cls, label: str, saved: LazyTensor) -> "Deferred":
        """A deferred tensor whose values are still in a file."""
        deferred = cls.make(label, saved.shape, saved.dtype.torch, torch.device("cpu"), None)
        deferred.saved = saved
        return deferred

    @classmethod
    def make(
        cls, label: str, shape: Any, dtype: torch.dtype, device: torch.device, current: Callable[[], Any] | None
    ) -> "Deferred":
        """A deferred tensor that gets its values from `current`, unless something is copied into it first."""
        deferred = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        blank = torch.empty(shape, dtype=dtype, device="meta")
        vars(deferred).update(label=label, saved=None, current=current, copies=[], _blank=blank, _place=device)
        return deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.__name__
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        first, kwargs = args[0] if args else None, kwargs or {}
        if name == "copy_" and len(args) > 1 and _copied_lazily(first, args[1]):
            return first
        if isinstance(first, Deferred):
            if name in _SAME_TENSOR:
                return first
            if name in _SAME_VALUES:
                twin = cls.make(first.label, first.shape, first.dtype, first.device, first.current)
                twin.saved, twin._place = first.saved, torch.device("cpu") if name == "cpu" else first._place
                return twin
            if name in _OF_THE_SHAPE:
                return func(first._blank, *args[1:], **kwargs)
            if name in _OF_THE_DEVICE | _NEW_TENSOR:
                shape = first.shape if name.endswith("_like") else (0,)
                return func(torch.empty(shape, dtype=first.dtype, device=first._place), *args[1:], **kwargs)
        realize([args, kwargs])
        return func(*args, **kwargs)

    def pass_for_parameter(self, requires_grad: bool) -> None:
        mark_as_parameter(self)
        self._blank.requires_grad_(requires_grad)

    def _real_values(self) -> torch.Tensor:
        if self.saved is not None:
            return self.saved.read().to(self._place, self.dtype)
        assert self.current is not None
        return self.current().to(self._place)


def realize(tree: Any) -> None:
    """Give values to the deferred tensors in some dicts, lists and tuples."""
    pending, seen = [tree], set()
    while pending:
        if isinstance(item := pending.pop(), Deferred):
            become(item, item._real_values())
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item


def _copied_lazily(target: Any, source: Any) -> bool:
    """Do `target.copy_(source)` without making a deferred tensor real. It is False where that cannot be done."""
    if not isinstance(source, torch.Tensor) or target.shape != source.shape:
        return False
    if not isinstance(target, Deferred):
        if not isinstance(source, Deferred) or source.saved is None or source.saved.dtype.torch != source.dtype:
            return False
        pieces.fill_box(target.detach(), (0,) * target.dim(), source.saved)
    elif not isinstance(source, Deferred):
        target.saved = InMemory.of_tensor(source.detach().to("cpu", copy=True))
        target.copies.append((target.label, target.saved))
    elif source.saved is not None:
        target.saved = source.saved
        target.copies.append((source.label, source.saved))
    else:
        return source.current is target.current  # a hook filled a gap with the model's own value
    return True
