"""A shortcut through a pickle with millions of small objects, such as the `.metadata` of a dcp folder.

A regular expression finds the objects whose attributes are all plain. The interpreter still reads each attribute, and
only once for each spelling. Whatever the expression does not match is left to the interpreter, with the same result.
"""

import mmap
import re
from collections.abc import Callable, Mapping
from typing import Any

from compat.checkpoint.containers.objects import Global

Condensers = Mapping[str, Callable[[dict], Any]]  # by the name of a class: from an object's attributes to its record
Interpret = Callable[
    [bytes], tuple[list[Any], int]
]  # from instructions to what they push, and the slots that they fill

_RECALLED = rb"(?:h.|j....)"
_INTEGER = rb"(?:K.|M..|J....|\x8a\x05.{5})"
_TEXT = rb"\x8c(?:%s)\x94" % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
_TUPLE = rb"(?:%(n)s{1,3}[\x85-\x87]\x94|\(%(n)s{4,32}t\x94|\))" % {b"n": _INTEGER}
_SIZE = _RECALLED + _TUPLE + rb"\x85\x94R\x94"
_ATTRIBUTE = rb"(%s(?:%s|%s|%s|%s|N))" % (_RECALLED, _SIZE, _INTEGER, _RECALLED, _TEXT)
# The class, a new object of it, an empty dict, two to four attributes, and the instruction that sets them.
_OBJECT = rb"(%s)\)\x81\x94}\x94\(%s%s%s?%s?ub" % (_RECALLED, *[_ATTRIBUTE] * 4)
_SLOTS_OF_AN_OBJECT = 2
_MOST_SPELLINGS = 2**16


class RecordRuns:
    """Reads the small objects that follow each other in one pickle.

    `recalled` has a 1 for each slot of the memo that the pickle may come back to.
    """

    def __init__(self, condensers: Condensers, interpret: Interpret, recalled: mmap.mmap) -> None:
        self._condensers, self._interpret, self._recalled = condensers, interpret, recalled
        self._match = re.compile(_OBJECT, re.DOTALL).match
        self._makers: dict[bytes, Callable[[dict], Any]] = {}
        self._attributes: dict[bytes, tuple[str, Any, int]] = {}  # the name, the value and its slots, by their bytes

    def read(self, data: bytes, slot: int, records: list[Any]) -> tuple[int, int]:
        """Add the records at the start of `data`. Returns the number of their bytes, and the next slot."""
        position, known, makers = 0, self._attributes, self._makers
        first_kept = self._recalled.find(b"\1", slot, slot + len(data))
        last_slot = slot + len(data) if first_kept < 0 else first_kept
        while (match := self._match(data, position)) is not None:
            maker, *spellings = match.groups()
            attributes, slots = {}, _SLOTS_OF_AN_OBJECT
            try:
                condense = makers.get(maker) or self._learn_maker(maker)
                for spelling in filter(None, spellings):
                    name, value, count = known.get(spelling) or self._learn_attribute(spelling)
                    attributes[name] = value
                    slots += count
            except KeyError:  # another class, or a slot of this very object
                break
            if slot + slots > last_slot:
                break
            records.append(condense(attributes))
            position, slot = match.end(), slot + slots
        return position, slot

    def _learn_maker(self, spelling: bytes) -> Callable[[dict], Any]:
        (maker,), _ = self._interpret(spelling)
        if type(maker) is not Global:
            raise KeyError(spelling)
        return self._makers.setdefault(spelling, self._condensers[maker.name])

    def _learn_attribute(self, spelling: bytes) -> tuple[str, Any, int]:
        values, slots = self._interpret(spelling)
        if len(values) != 2 or type(values[0]) is not str:
            raise KeyError(spelling)
        if len(self._attributes) >= _MOST_SPELLINGS:
            self._attributes.clear()
        return self._attributes.setdefault(spelling, (values[0], values[1], slots))
