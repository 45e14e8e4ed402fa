"""Whether a fine-tune's tensors can be laid over a base. One that the base lacks must really be new."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, UnsupportedError, listing
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.tensors.compare import is_constant, same_value, sample
from compat.checkpoint.transforms.naming import new_name

_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>[0-9]{1,9})\.(?P<rest>.+\..+)")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers")
_MOST_WRAPPERS = 4  # around one module
_MERGE = "Merge them with the library that trained them, as with peft's merge_and_unload, and convert that."


def refuse_adapters(tuned: Checkpoint) -> None:
    """Refuse a fine-tune whose tensors need arithmetic with the base's, and do not replace them."""
    if adapters := [name for name in tuned.weights if assumptions.ADAPTER.search(name)]:
        raise UnsupportedError(
            f"holds adapters, such as {adapters[0]}, which have to be multiplied into the base's weights",
            advice=_MERGE,
        )
    if any(assumptions.DIFFERENCE_FILE.search(file.name) for file in tuned.origin.files):
        raise UnsupportedError(
            "is named as a difference, which has to be added to the base's weights",
            advice="Add it with the code that saved it, and convert the result.",
        )


def require_same_model(tuned: Checkpoint, base: Checkpoint, rename: Mapping[str, str]) -> None:
    """Refuse a base with other shapes or names than the fine-tune's. With a model, that decides what is new."""
    shapes, file = base.shapes, base.origin.files[0]
    for name, shape in tuned.shapes.items():
        weight = shapes.get(f"{parent(name)}.weight", ()) if name.endswith(".bias") and name not in shapes else ()
        if shapes.get(name, shape) != shape or (len(weight) > 1 and len(shape) == 1 and shape[0] not in weight):
            why = f"{name} has the shape {list(shape)}, where the base has {list(shapes.get(name, weight))}"
            error = _other_base(base, why)
            error.advice += " If the run resized that tensor, resize it in the base too, and save that."
            raise error
    modules = {parent(new_name(name, rename)) for name in shapes} - {""}
    unknown = [name for name in tuned.weights if name not in shapes and parent(new_name(name, rename)) not in modules]
    is_confirmed = tuned.model is not None and tuned.model.shapes.keys() >= set(unknown)
    if len(unknown) == len(tuned.weights) and not is_confirmed:
        raise MismatchError(
            f"has no tensor or module in common with the base {file}: its names are like {listing(unknown, 2)}, and "
            f"those like {listing(shapes, 2)}",
            advice=f"If one of them has a prefix, take that off with {option('rename')}, which applies to both. If "
            f"they are all new, as a head is, say so with {option('model')}.",
        )
    if tuned.model is None:
        new = {name: shape for name, shape in tuned.shapes.items() if name not in shapes}
        _require_really_new(new, tuned, base)
        _require_no_respelling(new, tuned, base)
        _require_whole_new_layers(new, base)


def require_same_depth(
    tuned: Checkpoint, config: dict[str, Any], base: Checkpoint, base_config: dict[str, Any]
) -> None:
    """Compare the numbers of layers that the configs state. A deeper fine-tune has to bring the further layers."""
    new_layers = _layers(tuned.weights).keys() - _layers(base.weights).keys()
    for key in _DEPTH_KEYS:
        depth, base_depth = config.get(key), base_config.get(key)
        if type(depth) is int and type(base_depth) is int and not 0 <= depth - base_depth <= len(new_layers):
            raise _other_base(base, f"its config has {key}={depth}, and the base's {base_depth}")


def require_a_head(tuned: Checkpoint, base: Checkpoint) -> None:
    """For a fine-tune that unties what its base ties. A safetensors file then holds only the embedding."""
    if not any(map(_is_head, [*tuned.weights, *base.weights])):
        raise MismatchError(
            "unties the head from the embedding, and neither it nor the base has a head",
            advice=f"Load the base, save its state_dict() with torch.save, and pass that file as {option('base')}.",
        )


def _other_base(base: Checkpoint, why: str) -> CheckpointError:
    advice = f"Pass {option('base')} the checkpoint that this run started from."
    return MismatchError(f"does not fit the base {base.origin.files[0]}: {why}", advice=advice)


def _require_really_new(new: Mapping[str, tuple[int, ...]], tuned: Checkpoint, base: Checkpoint) -> None:
    """Refuse a tensor that stands for one of the base's, or acts on it. That one would stay as it was."""
    shapes, confirm = base.shapes, f"If the model really has both, say so with {option('model')}."
    untrained = {name: shape for name, shape in shapes.items() if name not in tuned.weights}
    by_ending = {}
    for name, shape in untrained.items():
        for start, _, ending in _without_wrappers(name):
            if not start:
                by_ending[ending, shape] = name
    for name, shape in new.items():
        for start, wrapper, unwrapped in sorted(_without_wrappers(name), reverse=True):  # the narrowest rule first
            if untrained.get(unwrapped) == shape:
                cause = f"has {name}, which seems to be the base's {unwrapped} inside a wrapper"
                rule = {rf"(.*)\.{re.escape(wrapper)}\.": r"\1."} if start else {rf"{re.escape(wrapper)}\.": ""}
                raise MismatchError(cause, advice=f"Pass {option('rename', rule)}. {confirm}")
        if (longer := by_ending.get((name, shape))) is not None:
            cause = f"has {name}, which seems to be the base's {longer} without its prefix"
            rule = {rf"(?={re.escape(name.partition('.')[0])}\.)": longer.removesuffix(name)}
            raise MismatchError(cause, advice=f"Pass {option('rename', rule)}. {confirm}")
        module = name
        while len(shape) > 1 and (module := parent(module)):
            if len(shapes.get(f"{module}.weight", ())) > 1:
                cause = f"has {name}, which seems to be an adapter for {module}.weight of the base"
                raise UnsupportedError(cause, advice=f"{_MERGE} {confirm}")


