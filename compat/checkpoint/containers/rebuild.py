"""The few recipes in a pickle that have a plain meaning: tensors and builtin containers."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from compat.checkpoint.containers.objects import Foreign, Global, Size, StateDict
from compat.checkpoint.containers.sharded_tensors import piece_of
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import Computed, LazyTensor, Stored

_SHARDED_CLASSES = ("torch.distributed", "deepspeed", "colossalai", "fairscale.experimental")


def rebuild(recipe: Foreign) -> Any:
    """The value of a known recipe, or else the recipe itself."""
    known = _RECIPES.get(str(recipe.maker)) if isinstance(recipe.maker, Global) else None
    value = known(*recipe.args) if known else None
    return recipe if value is None else value


def require_small_key(key: Any) -> Any:
    """Hashing a tuple recurses without a bound."""
    if isinstance(key, tuple | frozenset):
        pending = [key]
        for _ in range(limits.KEY_VALUES):
            value = pending.pop()
            pending += value if isinstance(value, tuple | frozenset) else ()
            if not pending:
                return key
        raise past_limit(f"{limits.KEY_VALUES:,} values in a key")
    return key


def counts(values: Any) -> tuple[int, ...]:
    """A shape, strides or offsets from a file."""
    values = tuple(values)
    if len(values) > limits.DIMENSIONS:
        raise past_limit(f"{limits.DIMENSIONS} dimensions in a tensor")
    if any(type(value) is not int or not 0 <= value < 2**63 for value in values):
        raise ValueError("impossible shape")
    return values


def _tensor(
    whole: Any, start: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None
) -> LazyTensor | None:
    marks = {flag for flag, is_set in flags.items() if is_set} if isinstance(flags, dict) else set()
    if isinstance(whole, Foreign) or marks - {"conj", "neg"}:
        return None  # an unknown storage class, or an unknown kind of view
    dtype = whole.dtype if dtype is None else DTYPES.get(dtype.name)
    if dtype is None:
        return None
    (start,), shape, strides = counts([start]), counts(shape), counts(strides)
    _require_inside(whole.nbytes, dtype.itemsize, start, shape, strides)
    tensor: LazyTensor = Stored(whole.storage, dtype, shape, start + whole.start, strides)
    if "conj" in marks:  # such a view has its base's bytes, and only a mark that it stands for other values
        tensor = Computed(tensor, dtype, lambda values: values.conj())
    return Computed(tensor, dtype, lambda values: values.neg()) if "neg" in marks else tensor


def _require_inside(available: int, itemsize: int, start: int, shape: Shape, strides: Shape) -> None:
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    nbytes = math.prod(shape) * itemsize
    if nbytes and (last + 1) * itemsize > available:
        raise DamagedError(f"is corrupt: a tensor of shape {list(shape)} exceeds its storage of {available} bytes")
    if nbytes > max(available, limits.EXPANDED_TENSOR_BYTES) or math.prod(size or 1 for size in shape) >= 2**60:
        raise past_limit(f"{limits.EXPANDED_TENSOR_BYTES >> 30} GiB for a tensor that is larger than its storage")


def _parameter(data: Any, *rest: Any) -> LazyTensor | None:
    return data if isinstance(data, LazyTensor) else None


def _subclass(maker: Any, kind: Any, args: Any, state: Any) -> LazyTensor | None:
    """A tensor with attributes, or of a subclass. Its values are what counts, unless it stands for others."""
    if maker == Global("torch._utils", "_rebuild_wrapper_subclass"):
        return piece_of(str(kind), args, state)
    if not isinstance(maker, Global) or not maker.name.startswith("_rebuild_tensor"):
        return None
    return None if str(kind).startswith(_SHARDED_CLASSES) else _parameter(rebuild(Foreign(maker, tuple(args))))


def _pairs(pairs: Any) -> list[tuple[Any, Any]]:
    return [(require_small_key(key), value) for key, value in (pairs.items() if isinstance(pairs, dict) else pairs)]


def _encoded(text: Any = "", encoding: Any = "latin1") -> bytes | None:
    if isinstance(text, str) and encoding in ("latin1", "latin-1"):
        return text.encode("latin-1")
    return text if isinstance(text, bytes) else None


_RECIPES: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda *a: _tensor(a[0], a[1], a[2], a[3], None, *a[6:]),
    "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(a[0], a[1], a[2], a[3], *a[6:]),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _parameter,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "torch.Size": lambda sizes=(): Size(sizes),
    "collections.OrderedDict": lambda pairs=(): StateDict(_pairs(pairs)),
    "collections.Counter": lambda pairs=(): Counter(dict(_pairs(pairs))),
    "builtins.set": lambda members=(): set(map(require_small_key, members)),
    "builtins.frozenset": lambda members=(): frozenset(map(require_small_key, members)),
    "builtins.complex": complex,
    "builtins.bytes": _encoded,
    "builtins.bytearray": lambda *a: None if (data := _encoded(*a)) is None else bytearray(data),
    "_codecs.encode": _encoded,
}
