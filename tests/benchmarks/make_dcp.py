"""Write a dcp folder as `fully_shard` leaves it: each rank has some rows of each tensor of a transformer."""

import argparse
import gc
import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo


def shapes_of(layers, width):
    square = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    wide = {"gate": (4 * width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    block = square | wide | {"first_norm": (width,), "second_norm": (width,)}
    shapes = {"embed": (8 * width, width)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes | {"norm": (width,), "head": (8 * width, width)}


def write(folder, ranks, layers, width):
    folder.mkdir(exist_ok=True)
    index = metadata.Metadata({}, planner_data={}, storage_data={})
    for module, shape in shapes_of(layers, width).items():
        name = f"model.{module}.weight"
        index.planner_data[name] = ("model", f"{module}.weight")
        chunks = []
        for rank, rows in enumerate(torch.rand(shape).chunk(ranks)):
            corner, file_name = torch.Size([rank * len(rows), 0][: len(shape)]), f"__{rank}_0.distcp"
            with open(folder / file_name, "ab") as file:
                start = file.tell()
                torch.save(rows.clone(), file)
                place = _StorageInfo(file_name, start, file.tell() - start)
            chunks.append(metadata.ChunkStorageMetadata(corner, rows.shape))
            index.storage_data[metadata.MetadataIndex(name, corner, rank)] = place
        properties = metadata.TensorProperties(torch.float32)
        index.state_dict_metadata[name] = metadata.TensorStorageMetadata(properties, torch.Size(shape), chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--ranks", type=int, default=256)
    arguments = parser.parse_args()
    gc.disable()
    write(arguments.folder, arguments.ranks, layers=max(1, round(arguments.gib * 16) - 4), width=1024)
