"""`--base`: lay the tensors that a fine-tune saved over the checkpoint that it started from."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from compat.checkpoint import assumptions
from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.errors import MismatchError, UnsupportedError, listing
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.options import option
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.transforms.naming import new_name, renamed
from compat.checkpoint.units import counted


def laid_over(tuned: Checkpoint, base: Checkpoint, rename: Mapping[str, str]) -> Checkpoint:
    """The base's tensors in its order, with the fine-tune's in their places. All else is the fine-tune's.

    Two names are the same if `rename` makes them so, which the caller then applies.
    """
    _refuse_adapters(tuned)
    as_tuned = {new_name(name, rename): name for name in tuned.weights}
    base = renamed(base, lambda name: as_tuned.get(new_name(name, rename), name))
    _require_same_model(tuned, base, rename)
    ties = _ties(tuned, base)
    weights = {**base.weights, **tuned.weights}
    weights |= {alias: weights[owner] for alias, owner in ties.items()}
    from_base = [name for name in weights if name not in tuned.weights and ties.get(name) not in tuned.weights]
    tuned.findings.notice(
        f"The source gives {counted(len(weights) - len(from_base), 'tensor')}, and the base {len(from_base)}."
    )
    if new := [name for name in tuned.weights if name not in base.weights]:
        tuned.findings.notice(f"These tensors are not in the base: {listing(new, None)}.")
    if base.extra:
        tuned.findings.drop(
            listing(base.extra, None), "it is the base's, which gives only weights", in_any_envelope=True
        )
    return replace(
        tuned,
        weights=_with_new_ones_in_their_modules(weights, set(new)),
        ties=ties,
        buffers=tuned.buffers | base.buffers,
        module_state={**base.module_state, **tuned.module_state},
        module_versions={**base.module_versions, **tuned.module_versions},
        origin=_origin(tuned.origin, base.origin, len(from_base)),
    )


def _refuse_adapters(tuned: Checkpoint) -> None:
    if adapters := [name for name in tuned.weights if assumptions.ADAPTER.search(name)]:
        raise UnsupportedError(
            f"holds adapters, such as {adapters[0]}, which have to be multiplied into the base's weights",
            advice="Merge them with the library that trained them, as with peft's merge_and_unload, and convert that.",
        )
    if any(assumptions.DIFFERENCE_FILE.search(file.name) for file in tuned.origin.files):
        raise UnsupportedError(
            "is named as a difference, which has to be added to the base's weights",
            advice="Add it with the code that saved it, and convert the result.",
        )


def _require_same_model(tuned: Checkpoint, base: Checkpoint, rename: Mapping[str, str]) -> None:
    shapes, file = base.shapes, base.origin.files[0]
    for name, shape in tuned.shapes.items():
        weight = shapes.get(f"{parent(name)}.weight", ()) if name.endswith(".bias") and name not in shapes else ()
        if shapes.get(name, shape) != shape or (len(weight) > 1 and len(shape) == 1 and shape[0] not in weight):
            raise MismatchError(
                f"does not fit the base {file}: {name} has the shape {list(shape)}, where the base has "
                f"{list(shapes.get(name, weight))}",
                advice=f"Pass {option('base')} the checkpoint that this run started from.",
            )
    modules = {parent(new_name(name, rename)) for name in shapes} - {""}
    unknown = [name for name in tuned.weights if name not in shapes and parent(new_name(name, rename)) not in modules]
    if len(unknown) == len(tuned.weights):
        raise MismatchError(
            f"has no tensor or module in common with the base {file}: its names are like {listing(unknown, 2)}, and "
            f"those like {listing(shapes, 2)}",
            advice=f"If one of them has a prefix, take that off with {option('rename')}, which applies to both.",
        )


def _ties(tuned: Checkpoint, base: Checkpoint) -> dict[str, str]:
    """Alias to owner. A name that the fine-tune lacks follows a tied one that it has, and so never goes stale."""
    groups = defaultdict(list)
    owners = _owners(tuned, base)
    for name in base.weights:
        groups[owners.get(name, name)].append(name)
    ties = dict(tuned.ties)
    for names in (names for names in groups.values() if len(names) > 1):
        saved = [name for name in names if name in tuned.weights]
        owner = tuned.ties.get(saved[0], saved[0]) if saved else names[0]
        followers = [name for name in names if name not in saved and name != owner]
        if saved or base.ties.keys() >= set(followers):
            ties |= dict.fromkeys(followers, owner)
        if saved and followers and tuned.model is None:
            tuned.findings.assume(
                f"{listing(followers, None)} is the same as {owner} in the base, and is taken to have stayed so. If "
                f"the run trained them apart, pass {option('model')}."
            )
    return ties


def _owners(tuned: Checkpoint, base: Checkpoint) -> dict[str, str]:
    """The base's ties. Most files hold a tied embedding as two copies, so equal ones count too."""
    if tuned.model is not None:
        return tuned.model.ties
    owners = dict(base.ties)
    embeddings = [name for name in base.weights if assumptions.TIED_WEIGHT.search(name) and name not in owners]
    for name in (name for name in embeddings if name in tuned.weights):
        for other in (other for other in embeddings if other not in tuned.weights):
            if same_value(base.weights[name], base.weights[other]):
                owners[other] = name
    return owners


def _with_new_ones_in_their_modules(weights: dict[str, LazyTensor], new: set[str]) -> dict[str, LazyTensor]:
    """A new bias stands behind its module's weight, as in the model."""
    places = {name: place for place, name in enumerate(weights)}
    last_of_module = {parent(name): place for name, place in places.items() if name not in new}
    places |= {name: last_of_module.get(parent(name), places[name]) for name in new}
    return {name: weights[name] for name in sorted(weights, key=places.__getitem__)}


def _origin(tuned: Origin, base: Origin, from_base: int) -> Origin:
    files = list(dict.fromkeys([*tuned.files, *base.files]))
    return replace(
        tuned,
        files=files,
        members=[*tuned.members, *base.members],
        ignored=[path for path in dict.fromkeys([*tuned.ignored, *base.ignored]) if path not in files],
        storages=[*tuned.storages, *base.storages],
        side_files={**base.side_files, **tuned.side_files},
        md5={**base.md5, **tuned.md5},
        settings=tuned.settings or base.settings,
        splits={**base.splits, **tuned.splits},
        module_state={**base.module_state, **tuned.module_state},
        from_base=from_base,
        has_all_experts=base.has_all_experts,
        is_ours=base.is_ours,
        is_native=False,
    )
