"""What a module holds in place of a parameter whose values are spread over the ranks."""

from typing import Any

import torch

from compat._torch.tensors import tensor_without_storage
from compat.nn._containers import tensors_in


class Placeholder(torch.Tensor):
    """A tensor with the parameter's shape, dtype and device. Any use of its values is an error."""

    parameter_name: str

    def __new__(cls, name: str, shape: torch.Size, like: torch.Tensor) -> "Placeholder":
        self = tensor_without_storage(cls, shape, like)
        self.parameter_name = name
        return self

    def __init__(self, name: str, shape: torch.Size, like: torch.Tensor) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter {self.parameter_name} of shape {list(self.shape)}>"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise self._is_not_whole()
        if name == "requires_grad" and value != self.requires_grad:
            raise RuntimeError(
                f"{self.parameter_name} is part of a flat parameter, which is frozen or trained as a whole. "
                "Give its module a wrapper of its own, or pass flatten_parameters=False."
            )
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> "Placeholder":
        self.requires_grad = mode
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Placeholder, (self.parameter_name, self.shape, torch.empty(0, dtype=self.dtype, device=self.device))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = next(operand for operand in tensors_in([args, kwargs]) if isinstance(operand, Placeholder))
        name = operator.overloadpacket.__name__
        like = torch.empty((), dtype=self.dtype, device=self.device)
        if name in ("detach", "alias"):
            return Placeholder(self.parameter_name, self.shape, like)
        if name.startswith("new_") or name.endswith("_like"):
            return operator(like.expand(self.shape), *args[1:], **(kwargs or {}))
        raise self._is_not_whole()

    def _is_not_whole(self) -> RuntimeError:
        return RuntimeError(
            f"{self.parameter_name} is sharded, and is whole only while its FullyShardedDataParallel wrapper runs. "
            "Call the wrapper, or use the parameter inside `with model.summon_full_params():`."
        )
