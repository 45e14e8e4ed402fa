"""`find`: every checkpoint under a source."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.contents import Findings
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.discovery.runs.whole_run import whole_run
from compat.checkpoint.sources.discovery.search import FoundSource, Source, source_paths
from compat.checkpoint.sources.model_factory import plain_model
from compat.checkpoint.stores import StorageOptions


def find(source: Source, *, storage_options: StorageOptions = None, **reading_options: Any) -> list[FoundSource]:
    """The source of each checkpoint under `source`, damaged ones too, in the order of the numbers in their names.

    Each is the path or URL of a checkpoint's folder or first file, and its `name` is what `{name}` stands for. Pass it
    on as it is to `convert`, `inspect`, `verify` or `load`: it also knows the checkpoint's other files. Of the reading
    options, `model`, `key` and `tensor_parallel` can change which files belong together.
    """
    reading = with_model_built(Reading(**reading_options), Findings())
    return whole_run(source_paths(source, storage_options), reading, Findings()).sources


def with_model_built(reading: Reading, findings: Findings) -> Reading:
    """The user's code then runs once, and not for each checkpoint."""
    return replace(reading, model=plain_model(reading.model, findings))
