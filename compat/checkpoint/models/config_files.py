"""The files that describe a model, beside its weights."""

import codecs
import json
from collections.abc import Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, Origin
from compat.checkpoint.errors import CheckpointError, DamagedError, UnsupportedError
from compat.checkpoint.models.tokenizers.files import TOKENIZER_FILES
from compat.checkpoint.policy import limits
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.storage import SourceFile

CONFIG = "config.json"
PARAMS = "params.json"
SENTENCEPIECE = "tokenizer.model"  # Llama 3 keeps a tiktoken file under this name
GENERATION = "generation_config.json"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
PROCESSOR = "processor_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", PROCESSOR, "video_preprocessor_config.json")
OTHER_FILES = (GENERATION, *CHAT_TEMPLATES, *PROCESSOR_FILES)
USUAL_NAMES = (CONFIG, PARAMS, *TOKENIZER_FILES, *OTHER_FILES)

# The keys in `Origin.side_files` of tokenizers that lie farther off, and so may be another model's.
TOKENIZER_ABOVE = f"../{SENTENCEPIECE}"
TOKENIZER_OF_ORIGINAL = f"original/{SENTENCEPIECE}"


def taken(origin: Origin, path: Location) -> Location:
    """Record that the output is made from a file, so that the report does not call it ignored. Returns the path."""
    origin.ignored[:] = [ignored for ignored in origin.ignored if ignored.absolute() != path.absolute()]
    return path


def read_bytes(path: Location) -> bytes:
    """The content of a side file. One that is huge, or only a Git LFS pointer, is refused."""
    file = SourceFile(path)
    if file.size > limits.PICKLE_BYTES:
        raise UnsupportedError(
            f"is past the limit of {limits.PICKLE_BYTES >> 20} MiB", file=path, advice="Move it away."
        )
    data = file.read(0, file.size)
    if data.startswith(b"version https://git-lfs"):
        raise DamagedError("is a Git LFS pointer, not the file itself", file=path, advice="Run `git lfs pull`.")
    return data


def copied(origin: Origin, paths: Mapping[str, Location | None]) -> dict[str, bytes]:
    """The content of those files that exist, by their names in the output. transformers reads no byte-order mark."""
    files = {}
    for name, path in paths.items():
        if path is not None:
            files[name] = read_bytes(taken(origin, path)).removeprefix(codecs.BOM_UTF8)
    return files


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


def read_object(path: Location) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        content = json.loads(read_bytes(path))
        if not isinstance(content, dict):
            raise ValueError("it is no object")
    except (RecursionError, ValueError) as error:
        cause = f"is not valid JSON for settings ({str(error)[:100]})"
        raise DamagedError(cause, file=path, advice="Correct it, or get it again.") from None
    return content


def config_beside(checkpoint: Checkpoint) -> dict[str, Any]:
    """The model's config as evidence. It is empty if there is none that can be read."""
    side_files = checkpoint.origin.side_files
    path = side_files.get(CONFIG) or side_files.get(PARAMS)
    try:
        return {} if path is None else read_object(path)
    except CheckpointError:
        return {}
