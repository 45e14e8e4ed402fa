"""Quantities as a person reads and types them."""

import re

_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*)\s*(?:([KMGT])(i?))?B?\s*", re.I)


def in_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 5GB or 512MiB."""
    match = _SIZE.fullmatch(str(size))
    unit = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper()) if match else 0
    if not match or float(match[1]) * unit < 1:
        raise ValueError(f"{size!r} is not a size such as 5GB or 512MiB")
    return int(float(match[1]) * unit)
