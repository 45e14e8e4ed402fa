"""A pickle interpreter for protocols 0 to 5 that imports and calls nothing that the data names.

`pickle.Unpickler` can be kept from importing, but not from allocating gigabytes or overflowing the C stack.
"""

import _compat_pickle
import codecs
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from compat.checkpoint import limits
from compat.checkpoint.containers.objects import Foreign, Global, StateDict, children
from compat.checkpoint.containers.rebuild import rebuild, require_small_key
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.limits import past_limit

_INTERNED_LENGTH = 200
_CONTAINERS = (dict, list, tuple, Foreign)


def unpickle(stream: BinaryIO, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Read one pickle from the stream's position."""
    try:
        value = _Machine(stream, persistent_load).run()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"is corrupt: its pickle is malformed ({str(error)[:100]})") from None
    if isinstance(value, _CONTAINERS):
        _height(value, 0, {})
    return value


def _height(value: object, depth: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The depth and size of a container, counting shared parts each time, so that later walks are bounded too."""
    if id(value) not in known and depth <= limits.NESTING:
        known[id(value)] = (0, 0)  # for references back to it
        members = children(value)
        below = [_height(member, depth + 1, known) for member in members if isinstance(member, _CONTAINERS)]
        size = 0 if isinstance(value, Foreign) else len(members) + sum(size for _, size in below)
        known[id(value)] = (1 + max((height for height, _ in below), default=0), size)
    height, size = known.get(id(value), (1, 0))
    if depth + height > limits.NESTING:
        raise past_limit(f"{limits.NESTING} levels of nesting")
    if size > limits.PICKLE_INSTRUCTIONS:
        raise past_limit(f"{limits.PICKLE_INSTRUCTIONS:,} values in a pickle")
    return height, size


class _Machine:
    def __init__(self, stream: BinaryIO, persistent_load: Callable[[Any], Any] | None) -> None:
        self.stream, self.persistent_load = stream, persistent_load
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.bytes_left, self.containers_left = limits.PICKLE_BYTES, limits.PICKLE_CONTAINERS

    def run(self) -> Any:
        read, steps = self.stream.read, _STEPS
        for _ in range(limits.PICKLE_INSTRUCTIONS):
            opcode = read(1)
            step = steps.get(opcode)
            if step is None:
                if opcode == pickle.STOP:
                    return self.stack.pop()
                raise ValueError(f"unknown instruction {opcode!r}" if opcode else "it ends early")
            step(self)
        raise past_limit(f"{limits.PICKLE_INSTRUCTIONS:,} instructions in a pickle")

    def take(self, count: int) -> bytes:
        self.bytes_left -= count
        if self.bytes_left < 0:
            raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a pickle")
        data = self.stream.read(max(count, 0))
        if len(data) != count:
            raise ValueError("it ends early")
        return data

    def line(self) -> bytes:
        data = self.stream.readline(self.bytes_left)
        self.bytes_left -= len(data)
        if not data.endswith(b"\n"):
            raise ValueError("it ends early")
        return data[:-1]

    def push_container(self, container: object) -> None:
        self.containers_left -= 1
        if self.containers_left < 0:
            raise past_limit(f"{limits.PICKLE_CONTAINERS:,} containers in a pickle")
        self.stack.append(container)

    def mark(self) -> None:
        if len(self.marks) > 10 * limits.NESTING:
            raise past_limit(f"{limits.NESTING} levels of nesting")
        self.marks.append(len(self.stack))

    def pop(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise ValueError("stack underflow")
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    def pop_marked(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())

    def discard(self) -> None:
        (self.marks if self.marks and self.marks[-1] == len(self.stack) else self.stack).pop()

    def put(self, key: int) -> None:
        if len(self.memo) > 2 * limits.PICKLE_CONTAINERS:
            raise past_limit(f"{limits.PICKLE_CONTAINERS:,} containers in a pickle")
        self.memo[key] = self.stack[-1]

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.elements if isinstance(target, Foreign) else target, values)

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        target = target.items if isinstance(target, Foreign) else target
        if not isinstance(target, dict):
            raise TypeError("items for something that is no dict")
        target.update(zip(map(require_small_key, flat[::2]), flat[1::2], strict=True))

    def new_dict(self) -> None:
        flat = self.pop_marked()
        self.push_container({})
        self.set_items(flat)

    def add_members(self, values: list[Any]) -> None:
        set.update(self.stack[-1], map(require_small_key, values))

    def push_global(self, module: str, name: str) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a name is not text")
        # Protocols 0 to 2 spell the standard library as Python 2 did.
        renamed = _compat_pickle.NAME_MAPPING.get((module, name))
        self.push_container(Global(*renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)))

    def construct(self, maker: Any, args: Any, kwargs: Any = None, *, by_new: bool = False) -> None:
        if not isinstance(maker, Global | Foreign) or not isinstance(args, tuple):
            raise TypeError("a call of something that is no function")
        self.push_container(rebuild(Foreign(maker, args, by_new, kwargs or None)))

    def old_instance(self, with_class: bool) -> None:
        if with_class:
            self.push_global(self.line().decode(), self.line().decode())
        maker = [self.stack.pop()] if with_class else []
        first, *args = maker + self.pop_marked()
        self.construct(first, tuple(args))

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Foreign):
            target.state = state
        elif isinstance(target, StateDict) and isinstance(state, dict):
            target.attributes = state
        else:
            raise TypeError("state for something that takes none")

    def push_persistent(self, key: object) -> None:
        if self.persistent_load is None:
            raise ValueError("a storage where none belongs")
        self.push_container(self.persistent_load(key))


Step = Callable[[_Machine], Any]


def _text(data: bytes) -> str:
    """Short texts are shared, because every rank's file repeats the same names."""
    text = data.decode("utf-8", "surrogatepass")
    return sys.intern(text) if len(text) <= _INTERNED_LENGTH else text


def _old_text(data: bytes) -> str:
    return data.decode("latin-1")


def _fixed(layout: str) -> Callable[[_Machine], Any]:
    unpack, size = struct.Struct(layout).unpack, struct.calcsize(layout)
    return lambda m: unpack(m.stream.read(size))[0]


_U8, _U16, _I32, _U32, _U64 = map(_fixed, ("<B", "<H", "<i", "<I", "<Q"))


def _push(read: Callable[[_Machine], Any]) -> Step:
    return lambda m: m.stack.append(read(m))


def _counted(length: Callable[[_Machine], int], convert: Callable[[bytes], Any]) -> Step:
    return lambda m: m.stack.append(convert(m.take(length(m))))


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.rstrip(b"L"))


