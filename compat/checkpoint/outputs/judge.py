"""Before a commit, the reader that `load` uses has to take the output, and find all that was put into it."""

from collections.abc import Iterator
from dataclasses import replace

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.contents.checkpoint import RANK_EXTRAS, Checkpoint
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.tensors.compare import alike, same_value
from compat.checkpoint.tensors.lazy import LazyTensor


def require_loadable(plan: OutputPlan, containers: list[Container]) -> None:
    """`containers` are the plan's files, as the read-back opened them. No tensor's values are read again."""
    content = plan.content
    if content is None or (not content.weights and (content.optimizer is not None or plan.key is not None)):
        return  # optimizer state alone is read only with the model that it belongs to
    source = OpenSource([container.file.path for container in containers], alone=True)
    has_named_state = content.optimizer is not None and content.optimizer.names is not None
    weights_only = plan.key is not None or not has_named_state
    reading = Reading(
        model=replace(content, ties={}).as_model(),
        checklist=False,
        key=plan.key,
        weights_only=weights_only,
        tensor_parallel=plan.tensor_parallel,
    )
    try:
        for container in containers:
            source.files.add(container)
        reread = source.read(reading)
        problem = None if plan.key is not None else next(_losses(content, reread, not reading.weights_only), None)
    except CheckpointError as error:
        problem = f"it {error.cause}"
    if problem is not None:
        raise unloadable(problem)


def unloadable(problem: str) -> CheckpointError:
    advice = "The destination is as it was. Leave that out, or store it in a plainer form."
    return UnsupportedError(f"would not load again: {problem}", advice=advice)


def _losses(content: Checkpoint, reread: Checkpoint, with_optimizer: bool) -> Iterator[str]:
    yield from _changes(content.weights, reread.weights, "model")
    yield from _changes(content.module_state, reread.module_state, "model")
    yield from _changes(content.extra, reread.extra, "extra")
    yield from _changes(content.rank_extras, reread.rank_extras, RANK_EXTRAS)
    if with_optimizer and (reread.optimizer is None or reread.optimizer.names is None):
        yield "the optimizer state would be lost"


def _changes(want: object, got: object, path: str) -> Iterator[str]:
    if isinstance(want, dict) and isinstance(got, dict):
        yield from (f"{path}.{key} would be lost" for key in want if key not in got and key == key)
        for key in want.keys() & got.keys():
            yield from _changes(want[key], got[key], f"{path}.{key}")
    elif isinstance(want, list | tuple) and isinstance(got, list | tuple):
        yield from _changes(dict(enumerate(want)), dict(enumerate(got)), path)
    elif isinstance(want, LazyTensor):
        if not isinstance(got, LazyTensor) or not alike(want, got):
            yield f"{path} would come back as {got!r}"
    elif not same_value(want, got):
        yield f"{path} would be lost"
