"""Whether a fine-tune's tensors can be laid over a base. One that the base lacks must really be new."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import CheckpointError, MismatchError, UnsupportedError, listing
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.transforms.naming import new_name

_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>[0-9]{1,9})\.(?P<rest>.+\..+)")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers")
_MERGE = "Merge them with the library that trained them, as with peft's merge_and_unload, and convert that."


def refuse_adapters(tuned: Checkpoint) -> None:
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
    shapes, file = base.shapes, base.origin.files[0]
    for name, shape in tuned.shapes.items():
        weight = shapes.get(f"{parent(name)}.weight", ()) if name.endswith(".bias") and name not in shapes else ()
        if shapes.get(name, shape) != shape or (len(weight) > 1 and len(shape) == 1 and shape[0] not in weight):
            raise _other_base(
                base, f"{name} has the shape {list(shape)}, where the base has {list(shapes.get(name, weight))}"
            )
    modules = {parent(new_name(name, rename)) for name in shapes} - {""}
    unknown = [name for name in tuned.weights if name not in shapes and parent(new_name(name, rename)) not in modules]
    if len(unknown) == len(tuned.weights):
        raise MismatchError(
            f"has no tensor or module in common with the base {file}: its names are like {listing(unknown, 2)}, and "
            f"those like {listing(shapes, 2)}",
            advice=f"If one of them has a prefix, take that off with {option('rename')}, which applies to both.",
        )
    if tuned.model is None:
        new = {name: shape for name, shape in tuned.shapes.items() if name not in shapes}
        _require_really_new(new, tuned, base)
        _require_whole_new_layers(new, base)


def require_same_depth(config: dict[str, Any], base_config: dict[str, Any], base: Checkpoint) -> None:
    for key in _DEPTH_KEYS:
        depth, base_depth = config.get(key), base_config.get(key)
        if type(depth) is int and type(base_depth) is int and depth < base_depth:
            raise _other_base(base, f"its config has {key}={depth}, and the base's {base_depth}")


def _other_base(base: Checkpoint, why: str) -> CheckpointError:
    advice = f"Pass {option('base')} the checkpoint that this run started from."
    return MismatchError(f"does not fit the base {base.origin.files[0]}: {why}", advice=advice)


def _require_really_new(new: Mapping[str, tuple[int, ...]], tuned: Checkpoint, base: Checkpoint) -> None:
    """Refuse a tensor that stands for one of the base's, or acts on it. That one would stay as it was."""
    shapes, confirm = base.shapes, f"If the model really has both, say so with {option('model')}."
    for name, shape in new.items():
        steps = name.split(".")
        for at in range(1, len(steps)):
            weight = ".".join([*steps[:at], "weight"])
            if len(shape) > 1 and len(shapes.get(weight, ())) > 1 and steps[at + 1 :] != ["weight"]:
                cause = f"has {name}, which seems to be an adapter for {weight} of the base"
                raise UnsupportedError(cause, advice=f"{_MERGE} {confirm}")
            unwrapped = ".".join([*steps[:at], *steps[at + 1 :]])
            if shapes.get(unwrapped) == shape and unwrapped not in tuned.weights:
                cause = f"has {name}, which seems to be the base's {unwrapped} inside a wrapper"
                rule = {rf"(.*)\.{re.escape(steps[at])}\.": r"\1."}
                raise MismatchError(cause, advice=f"Pass {option('rename', rule)}. {confirm}")


def _require_whole_new_layers(new: Mapping[str, tuple[int, ...]], base: Checkpoint) -> None:
    """A layer beyond the base's is new only if the fine-tune has all of it."""
    old: dict[tuple[str, str], set[str]] = defaultdict(set)
    added: dict[tuple[str, str], set[str]] = defaultdict(set)
    for layers, names in ((old, base.weights.keys() - base.buffers), (added, new)):
        for match in filter(None, map(_LAYER.fullmatch, names)):
            layers[match["stack"], match["number"]].add(match["rest"])
    for (stack, number), held in added.items():
        others = [rests for (own_stack, _), rests in old.items() if own_stack == stack]
        if (stack, number) not in old and others and all(held < rests for rests in others):
            raise _other_base(base, f"it has some of the tensors of {stack}{number}, and the base none")