_STEPS: dict[bytes, Step] = {
    pickle.PROTO: _U8,
    pickle.FRAME: _U64,
    pickle.MARK: _Machine.mark,
    pickle.POP: _Machine.discard,
    pickle.POP_MARK: _Machine.pop_marked,
    pickle.DUP: lambda m: m.stack.append(m.stack[-1]),
    pickle.NONE: lambda m: m.stack.append(None),
    pickle.NEWTRUE: lambda m: m.stack.append(True),
    pickle.NEWFALSE: lambda m: m.stack.append(False),
    pickle.INT: _push(lambda m: _decimal(m.line())),
    pickle.LONG: _push(lambda m: _decimal(m.line())),
    pickle.BININT: _push(_I32),
    pickle.BININT1: _push(_U8),
    pickle.BININT2: _push(_U16),
    pickle.LONG1: _counted(_U8, _long),
    pickle.LONG4: _counted(_I32, _long),
    pickle.FLOAT: _push(lambda m: float(m.line())),
    pickle.BINFLOAT: _push(_fixed(">d")),
    pickle.STRING: _push(lambda m: codecs.decode(m.line()[1:-1], "unicode_escape")),
    pickle.BINSTRING: _counted(_I32, _old_text),
    pickle.SHORT_BINSTRING: _counted(_U8, _old_text),
    pickle.UNICODE: _push(lambda m: m.line().decode("raw-unicode-escape")),
    pickle.SHORT_BINUNICODE: _counted(_U8, _text),
    pickle.BINUNICODE: _counted(_U32, _text),
    pickle.BINUNICODE8: _counted(_U64, _text),
    pickle.SHORT_BINBYTES: _counted(_U8, bytes),
    pickle.BINBYTES: _counted(_U32, bytes),
    pickle.BINBYTES8: _counted(_U64, bytes),
    pickle.BYTEARRAY8: _counted(_U64, bytearray),
    pickle.EMPTY_TUPLE: lambda m: m.stack.append(()),
    pickle.TUPLE: lambda m: m.push_container(tuple(m.pop_marked())),
    pickle.TUPLE1: lambda m: m.push_container((m.stack.pop(),)),
    pickle.TUPLE2: lambda m: m.push_container(tuple(m.pop(2))),
    pickle.TUPLE3: lambda m: m.push_container(tuple(m.pop(3))),
    pickle.EMPTY_LIST: lambda m: m.push_container([]),
    pickle.LIST: lambda m: m.push_container(m.pop_marked()),
    pickle.APPEND: lambda m: m.extend(m.pop(1)),
    pickle.APPENDS: lambda m: m.extend(m.pop_marked()),
    pickle.EMPTY_DICT: lambda m: m.push_container({}),
    pickle.DICT: _Machine.new_dict,
    pickle.SETITEM: lambda m: m.set_items(m.pop(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.pop_marked()),
    pickle.EMPTY_SET: lambda m: m.push_container(set()),
    pickle.ADDITEMS: lambda m: m.add_members(m.pop_marked()),
    pickle.FROZENSET: lambda m: m.push_container(frozenset(map(require_small_key, m.pop_marked()))),
    pickle.GET: lambda m: m.stack.append(m.memo[int(m.line())]),
    pickle.BINGET: lambda m: m.stack.append(m.memo[_U8(m)]),
    pickle.LONG_BINGET: lambda m: m.stack.append(m.memo[_U32(m)]),
    pickle.PUT: lambda m: m.put(int(m.line())),
    pickle.BINPUT: lambda m: m.put(_U8(m)),
    pickle.LONG_BINPUT: lambda m: m.put(_U32(m)),
    pickle.MEMOIZE: lambda m: m.put(len(m.memo)),
    pickle.GLOBAL: lambda m: m.push_global(m.line().decode(), m.line().decode()),
    pickle.STACK_GLOBAL: lambda m: m.push_global(*m.pop(2)),
    pickle.REDUCE: lambda m: m.construct(*m.pop(2)),
    pickle.NEWOBJ: lambda m: m.construct(*m.pop(2), by_new=True),
    pickle.NEWOBJ_EX: lambda m: m.construct(*m.pop(3), by_new=True),
    pickle.INST: lambda m: m.old_instance(with_class=True),
    pickle.OBJ: lambda m: m.old_instance(with_class=False),
    pickle.BUILD: _Machine.build,
    pickle.PERSID: lambda m: m.push_persistent(m.line().decode()),
    pickle.BINPERSID: lambda m: m.push_persistent(m.stack.pop()),
}
