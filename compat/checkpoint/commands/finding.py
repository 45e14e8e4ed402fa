"""`find`: every checkpoint under a source."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.model_factory import plain_model
from compat.checkpoint.sources.named import FoundSource, Source, located
from compat.checkpoint.sources.survey.runs import survey_run
from compat.checkpoint.stores import StorageOptions


def find(source: Source, *, storage_options: StorageOptions = None, **reading_options: Any) -> list[FoundSource]:
    """The source of each checkpoint under `source`, damaged ones too, in the order of the numbers in their names.

    Each is the path or URL of a checkpoint's folder or first file, and its `name` is what `{name}` stands for. Pass it
    on as it is to `convert`, `inspect`, `verify` or `load`: it also knows the checkpoint's other files. Of the reading
    options, `model`, `key` and `tensor_parallel` can change which files belong together.
    """
    reading = with_model_built(Reading(**reading_options), Findings())
    run = survey_run(located(source, storage_options).paths, reading)
    return [FoundSource.of(name, save, storage_options) for name, save in run.saves.items()]


def with_model_built(reading: Reading, findings: Findings) -> Reading:
    """The user's code then runs once, and not for each checkpoint."""
    return replace(reading, model=plain_model(reading.model, findings))
