"""The one place that reads a caller's bytecode. It depends on CPython's instructions, so add nothing to it."""

import opcode
from types import FrameType


def is_spelled_out(caller: FrameType) -> bool:
    """Whether the caller is running `from module import name` or `module.name`, and not probing with a function."""
    return opcode.opname[caller.f_code.co_code[caller.f_lasti]] in ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")
