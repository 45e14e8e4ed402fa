"""A model for another tool: its weights under that tool's names, its config, and its tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError, listing
from compat.checkpoint.models import agreement, borrowed_files, config_keys, generation
from compat.checkpoint.models.config import Config, Entries
from compat.checkpoint.options import option
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.transforms import ties

Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"


@dataclass
class Export:
    """What a format writes: the weights under the other tool's names, the config, and the other side files."""

    checkpoint: Checkpoint
    config: Entries
    files: dict[str, bytes] = field(default_factory=dict)  # the tokenizer and the other side files, by name
    # The settings that the architecture has, with their usual values where those are known. None if nothing tells.
    settings: Entries | None = None


def exported(
    checkpoint: Checkpoint, config: Config, files: dict[str, bytes], more_keys: Iterable[str] | None
) -> Export:
    """The finished export for transformers, whose config names the user's dtype, or that of most weights.

    `more_keys` are the architecture's settings besides those that were derived.
    """
    elements: Counter[str] = Counter()
    for tensor in checkpoint.weights.values():
        if tensor.dtype.is_floating_point:
            elements[tensor.dtype.name] += tensor.numel
    dtype = _asked_dtype(config) or max(elements, key=elements.__getitem__, default=None)
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), dtype) if dtype else {}
    settings = None if more_keys is None else dict.fromkeys([*config_keys.OF_EVERY_MODEL, *more_keys]) | config.derived
    files = borrowed_files.with_chat_template(checkpoint, files)
    generation.doubt_end_token(files, config, checkpoint.findings)
    return Export(replace(checkpoint, extra={}), config.entries | dtypes, files, settings)


def translated(checkpoint: Checkpoint, config: Config, files: dict[str, bytes], more_keys: Iterable[str]) -> Export:
    """The last step of every family: `exported`, once the user's entries are known to agree with the files."""
    agreement.settle(config)
    return exported(checkpoint, config, files, more_keys)


def _asked_dtype(config: Config) -> str | None:
    """The dtype of a whole config is that of other weights, and so does not count."""
    for key in ("dtype", "torch_dtype"):
        if (name := config.given.get(key)) and key not in config.incidental:
            if not isinstance(name, str) or name not in DTYPES:
                advice = f"Pass a value like {option('config', {key: 'bfloat16'})}."
                raise MismatchError(f"cannot have {name!r:.40} as its {key}", advice=advice)
            return name
    return None


def with_new_tensors(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor], why: str) -> Checkpoint:
    """Add tensors that transformers wants and the source lacks, and name them in the report."""
    checkpoint.findings.notice(f"The output also has {listing(tensors, None)}: {why}.")
    return replace(checkpoint, weights={**checkpoint.weights, **tensors})


def linear(name: str, rows: int, columns: int, has_bias: bool = True) -> Shapes:
    """The shapes of a `torch.nn.Linear` with this name."""
    return {f"{name}.weight": (rows, columns), **({f"{name}.bias": (rows,)} if has_bias else {})}


def layer_norm(name: str, width: int) -> Shapes:
    """The shapes of a `torch.nn.LayerNorm` with this name."""
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def within(prefix: str, shapes: Shapes) -> Shapes:
    """The shapes of a submodule, under the names that they have in its parent."""
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def rows_of(checkpoint: Checkpoint, name: str, dim: int = 0) -> int | None:
    """The rows of a matrix, or with `dim=1` its columns. None if there is no such matrix."""
    shape = checkpoint.weights[name].shape if name in checkpoint.weights else ()
    return shape[dim] if len(shape) == 2 else None


def require_tensors(checkpoint: Checkpoint, names: Sequence[str], model: str) -> None:
    """Refuse a checkpoint that lacks the tensors from which sizes are read."""
    if lacking := [name for name in names if rows_of(checkpoint, name) is None]:
        raise misfit(model, [f"it lacks {listing(lacking, None)}"])


def require_shapes(
    checkpoint: Checkpoint, expected: Shapes, model: str, name_for: Callable[[str], str] = lambda name: name
) -> None:
    """Refuse a tensor that the architecture does not explain, or lacks. `name_for` gives a name in `expected`."""
    source_names = {name_for(name): name for name in checkpoint.weights}
    problems = []
    unexplained = [name for new, name in source_names.items() if new not in expected]
    unexplained += checkpoint.module_state
    if unexplained:
        problems.append(f"the architecture does not explain {listing(unexplained, 8)}")
    if lacking := [name for name in expected if name not in source_names]:
        problems.append(f"it lacks {listing(lacking, 8)}")
    for new, name in source_names.items():
        shape = checkpoint.weights[name].shape
        if expected.get(new, shape) != shape:
            problems.append(f"{name} is {list(shape)}, and its settings give {list(expected[new])}")
    if problems:
        raise misfit(model, problems)


def misfit(model: str, problems: list[str]) -> MismatchError:
    """The refusal of tensors that do not make the `model`, which is named as in "a Llama"."""
    return MismatchError(
        f"is not {model} as its settings describe it:",
        details=problems,
        most_shown=6,
        advice=f"Check that the settings are this model's. Take off a prefix with {option('rename')}. What "
        f"{option('exclude')} leaves out is lost, so use it only for tensors that the model does not need.",
    )


def tie_head(checkpoint: Checkpoint, config: Config, embedding: str, head: str = HEAD) -> Checkpoint:
    """Store the output projection only if it differs from the embedding, and let the config say which it is."""
    is_equal = head not in checkpoint.weights or ties.are_equal(checkpoint, (embedding, head))
    config.derive(tie_word_embeddings=is_equal)
    if config["tie_word_embeddings"] and not is_equal:
        cause = f"has other values in {head} than in {embedding}, and its config ties them"
        raise MismatchError(cause, advice=f"Pass {option('config', {'tie_word_embeddings': False})}.")
    if config["tie_word_embeddings"]:
        return ties.only_once(checkpoint, [head])
    return ties.with_alias(checkpoint, head, embedding)
