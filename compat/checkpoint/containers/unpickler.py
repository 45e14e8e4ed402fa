"""A pickle interpreter for protocols 0 to 5 that imports and calls nothing that the data names.

`pickle.Unpickler` can be kept from importing, but not from allocating gigabytes or overflowing the C stack.
"""

import _compat_pickle
import codecs
import io
import mmap
import pickle
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from compat.checkpoint.containers.array_bytes import ArrayBytes
from compat.checkpoint.containers.objects import Foreign, Global, Size, StateDict, children
from compat.checkpoint.containers.rebuild import rebuild, require_small_key
from compat.checkpoint.containers.record_runs import Condensers, RecordRuns
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.plumbing.garbage_collection import collector_paused
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.tensors.storage import BLOCK_BYTES, SourceFile

_INTERNED_LENGTH = 200
_LARGE_ARRAY_BYTES = 64 * 2**10
_ARRAY_MAKERS = ("_reconstruct", "_mareconstruct", "_frombuffer")
_ENCODE, _BYTEARRAY = Global("_codecs", "encode"), Global("builtins", "bytearray")
_CONTAINERS = (dict, list, tuple, Foreign)
_COPIED_MEMBER_BYTES = 32
_unpack_slot = struct.Struct("<I").unpack
# What each record adds to the limits. torch's take about half of this.
_RECORD_INSTRUCTIONS, _RECORD_CONTAINERS, _RECORD_BYTES = 50, 10, 100


def unpickle(
    stream: BinaryIO, persistent_load: Callable[[Any], Any] | None = None, place: tuple[SourceFile, int] | None = None
) -> Any:
    """Read one pickle from the stream's position.

    `place` is the file and the offset at which the stream begins. With it, large NumPy arrays stay in the file.
    """
    value = _result_of(_Machine(stream, persistent_load, place))
    if isinstance(value, _CONTAINERS):
        _height(value, 0, {})
    return value


def unpickle_records(stream: io.BufferedReader, size: int, condensers: Condensers) -> Any:
    """Read a stream of `size` bytes that is one pickle with millions of small objects, and keep only their records.

    The limits grow with each record, so the condensers have to count them. The result may be deep, cyclic or shared.
    """
    machine = _Machine(stream, condensers=condensers)
    machine.recalled = _recalled_slots(stream, size)
    if machine.recalled is not None:
        machine.runs = RecordRuns(condensers, machine.interpret_aside, machine.recalled)
    stream.seek(0)
    return _result_of(machine)


def _result_of(machine: "_Machine") -> Any:
    try:
        with collector_paused():
            return machine.run()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"is corrupt: its pickle is malformed ({str(error)[:100]})") from None


