"""Shard metadata has no tensors, so scripts also save it with `json.dump` or `pickle.dump`."""

import pickle
from typing import Any

from compat.checkpoint.containers.safetensors_file import read_json
from compat.checkpoint.containers.unpickler import unpickle
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.tensors.storage import SourceFile

_SEARCHED_BYTES = 4096


def is_metadata(file: SourceFile) -> bool:
    start = file.read(0, min(file.size, _SEARCHED_BYTES))
    return start.startswith((b"{", b"[", pickle.PROTO)) and b"param_metadata" in start


def read_metadata(file: SourceFile) -> Any:
    if file.read(0, 1) == pickle.PROTO:
        with file.stream() as stream:
            return unpickle(stream)
    return read_json_file(file)


def read_json_file(file: SourceFile) -> Any:
    try:
        return read_json(file, 0, file.size)
    except (RecursionError, ValueError) as error:
        raise DamagedError(f"is truncated or corrupt: its JSON is malformed ({str(error)[:100]})") from None
