"""VISSL and SEER. A file holds the trunk and each head as shard sets of their own, under one optimizer."""

import hashlib
from pathlib import PurePosixPath
from typing import Any

from compat.checkpoint.containers.any_file import read_file
from compat.checkpoint.containers.objects import StateDict
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.layouts.fsdp import parse_metadata
from compat.checkpoint.layouts.names import join
from compat.checkpoint.stores import Location
from compat.checkpoint.trainers.trainer import Trainer, Tree

_MODEL = ("classy_state_dict", "base_model", "model")


def _base_model(tree: Tree) -> Tree | None:
    state = tree.get("classy_state_dict")
    base = state.get("base_model") if isinstance(state, dict) else None
    return base if isinstance(base, dict) and isinstance(base.get("model"), dict) and "trunk" in base["model"] else None


def _kind(tree: Tree) -> str | None:
    return tree["type"] if isinstance(tree.get("type"), str) else None


def _with_base_model(tree: Tree, base: Tree) -> Tree:
    return {**tree, "classy_state_dict": {**tree.get("classy_state_dict", {}), "base_model": base}}


def _sets(by_part: Any) -> dict[str, Tree]:
    """Each shard set, by its path in the model. Heads are a list if any of them is wrapped."""
    heads = _checked(by_part).get("heads") or {}
    listed = {f"heads.{i}": head for i, head in enumerate(heads)} if isinstance(heads, list) else {"heads": heads}
    return {path: _checked(shard_set or {}) for path, shard_set in {"trunk": by_part.get("trunk"), **listed}.items()}


def _checked(value: Any) -> Tree:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise _malformed()
    return value


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list | tuple | dict) or not all(isinstance(value, str) for value in values):
        raise _malformed()
    return list(values)


def _malformed() -> DamagedError:
    return DamagedError("is corrupt: it has VISSL's keys, and other values under them than VISSL saves")


def _prepare(tree: Tree, path: Location) -> Tree:
    """Make one state dict, with one set of metadata, of the trunk and the heads."""
    if _kind(tree) == "slice_list":
        return {"type": "consolidated", **_with_base_model({}, {"model": _slices(tree, path)})}
    if _kind(tree) == "slice":
        return {"type": "slice"}  # it is read through its list, and is no checkpoint by itself
    base = _base_model(tree)
    if base is None:
        return tree
    joined = {key: value for key, value in base.items() if key != "meta"} | {"model": _joined_weights(base["model"])}
    if (metadata := _joined_metadata(base.get("meta") or {}))["param_metadata"]:
        joined["meta"] = metadata
    return _with_base_model(tree, joined)


def _joined_weights(by_part: Tree) -> StateDict:
    weights, modules = StateDict(), StateDict()
    for prefix, state in _sets(by_part).items():
        weights.update((join(prefix, key), value) for key, value in state.items())
        versions = _checked((getattr(state, "attributes", None) or {}).get("_metadata") or {})
        modules.update((join(prefix, module), version) for module, version in versions.items())
    weights.attributes = {"_metadata": modules} if modules else None
    return weights


def _joined_metadata(by_part: Any) -> Tree:
    metadata: Tree = {"param_metadata": [], "buffer_names": []}
    for prefix, meta in _sets(by_part).items():
        if wrappers := meta.get("param_metadata"):
            parse_metadata(meta, ())  # it refuses what is malformed
            metadata["param_metadata"] += [
                {**wrapper, "fsdp_path": join(prefix, wrapper["fsdp_path"])} for wrapper in wrappers
            ]
            metadata["buffer_names"] += [join(prefix, name) for name in meta.get("buffer_names", ())]
    return metadata


def _slices(tree: Tree, path: Location) -> StateDict:
    """The list has the saving machine's paths. Each slice's file is named after a hash of the tensor's name."""
    folder = path.resolved().with_name(f"{path.resolved().path.stem}_layers")
    files = {name: folder / f"{hashlib.sha1(name.encode()).hexdigest()}.torch" for name in _texts(tree.get("layers"))}
    return StateDict((name, _checked(read_file(file).tree).get("weight")) for name, file in files.items())


def _restore(tree: Tree) -> Tree:
    """Divide whole weights into the trunk and the heads again."""
    base = {key: value for key, value in tree["classy_state_dict"]["base_model"].items() if key != "meta"}
    model: Tree = {"trunk": StateDict(), "heads": StateDict()}
    for name, value in base["model"].items():
        part, _, rest = name.partition(".")
        model[part if part in model else "trunk"][rest if part in model else name] = value
    return _with_base_model(tree, {**base, "model": model}) | {"type": "consolidated"}


def _shards(tree: Tree, path: Location) -> list[Location]:
    """Only the last component of a listed path counts: shards lie beside their index, wherever that was moved."""
    listed = _texts(tree.get("shards")) if _kind(tree) == "shard_list" else []
    folder = path.resolved().parent if path.is_link() else path.parent
    return [folder / PurePosixPath(shard.replace("\0", "")).name for shard in listed]


TRAINER = Trainer(
    name="VISSL",
    recognise=lambda tree: _kind(tree) in ("shard_list", "slice_list", "slice") or _base_model(tree) is not None,
    weights_at=_MODEL,
    prepare=_prepare,
    children=("trunk", "heads"),
    restore=_restore,
    listed_files=_shards,
)
