"""What an output of ours says about itself, in a place that other readers pass over.

The notes are a JSON object: a record of its own in a zip, and an entry of the metadata in a safetensors file.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

RECORD = "compat.json"
METADATA_ENTRY = "compat"


class Notes(NamedTuple):
    """The facts that a format has no place for, and that `load`, `verify` or a later `convert` needs."""

    side_files: Mapping[str, str] = {}  # the config and the tokenizer that were written with it, as SHA-256 by name
    has_int_steps: bool = False  # the optimizer counted in ints, which a `pt` file has as tensors

    def as_json(self) -> str:
        """Empty where there is nothing to say."""
        stated = {key: value for key, value in self._asdict().items() if value}
        return json.dumps(stated, sort_keys=True, separators=(",", ":")) if stated else ""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def of_side_files(files: Mapping[str, bytes]) -> Notes:
    return Notes({name: digest_of(data) for name, data in files.items()})


def parse(text: object) -> Notes:
    """The notes in a file. Anything else in their place counts as none, and a name may not lead out of its folder."""
    try:
        stated = json.loads(text) if isinstance(text, str | bytes) else {}
        side_files = dict(stated.get("side_files", {}))
        if any("/" in name or "\\" in name or "\0" in name or name.startswith(".") or not name for name in side_files):
            return Notes()
        return Notes(side_files, stated.get("has_int_steps") is True)
    except (AttributeError, RecursionError, TypeError, ValueError):
        return Notes()