def _require_no_respelling(new: Mapping[str, tuple[int, ...]], tuned: Checkpoint, base: Checkpoint) -> None:
    """Refuse a new tensor beside an untrained one of its shape, as `weight` beside `gamma`, or a second head."""
    untrained = defaultdict(list)
    for name, shape in base.shapes.items():
        if name not in tuned.weights and name not in base.buffers:
            untrained[_place(name), shape].append(name)
    for name, shape in new.items():
        for other in untrained[_place(name), shape]:
            if {name.rpartition(".")[2], other.rpartition(".")[2]} != {"weight", "bias"}:
                raise AmbiguousError(
                    f"has {name} and not the base's {other}, which may be one tensor under two names",
                    advice=f"Give both one name with {option('rename')}, which applies to the base too. If the model "
                    f"really has both, say so with {option('model')}.",
                )


def _place(name: str) -> str | None:
    """A tensor's module, or None for the output projection, which models call by many names."""
    return None if _is_head(name) and not _LAYER.fullmatch(name) else parent(name)


def _is_head(name: str) -> bool:
    return bool(assumptions.TIED_WEIGHT.search(name)) and not assumptions.INPUT_EMBEDDING.search(name)


def _without_wrappers(name: str) -> Iterator[tuple[int, str, str]]:
    """Each way to take what may be wrappers out of a name: where they start, what they are, and the name that is left.

    For `a.b.weight` these are (0, "a", "b.weight") and (1, "b", "a.weight"). A number counts only by itself, as a
    `Sequential` around one module adds it. Among other steps it is a layer's.
    """
    steps = name.split(".")
    for start in range(len(steps) - 1):
        for stop in range(start + 1, min(start + 1 + _MOST_WRAPPERS, len(steps))):
            removed, left = steps[start:stop], [*steps[:start], *steps[stop:]]
            has_layer_number = any(map(str.isdigit, removed)) and (len(removed) > 1 or start == 0)
            if len(left) > 1 and not has_layer_number:
                yield start, ".".join(removed), ".".join(left)


def require_no_stale_copy(tuned: Checkpoint, base: Checkpoint, ties: Mapping[str, str]) -> None:
    """Refuse a trained tensor of which the base has a copy under a name that keeps its values: the two may be tied."""
    trained_shapes = set(tuned.shapes.values())
    by_sample = defaultdict(list)
    for name, tensor in base.weights.items():
        if tensor.shape in trained_shapes and name.endswith(assumptions.PARAMETER_ENDINGS):
            by_sample[tensor.shape, sample(tensor)].append(name)
    for names in by_sample.values():
        saved = [name for name in names if name in tuned.weights]
        stale = [name for name in names if name not in tuned.weights and ties.get(name) not in tuned.weights]
        if not saved or not stale or is_constant(base.weights[saved[0]]):  # untrained norms and biases are all alike
            continue
        for name, other in itertools.product(saved, stale):
            is_settled = assumptions.TIED_WEIGHT.search(name) and assumptions.TIED_WEIGHT.search(other)
            if not is_settled and same_value(base.weights[name], base.weights[other]):
                cause = f"has {name} and not {other}, which are equal in the base and so may be tied"
                raise AmbiguousError(cause, advice=f"Pass {option('model')}, which shows the ties.")


def _layers(names: Iterable[str]) -> dict[tuple[str, str], set[str]]:
    """The rest of each name, by the stack and the number of its layer: ("layers.", "0") has "up.weight"."""
    layers = defaultdict(set)
    for match in filter(None, map(_LAYER.fullmatch, names)):
        layers[match["stack"], match["number"]].add(match["rest"])
    return layers


def _require_whole_new_layers(new: Mapping[str, tuple[int, ...]], base: Checkpoint) -> None:
    """A layer beyond the base's is new only if the fine-tune has all of it."""
    base_layers = _layers(base.weights.keys() - base.buffers)
    for (stack, number), held in _layers(new).items():
        in_same_stack = [rests for (base_stack, _), rests in base_layers.items() if base_stack == stack]
        if (stack, number) not in base_layers and in_same_stack and all(held < rests for rests in in_same_stack):
            raise _other_base(base, f"it has some of the tensors of {stack}{number}, and the base none")