def _recalled_slots(stream: BinaryIO, size: int) -> mmap.mmap | None:
    """Whether each slot of the memo may be recalled. Pickle puts everything there, which would keep it all alive.

    Any byte that looks like the instruction counts as one. None for a protocol that spells slots as text.
    """
    window = stream.read(BLOCK_BYTES)
    if not window.startswith(pickle.PROTO):
        return None
    memory = mmap.mmap(-1, size + 256)  # only the pages that are written take room
    recalled = np.frombuffer(memory, bool)
    recalled[:256] = True
    while len(window) > 4:
        data = np.frombuffer(window, np.uint8)
        arguments = np.flatnonzero(data[:-4] == pickle.LONG_BINGET[0])[:, None] + np.arange(1, 5)
        slots = data[arguments].view("<u4")
        recalled[slots[slots < size]] = True
        window = window[-4:] + stream.read(BLOCK_BYTES)
    return memory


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
    """The stack, the marks and the memo of one pickle, with what is left of each limit."""

    def __init__(
        self,
        stream: BinaryIO,
        persistent_load: Callable[[Any], Any] | None = None,
        place: tuple[SourceFile, int] | None = None,
        condensers: Condensers | None = None,
    ) -> None:
        self.stream, self.persistent_load, self.place = stream, persistent_load, place
        self.condensers = condensers or {}
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.slot = 0  # the next one that MEMOIZE fills
        self.recalled: mmap.mmap | bytes | None = None  # if it is known, the other slots are not kept
        self.runs: RecordRuns | None = None
        self.instructions_left, self.containers_left = limits.PICKLE_INSTRUCTIONS, limits.PICKLE_CONTAINERS
        self.bytes_left, self.copies_left = limits.PICKLE_BYTES, 2 * limits.PICKLE_BYTES
        self.slots_left = 2 * limits.PICKLE_CONTAINERS

    def run(self) -> Any:
        """The most frequent instructions are spelled out here, because a call takes longer than they do."""
        read, steps, push, memo, recalled = self.stream.read, _STEPS, self.stack.append, self.memo, self.recalled
        while self.instructions_left:
            count, self.instructions_left = self.instructions_left, 0
            for _ in range(count):
                opcode = read(1)
                if opcode == b"\x94":  # MEMOIZE
                    if recalled is None or recalled[self.slot]:
                        self.put(self.slot)
                    self.slot += 1
                elif opcode == b"h":  # BINGET
                    push(memo[read(1)[0]])
                elif opcode == b"j":  # LONG_BINGET
                    push(memo[_unpack_slot(read(4))[0]])
                elif opcode == b"K":  # BININT1
                    push(read(1)[0])
                elif (step := steps.get(opcode)) is not None:
                    step(self)
                elif opcode == pickle.STOP:
                    return self.stack.pop()
                else:
                    raise ValueError(f"unknown instruction {opcode!r}" if opcode else "it ends early")
        raise past_limit(f"{limits.PICKLE_INSTRUCTIONS:,} instructions in a pickle")

    def interpret_aside(self, instructions: bytes) -> tuple[list[Any], int]:
        """What some instructions push, and how many slots they fill. They see the memo, and leave it alone."""
        aside = _Machine(io.BytesIO(instructions + pickle.NONE + pickle.STOP))
        aside.memo, aside.recalled = self.memo, bytes(len(instructions))
        aside.run()
        return aside.stack, aside.slot

    def take(self, count: int) -> bytes:
        self.bytes_left -= count
        if self.bytes_left < 0:
            raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a pickle")
        data = self.stream.read(max(count, 0))
        if len(data) != count:
            raise ValueError("it ends early")
        return data

    def push_long(self, count: int, kind: type) -> None:
        """Push text or bytes that may be the data of an array."""
        if count < _LARGE_ARRAY_BYTES or self.place is None or not self._expects_array_data(kind is str):
            self.stack.append(_text(self.take(count)) if kind is str else kind(self.take(count)))
            return
        file, start = self.place
        self.stack.append(ArrayBytes(file, start + self.stream.tell(), count, kind is str, kind is bytearray))
        self.stream.seek(min(count, file.size) - 1, io.SEEK_CUR)
        self.take(1)

    def _expects_array_data(self, as_text: bool) -> bool:
        if not self.marks or not 0 < self.marks[-1] <= len(self.stack) <= self.marks[-1] + 8:
            return False
        owner, *arguments = self.stack[self.marks[-1] - 1 :]
        maker = owner.maker if isinstance(owner, Foreign) else owner
        if not isinstance(maker, Global) or not maker.module.startswith("numpy") or maker.name not in _ARRAY_MAKERS:
            return False
        holds_objects = any(isinstance(argument, list) for argument in arguments)
        return not holds_objects and (not as_text or self.stack[-1] == _ENCODE)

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
        mark = self.marks.pop()
        if mark > len(self.stack):
            raise ValueError("stack underflow")
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def pair(self) -> None:
        second = self.stack.pop()
        self.push_container((self.stack.pop(), second))

    def discard(self) -> None:
        (self.marks if self.marks and self.marks[-1] == len(self.stack) else self.stack).pop()

    def put(self, key: int) -> None:
        if len(self.memo) > self.slots_left:
            raise past_limit(f"{limits.PICKLE_CONTAINERS:,} containers in a pickle")
        self.memo[key] = self.stack[-1]

    def put_at(self, key: int) -> None:
        self.runs = None  # it relies on slots that never change
        if self.recalled is None or not 0 <= key < len(self.recalled) or self.recalled[key]:
            self.put(key)

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.elements if isinstance(target, Foreign) else target, values)

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        target = target.items if isinstance(target, Foreign) else target
        if not isinstance(target, dict):
            raise TypeError("items for something that is no dict")
        for position in range(0, len(flat), 2):
            key = flat[position]
            target[key if type(key) is str else require_small_key(key)] = flat[position + 1]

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
        if not isinstance(maker, (Global, Foreign)) or not isinstance(args, tuple):
            raise TypeError("a call of something that is no function")
        if args and type(args[0]) is ArrayBytes and maker in (_ENCODE, _BYTEARRAY):
            return self.stack.append(replace(args[0], is_mutable=maker == _BYTEARRAY))
        value = rebuild(Foreign(maker, args, by_new, kwargs or None))
        if isinstance(value, (bytes, bytearray, tuple, dict, set, frozenset)):  # one argument can be copied many times
            self.copies_left -= len(value) * (1 if isinstance(value, (bytes, bytearray)) else _COPIED_MEMBER_BYTES)
            if self.copies_left < 0:
                raise past_limit(f"{limits.PICKLE_INSTRUCTIONS:,} values in a pickle")
        self.push_container(value)

    def reduce(self) -> None:
        """Most calls make a shape, which is worth a way around the search for a recipe."""
        args, maker = self.stack.pop(), self.stack.pop()
        is_size = type(maker) is Global and maker.name == "Size" and maker.module == "torch" and type(args) is tuple
        if is_size and len(args) == 1 and len(args[0]) <= limits.DIMENSIONS:
            self.push_container(Size(args[0]))
        else:
            self.construct(maker, args)

    def new_object(self) -> None:
        args, maker = self.stack.pop(), self.stack.pop()
        if args == () and type(maker) is Global and maker.name in self.condensers:
            self.push_container(Foreign(maker, (), True))
        else:
            self.construct(maker, args, by_new=True)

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
            if self.condensers:
                self._condense(target)
        elif isinstance(target, StateDict) and isinstance(state, dict):
            target.attributes = state
        else:
            raise TypeError("state for something that takes none")

    def _condense(self, target: Foreign) -> None:
        condense = self.condensers.get(target.maker.name) if type(target.maker) is Global else None
        if condense is not None:
            self.stack[-1] = condense(target.state if type(target.state) is dict else target.attributes)
            self.instructions_left += _RECORD_INSTRUCTIONS
            self.containers_left += _RECORD_CONTAINERS
            self.bytes_left += _RECORD_BYTES
            self.slots_left += 1
            if self.runs is not None:
                length, self.slot = self.runs.read(self.stream.peek(), self.slot, self.stack)  # type: ignore[attr-defined]
                self.stream.read(length)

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


