"""`--base`: lay the tensors that a fine-tune saved over the checkpoint that it started from."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, Origin
from compat.checkpoint.errors import AmbiguousError, listing
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.options import option
from compat.checkpoint.plumbing.quantities import counted
from compat.checkpoint.policy import assumptions
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.transforms import base_fit
from compat.checkpoint.transforms.naming import new_name, renamed
from compat.checkpoint.transforms.ties import with_alias

ConfigOf = Callable[[Checkpoint], dict[str, Any]]  # empty where there is none


def laid_over(tuned: Checkpoint, base: Checkpoint, rename: Mapping[str, str], config_of: ConfigOf) -> Checkpoint:
    """The base's tensors in its order, with the fine-tune's in their places. All else is the fine-tune's.

    Two names are the same if `rename` makes them so, which the caller then applies.
    """
    base_fit.refuse_adapters(tuned)
    config, base_config = config_of(tuned), config_of(base)

    if tuned.model is None:
        tuned, base = renamed(tuned, _without_torchs_wrappers), renamed(base, _without_torchs_wrappers)
    names_in_base = list(base.weights)
    as_tuned = {new_name(name, rename): name for name in tuned.weights}
    base = renamed(base, lambda name: as_tuned.get(new_name(name, rename), name))
    base_fit.require_same_depth(tuned, config, base, base_config)
    is_head_untied = tuned.model is None and (config or base_config).get("tie_word_embeddings") is False
    if tuned.model is None:  # a base may tie what the fine-tune does not
        base = _with_omitted_ties(tuned, base, (base_config or config) if is_head_untied else (config or base_config))
    base_fit.require_same_model(tuned, base, rename)
    if is_head_untied and base_config.get("tie_word_embeddings") is True:
        base_fit.require_a_head(tuned, base)
    ties = _ties(tuned, base, is_head_untied)
    if tuned.model is None:
        base_fit.require_no_stale_copy(tuned, base, ties)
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
    origin = _origin(tuned.origin, base.origin, len(from_base))
    return replace(
        tuned,
        weights=_with_new_ones_in_their_modules(weights, set(new)),
        ties=ties,
        buffers=tuned.buffers | base.buffers,
        module_state={**base.module_state, **tuned.module_state},
        module_versions={**base.module_versions, **tuned.module_versions},
        origin=replace(origin, names_in_base=names_in_base, is_head_tie_assumed=_ties_head(tuned, ties)),
    )


def _without_torchs_wrappers(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in assumptions.TORCH_WRAPPER_CHILDREN)


def _with_omitted_ties(tuned: Checkpoint, base: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """A safetensors file has a tied embedding under one name only, and the fine-tune may have saved the other."""
    shapes = base.shapes
    untouched = [
        name for name in shapes if name not in tuned.weights and assumptions.OFTEN_SHARED_MODULE.search(parent(name))
    ]
    for name, shape in tuned.shapes.items():
        if name in shapes or not assumptions.TIED_WEIGHT.search(name) or config.get("tie_word_embeddings") is False:
            continue
        for owner in [other for other in untouched if shapes[other] == shape][:1]:
            if "model_type" not in config:
                cause = f"has {name}, which the base lacks, and which may be tied to its {owner}"
                raise AmbiguousError(cause, advice=f"Pass {option('model')}, or put the base's config.json beside it.")
            base = with_alias(base, name, owner)
    return base


def _ties(tuned: Checkpoint, base: Checkpoint, is_head_untied: bool) -> dict[str, str]:
    """Alias to owner. A name that the fine-tune lacks follows a tied one that it has, and so never goes stale."""
    groups = defaultdict(list)
    owners = _owners(tuned, base)
    for name in base.weights:
        is_apart_from_head = is_head_untied and bool(assumptions.INPUT_EMBEDDING.search(name))
        groups[owners.get(name, name), is_apart_from_head].append(name)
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


def _ties_head(tuned: Checkpoint, ties: Mapping[str, str]) -> bool:
    """Whether the embedding takes the trained head's values, or the head the embedding's, on the base's word alone."""
    for alias, owner in ties.items():
        is_assumed = tuned.model is None and owner in tuned.weights and alias not in tuned.weights
        embeddings = [name for name in (alias, owner) if assumptions.INPUT_EMBEDDING.search(name)]
        if is_assumed and len(embeddings) == 1:
            return True
    return False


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
        md5={**base.md5, **tuned.md5},
        settings=tuned.settings or base.settings,
        splits={**base.splits, **tuned.splits},
        module_state={**base.module_state, **tuned.module_state},
        from_base=from_base,
        has_all_experts=base.has_all_experts,
        is_ours=base.is_ours,
        is_native=False,
    )
