"""File names that other tools open as a bare state dict. They load leniently, so anything else gives them no weight."""

import re
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.models.llama import names as llama
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location


class Loader(NamedTuple):
    """Another tool, and the names of the files that it opens."""

    name: str
    opens: re.Pattern[str]
    format: str  # ours, which gives a Llama the names that this loader wants
    foreign_name: str  # of a tensor that shows a Llama under the other names


_HUGGING_FACE = r"(\w*pytorch_model|adapter_model)(\.\w+)?(-[0-9]+-of-[0-9]+)?\.bin"
_LOADERS = (
    Loader("from_pretrained", re.compile(_HUGGING_FACE, re.IGNORECASE), "transformers", "tok_embeddings.weight"),
    Loader("Meta's code", re.compile(r"consolidated(\.[0-9]+)?\.pth", re.IGNORECASE), "meta", llama.EMBEDDING),
)


def loader_of(name: str) -> Loader | None:
    return next((loader for loader in _LOADERS if loader.opens.fullmatch(name)), None)


def require_its_names(destination: Location, checkpoint: Checkpoint) -> None:
    loader = loader_of(destination.name)
    assert loader is not None
    if loader.foreign_name in checkpoint.weights:
        raise UnsupportedError(
            f"is a name that {loader.name} opens, which has other names for the tensors and would load none",
            file=destination,
            advice=f"Give a folder and {option('format', loader.format)}. To keep the names, pass {option('bare')}.",
        )
    checkpoint.findings.notice(f"{loader.name} opens a file of this name, so it holds the state dict alone.")


def require_no_envelope(destination: Location, checkpoint: Checkpoint) -> None:
    """A framework that saved its envelope under this very name may have it back."""
    loader, origin = loader_of(destination.name), checkpoint.origin
    if loader is not None and origin.weights_at and loader_of(origin.files[0].name) is not loader:
        raise UnsupportedError(
            f"is a name that {loader.name} opens, which would load nothing from the source's envelope",
            file=destination,
            advice=f"Pass {option('bare')} in place of {option('keep_layout')}, or choose another name.",
        )
