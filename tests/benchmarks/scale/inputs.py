"""Checkpoints of tiny tensors, in which only the numbers of tensors, wrappers, files and ranks take time."""

import io
import json
import pickle
from collections import OrderedDict

import safetensors.torch
import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
MOMENTS = ("exp_avg", "exp_avg_sq")


def names_of(wrappers, members):
    return [f"{wrapper}.{member}.weight" for wrapper in range(wrappers) for member in range(members)]


def plain_model(wrappers, members):
    """The model that the inputs of these numbers fit, and its optimizer."""
    blocks = [[torch.nn.Linear(2, 4, bias=False) for _ in range(members)] for _ in range(wrappers)]
    model = torch.nn.Sequential(*(torch.nn.Sequential(*block) for block in blocks))
    return model, torch.optim.Adam(model.parameters())


def adam(shapes):
    state = [{"step": torch.tensor(5.0), **{key: torch.rand(shape) for key in MOMENTS}} for shape in shapes]
    return {"state": dict(enumerate(state)), "param_groups": [{**SETTINGS, "params": list(range(len(state)))}]}


def whole_weights(wrappers, members, inserted=()):
    """`inserted` are the modules that each wrapper adds."""
    weights = OrderedDict((name, torch.rand(4, 2)) for name in names_of(wrappers, members))
    modules = [""]
    for wrapper in range(wrappers):
        modules += [".".join([str(wrapper), *inserted[:depth]]) for depth in range(len(inserted) + 1)]
        modules += [f"{modules[-1]}.{member}" for member in range(members)]
    weights._metadata = {module: {"version": 1} for module in modules}
    return weights


def fsdp_shards(folder, wrappers, members, ranks, with_metadata=True):
    rows = 4 * -(-ranks // 8) if with_metadata else 4
    size = members * rows * 2 // ranks
    flat = {"names": [f"{member}.weight" for member in range(members)], "shapes": [torch.Size([rows, 2])] * members}
    flat |= {"numels": [rows * 2] * members, "padding": 0}
    entry = {"no_broadcast_optim_state": False, "shared_param_info": []}
    entries = [{"fsdp_path": str(path), "params": {"flat_param_0": flat}, **entry} for path in range(wrappers)]
    meta = {"param_metadata": [{"fsdp_path": "", "params": {}, **entry}, *entries], "buffer_names": []}
    for rank in range(ranks):
        weights = {f"{path}.flat_param_0": torch.rand(size) for path in range(wrappers)}
        saved = {"weights": weights, "optimizer": adam([size] * wrappers)}
        torch.save(saved | {"meta": meta} if with_metadata else saved, folder / f"shard{rank}.pt")


def fsdp_gathered(folder, wrappers, members):
    state = adam([(4, 2)] * wrappers * members)
    state |= {"param_id_map": {index: index // members for index in state["state"]}, "uncollected_local_ids": []}
    weights = whole_weights(wrappers, members, ("_fsdp_wrapped_module", "_fpw_module"))
    torch.save({"model": weights, "optimizer": state}, folder / "model.pt")


def oss_files(folder, wrappers, members, ranks):
    """Parameters of one size go to the ranks in turn."""
    torch.save({"model": whole_weights(wrappers, members)}, folder / "model.pt")
    for rank in range(ranks):
        torch.save(adam([(4, 2)] * len(range(rank, wrappers * members, ranks))), folder / f"optimizer{rank}.pt")


def indexed_safetensors(folder, files, members):
    weight_map = {}
    for file in range(files):
        name = f"model-{file + 1:05}-of-{files:05}.safetensors"
        tensors = {f"{file}.{member}.weight": torch.rand(4, 2) for member in range(members)}
        safetensors.torch.save_file(tensors, folder / name)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def dcp_folder(folder, parameters, ranks):
    """A model with Adam, under torch's own metadata. Each rank has a row of each tensor, and stores one for all."""
    names = [f"layers.{index}.weight" for index in range(parameters)]
    group = {**SETTINGS, "decoupled_weight_decay": False, "params": names}
    files, entries, places, paths = [bytearray() for _ in range(ranks)], {}, {}, {}

    def store(value, rank):
        stream = io.BytesIO()
        torch.save(value, stream)
        files[rank] += stream.getvalue()
        return f"__{rank}_0.distcp", len(files[rank]) - stream.tell(), stream.tell()

    def add_tensor(path, shape, corners, sizes, stored):
        name = ".".join(path)
        chunks = [ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)) for corner in corners]
        entries[name], paths[name] = TensorStorageMetadata(TensorProperties(), torch.Size(shape), chunks), path
        places.update({MetadataIndex(name, c.offsets, n): _StorageInfo(*stored[n]) for n, c in enumerate(chunks)})

    rows, step = [store(torch.rand(1, 2), rank) for rank in range(ranks)], store(torch.tensor(5.0), 0)
    for name in names:
        for path in (("model", name), *(("optimizer", "state", name, key) for key in MOMENTS)):
            add_tensor(path, (ranks, 2), [(rank, 0) for rank in range(ranks)], (1, 2), rows)
        add_tensor(("optimizer", "state", name, "step"), (), [()], (), [step])
    for key, value in group.items():
        name = f"optimizer.param_groups.0.{key}"
        entries[name], paths[name] = BytesStorageMetadata(), ("optimizer", "param_groups", 0, key)
        places[MetadataIndex(name)] = _StorageInfo(*store(value, 0))
    for rank, data in enumerate(files):
        (folder / f"__{rank}_0.distcp").write_bytes(data)
    with open(folder / ".metadata", "wb") as file:
        pickle.dump(Metadata(entries, paths, places), file)
