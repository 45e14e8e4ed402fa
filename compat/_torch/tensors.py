"""Tensors, their subclasses, and operations on many at once."""

from typing import Any

import torch


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The values end to end, without a Python call for each tensor. The result may be a view of a lone tensor."""
    return torch._utils._flatten_dense_tensors(tensors)


def copy_from_flat(tensors: list[torch.Tensor], flat: torch.Tensor) -> None:
    """The inverse of `flatten`, in place."""
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def views_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Consecutive pieces of `flat`, with the shapes and memory formats of `tensors`. Autograd takes none for a view."""
    views = []
    for piece, tensor in zip(torch._utils._unflatten_dense_tensors(flat, tensors), tensors, strict=True):
        if piece.stride() != tensor.stride():
            piece = piece.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        views.append(piece.data)
    return views


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether any other tensor lies in the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def count_sharing_memory(tensor: torch.Tensor) -> int:
    """The number of tensors that lie in this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too


def zero_all(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place. Writes through `.data` are not counted."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, or None if it is no view."""
    return tensor._base


def tensor_without_storage(cls: Any, shape: torch.Size, like: torch.Tensor) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` answers for the data."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
    )


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make an instance of a tensor subclass pass for an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


def become(tensor: torch.Tensor, plain: torch.Tensor) -> None:
    """Turn an instance of a tensor subclass into a plain tensor, for all who refer to it. This uses up `plain`."""
    if vars(tensor).get("_is_param"):
        mark_as_parameter(plain)
    with torch._C.DisableTorchFunctionSubclass():
        torch.utils.swap_tensors(tensor, plain)
