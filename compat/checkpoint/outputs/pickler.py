"""Write a tree as a protocol 2 pickle. `pickle.Pickler` would import every class, and need every tensor in memory."""

import pickle
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from compat.checkpoint.containers.array_bytes import ArrayBytes
from compat.checkpoint.containers.objects import Foreign, Global, Size, StateDict
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.options import option
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.tensors.boxes import row_major_strides
from compat.checkpoint.tensors.lazy import LazyTensor

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_LONGEST_TEXT = 2**32 - 1


class Instructions(bytes):
    """A value that is pickled already. It goes into the pickle as it is."""


def recall(slot: int) -> bytes:
    """The instruction for the value at this position of `pickled`'s `shared`."""
    return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + struct.pack("<I", slot)


def pickled(tree: Any, shared: Sequence[str | Global | Instructions] = ()) -> tuple[bytes, list[LazyTensor]]:
    """The pickle, and the tensors that it refers to: number n is in the storage with the key "n".

    `shared` are distinct values that later ones, and `Instructions` in the tree, recall.
    """
    pickler = _Pickler()
    for value in shared:
        pickler.write(value)
        if isinstance(value, Instructions):
            pickler.remember(value)
        pickler.out += pickle.POP
    pickler.write(tree)
    return pickle.PROTO + b"\x02" + pickler.out + pickle.STOP, pickler.tensors


class _Pickler:
    """Collects the instructions of one pickle."""

    def __init__(self) -> None:
        self.out = bytearray()
        self.tensors: list[LazyTensor] = []
        self._memo: dict[object, int] = {}
        self._alive: list[object] = []  # so that no id is used twice

    def write(self, value: Any) -> None:
        if value is None or isinstance(value, bool):
            self.out += _CONSTANTS[value]
        elif isinstance(value, int):
            self._int(value)
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif isinstance(value, Instructions):
            self.out += value
        elif (slot := self._memo.get(_identity(value))) is not None:
            self.out += recall(slot)
        elif isinstance(value, list | dict | Foreign) and not isinstance(value, Counter):
            self._mutable(value)
        else:
            self._immutable(value)
            self.remember(value)

    def remember(self, value: object) -> None:
        slot = self._memo.setdefault(_identity(value), len(self._memo))
        self._alive.append(value)
        self.out += pickle.LONG_BINPUT + struct.pack("<I", slot)

    def _int(self, value: int) -> None:
        if -(2**31) <= value < 2**31:
            self.out += pickle.BININT + struct.pack("<i", value)
            return
        data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        self.out += (
            pickle.LONG1 + bytes([len(data)]) if len(data) < 256 else pickle.LONG4 + struct.pack("<i", len(data))
        )
        self.out += data

    def _immutable(self, value: Any) -> None:
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            if len(data) > _LONGEST_TEXT:
                raise past_limit("4 GiB for an array or a text that is written back into a pickle")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif isinstance(value, Global):
            self._global(value)
        elif isinstance(value, LazyTensor):
            self._tensor(value)
        elif isinstance(value, Size):
            self._call("torch", "Size", tuple(value))
        elif isinstance(value, tuple):
            self._marked(value, pickle.TUPLE)
        elif isinstance(value, bytes):
            self._call("_codecs", "encode", value.decode("latin-1"), "latin1")
        elif isinstance(value, bytearray):
            self._call("builtins", "bytearray", bytes(value))
        elif isinstance(value, ArrayBytes):
            self._array_bytes(value)
        elif isinstance(value, complex):
            self._call("builtins", "complex", value.real, value.imag)
        elif isinstance(value, set | frozenset):
            self._call("builtins", type(value).__name__, sorted(value, key=repr))
        elif isinstance(value, Counter):
            self._call("collections", "Counter", dict(value))
        else:
            raise UnsupportedError(f"a {type(value).__name__} cannot be written", advice="Save it as plain data.")

    def _array_bytes(self, value: ArrayBytes) -> None:
        """These calls have no marks, as pickle's own have none. That is how a reader knows an array's data."""
        if value.is_mutable:
            self.write(Global("builtins", "bytearray"))
        self.write(Global("_codecs", "encode"))
        self._immutable(value.read(0, value.nbytes).decode("latin-1"))
        self.write("latin1")
        self.out += pickle.TUPLE2 + pickle.REDUCE
        if value.is_mutable:
            self.out += pickle.TUPLE1 + pickle.REDUCE

    def _global(self, value: Global) -> None:
        outer, _, inner = value.name.rpartition(".")
        if outer:  # protocol 2 has no nested names
            self._call("builtins", "getattr", Global(value.module, outer), inner)
        elif "\n" in value.module + value.name:
            raise UnsupportedError(
                f"{value} is not the name of a class", advice=f"Convert without {option('keep_layout')}."
            )
        else:
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()

    def _tensor(self, tensor: LazyTensor) -> None:
        dtype, key = tensor.dtype, str(len(self.tensors))
        self.tensors.append(tensor)
        is_typed = dtype.storage_class is not None
        self.write(Global("torch._utils", "_rebuild_tensor_v2" if is_typed else "_rebuild_tensor_v3"))
        self.out += pickle.MARK
        if dtype.storage_class is not None:
            self.write(("storage", Global("torch", dtype.storage_class), key, "cpu", tensor.numel))
        else:
            self.write(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes))
        self.out += pickle.BINPERSID
        for argument in (0, tensor.shape, row_major_strides(tensor.shape), False, StateDict()):
            self.write(argument)
        if not is_typed:
            self.write(Global("torch", dtype.name))
        self.out += pickle.TUPLE + pickle.REDUCE

    def _mutable(self, value: list | dict | Foreign) -> None:
        """It is remembered before its members, which may refer back to it."""
        elements: list = value if isinstance(value, list) else []
        items: dict = value if isinstance(value, dict) else {}
        state = None
        if isinstance(value, Foreign):
            for argument in (value.maker, value.args, *([value.kwargs] if value.kwargs else ())):
                self.write(argument)
            self.out += pickle.NEWOBJ_EX if value.kwargs else pickle.NEWOBJ if value.by_new else pickle.REDUCE
            elements, items, state = value.elements, value.items, value.state
        elif isinstance(value, StateDict):
            self._call("collections", "OrderedDict")
            state = value.attributes
        else:
            self.out += pickle.EMPTY_LIST if isinstance(value, list) else pickle.EMPTY_DICT
        self.remember(value)
        if elements:
            self._marked(elements, pickle.APPENDS)
        if items:
            self._marked((half for item in items.items() for half in item), pickle.SETITEMS)
        if state is not None:
            self.write(state)
            self.out += pickle.BUILD

    def _marked(self, values: Iterable[Any], opcode: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.write(value)
        self.out += opcode

    def _call(self, module: str, name: str, *arguments: Any) -> None:
        self.write(Global(module, name))
        self._marked(arguments, pickle.TUPLE)
        self.out += pickle.REDUCE


def _identity(value: object) -> object:
    return value if isinstance(value, str | Global) else id(value)
