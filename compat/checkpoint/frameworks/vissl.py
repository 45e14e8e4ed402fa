"""VISSL and SEER. A file holds the trunk and each head as shard sets of their own, under one optimizer."""

import hashlib
from pathlib import PurePosixPath
from typing import Any

from compat.checkpoint.containers.any_file import read_file
from compat.checkpoint.containers.objects import StateDict
from compat.checkpoint.frameworks.framework import Framework, Tree
from compat.checkpoint.layouts.names import join
from compat.checkpoint.stores import Location

_MODEL = ("classy_state_dict", "base_model", "model")


def _base_model(tree: Tree) -> Tree | None:
    state = tree.get("classy_state_dict")
    base = state.get("base_model") if isinstance(state, dict) else None
    return base if isinstance(base, dict) and isinstance(base.get("model"), dict) and "trunk" in base["model"] else None


def _kind(tree: Tree) -> str | None:
    return tree["type"] if isinstance(tree.get("type"), str) else None


def _with_base_model(tree: Tree, base: Tree) -> Tree:
    return {**tree, "classy_state_dict": {**tree.get("classy_state_dict", {}), "base_model": base}}


def _sets(by_part: Any) -> dict[str, Any]:
    """Each shard set, by its path in the model. Heads are a list if any of them is wrapped."""
    heads = by_part.get("heads") or {}
    listed = {f"heads.{i}": head for i, head in enumerate(heads)} if isinstance(heads, list) else {"heads": heads}
    return {"trunk": by_part.get("trunk") or {}, **listed}


def _prepare(tree: Tree, path: Location) -> Tree:
    if _kind(tree) == "slice_list":
        return {"type": "consolidated", **_with_base_model({}, {"model": _slices(tree, path)})}
    if _kind(tree) == "slice":
        return {"type": "slice"}  # it is read through its list, and is no checkpoint by itself
    base = _base_model(tree)
    if base is None:
        return tree
    weights, modules = StateDict(), StateDict()
    for prefix, state in _sets(base["model"]).items():
        weights.update((join(prefix, key), value) for key, value in state.items())
        own = (getattr(state, "attributes", None) or {}).get("_metadata") or {}
        modules.update((join(prefix, module), version) for module, version in own.items())
    weights.attributes = {"_metadata": modules} if modules else None
    metadata: Tree = {"param_metadata": [], "buffer_names": []}
    for prefix, meta in _sets(base.get("meta") or {}).items():
        wrappers = (meta or {}).get("param_metadata", ())
        metadata["param_metadata"] += [{**w, "fsdp_path": join(prefix, w["fsdp_path"])} for w in wrappers]
        metadata["buffer_names"] += [join(prefix, name) for name in (meta or {}).get("buffer_names", ())]
    others = {key: value for key, value in base.items() if key != "meta"}
    return _with_base_model(
        tree, {**others, "model": weights} | ({"meta": metadata} if metadata["param_metadata"] else {})
    )


def _slices(tree: Tree, path: Location) -> StateDict:
    """The list has the saving machine's paths. Each slice's file is named after a hash of the tensor's name."""
    folder = path.resolved().with_name(f"{path.resolved().path.stem}_layers")
    files = {name: folder / f"{hashlib.sha1(name.encode()).hexdigest()}.torch" for name in tree["layers"]}
    return StateDict((name, read_file(file).tree["weight"]) for name, file in files.items())


def _restore(tree: Tree) -> Tree:
    base = {key: value for key, value in tree["classy_state_dict"]["base_model"].items() if key != "meta"}
    model: Tree = {"trunk": StateDict(), "heads": StateDict()}
    for name, value in base["model"].items():
        part, _, rest = name.partition(".")
        model[part if part in model else "trunk"][rest if part in model else name] = value
    return _with_base_model(tree, {**base, "model": model}) | {"type": "consolidated"}


def _shards(tree: Tree, path: Location) -> list[Location]:
    """Only the last component of a listed path counts: shards lie beside their index, wherever that was moved."""
    listed = tree["shards"] if _kind(tree) == "shard_list" else ()
    folder = path.resolved().parent if path.is_link() else path.parent
    return [folder / PurePosixPath(str(shard).replace("\0", "")).name for shard in listed]


FRAMEWORKS = [
    Framework(
        name="VISSL",
        recognise=lambda tree: _kind(tree) in ("shard_list", "slice_list", "slice") or _base_model(tree) is not None,
        weights_at=_MODEL,
        prepare=_prepare,
        restore=_restore,
        listed_files=_shards,
    )
]