_U8, _I32, _U32, _U64 = map(_fixed, ("<B", "<i", "<I", "<Q"))


def _push(read: Callable[[_Machine], Any]) -> Step:
    return lambda m: m.stack.append(read(m))


def _counted(length: Callable[[_Machine], int], convert: Callable[[bytes], Any]) -> Step:
    return lambda m: m.stack.append(convert(m.take(length(m))))


def _number(layout: str) -> Step:
    unpack, size = struct.Struct(layout).unpack, struct.calcsize(layout)
    return lambda m: m.stack.append(unpack(m.stream.read(size))[0])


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
    pickle.BININT: _number("<i"),
    pickle.BININT2: _number("<H"),
    pickle.LONG1: _counted(_U8, _long),
    pickle.LONG4: _counted(_I32, _long),
    pickle.FLOAT: _push(lambda m: float(m.line())),
    pickle.BINFLOAT: _number(">d"),
    pickle.STRING: _push(lambda m: codecs.decode(m.line()[1:-1], "unicode_escape")),
    pickle.BINSTRING: _counted(_I32, _old_text),
    pickle.SHORT_BINSTRING: _counted(_U8, _old_text),
    pickle.UNICODE: _push(lambda m: m.line().decode("raw-unicode-escape")),
    pickle.SHORT_BINUNICODE: _counted(_U8, _text),
    pickle.BINUNICODE: lambda m: m.push_long(_U32(m), str),
    pickle.BINUNICODE8: lambda m: m.push_long(_U64(m), str),
    pickle.SHORT_BINBYTES: _counted(_U8, bytes),
    pickle.BINBYTES: lambda m: m.push_long(_U32(m), bytes),
    pickle.BINBYTES8: lambda m: m.push_long(_U64(m), bytes),
    pickle.BYTEARRAY8: lambda m: m.push_long(_U64(m), bytearray),
    pickle.EMPTY_TUPLE: lambda m: m.stack.append(()),
    pickle.TUPLE: lambda m: m.push_container(tuple(m.pop_marked())),
    pickle.TUPLE1: lambda m: m.push_container((m.stack.pop(),)),
    pickle.TUPLE2: _Machine.pair,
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
    pickle.PUT: lambda m: m.put_at(int(m.line())),
    pickle.BINPUT: lambda m: m.put_at(_U8(m)),
    pickle.LONG_BINPUT: lambda m: m.put_at(_U32(m)),
    pickle.GLOBAL: lambda m: m.push_global(m.line().decode(), m.line().decode()),
    pickle.STACK_GLOBAL: lambda m: m.push_global(*m.pop(2)),
    pickle.REDUCE: _Machine.reduce,
    pickle.NEWOBJ: _Machine.new_object,
    pickle.NEWOBJ_EX: lambda m: m.construct(*m.pop(3), by_new=True),
    pickle.INST: lambda m: m.old_instance(with_class=True),
    pickle.OBJ: lambda m: m.old_instance(with_class=False),
    pickle.BUILD: _Machine.build,
    pickle.PERSID: lambda m: m.push_persistent(m.line().decode()),
    pickle.BINPERSID: lambda m: m.push_persistent(m.stack.pop()),
}
