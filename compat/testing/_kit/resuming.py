"""Resume the native parts from the files that `save_parts` wrote on fairscale, with `compat.checkpoint.load`.

Those files hold all parts of a run, and `load` takes one model and one optimizer. So each such pair is copied into
files of its own, with its shards and its optimizer state as fairscale saved them.
"""

import glob
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from compat._torch.state_dicts import module_records, with_module_records
from compat.checkpoint import load
from compat.checkpoint.layouts.names import join
from compat.testing._comparison.names import Renaming
from compat.testing._kit import files
from compat.testing._kit.parts import loose_parameters
from compat.testing._snapshots.format import Moment
from compat.testing._snapshots.kinds import parameters_of


class Resumption:
    """One rank's loading of the native parts from `folder`.

    `start` is the first moment of fairscale's run, and `renamings` leads to the native names of each model.
    """

    def __init__(self, parts: dict[str, Any], folder: Path, start: Moment, renamings: dict[str, Renaming]) -> None:
        self._parts, self._start, self._renamings = parts, start, renamings
        self._saved = [files.saved_by(rank, folder) for rank in range(len(start))]

    def load(self, trains: dict[str, list[str]]) -> None:
        """Load all parts. `trains` names the models of each optimizer."""
        trained: set[str] = set()
        for optimizer, models in trains.items():
            self._load_together(models, optimizer)
            trained.update(models)
        for name, part in self._parts.items():
            if isinstance(part, nn.Module):
                if name not in trained and part.state_dict():
                    self._load_together([name], None)
            elif not isinstance(part, Optimizer):
                files.set_local_state(part, self._saved[dist.get_rank()]["parts"][name])

    def _load_together(self, models: list[str], optimizer: str | None) -> None:
        """Copy the state of some models, and of their one optimizer, into files of their own, and load from those."""
        live = None if optimizer is None else self._parts[optimizer]
        trained = set() if live is None else set(parameters_of(live))
        loose = {
            str(number): tensor for number, tensor in enumerate(loose_parameters(self._parts)) if tensor in trained
        }
        if len(models) == 1 and not loose:
            target, prefixes = self._parts[models[0]], {models[0]: ""}
        else:
            target = nn.ModuleList([*(self._parts[model] for model in models), nn.ParameterDict(loose)])
            prefixes = {model: str(number) for number, model in enumerate(models)}
        options: dict[str, Any] = {"key": "model", "tensor_parallel": self._plan(prefixes)}
        with tempfile.TemporaryDirectory(prefix="fairscale-files-") as scratch:
            for file, rank in self._ranks_by_file(models).items():
                saved = self._saved[rank]
                content = self._model_content(saved, prefixes)
                content["model"].update({f"{len(models)}.{key}": saved["outside_models"][int(key)] for key in loose})
                if optimizer is not None:
                    content["optimizer"] = saved["parts"][optimizer]
                torch.save(content, Path(scratch, file))
            load(scratch, target, live, **options)

    def _model_content(self, saved: dict[str, Any], prefixes: dict[str, str]) -> dict[str, Any]:
        """One rank's state dict and shard metadata, as if the models were children of one module."""
        state: dict[str, Any] = {}
        records: dict[str, Any] = {"": {}}  # their paths show the wrapping
        metadata: dict[str, list[Any]] = {"param_metadata": [], "buffer_names": []}
        for model, prefix in prefixes.items():
            model_state = saved["parts"][model]
            state.update({join(prefix, self._renamings[model](key)): value for key, value in model_state.items()})
            records.update({join(prefix, path): record for path, record in module_records(model_state).items()})
            if described := saved.get("metadata", {}).get(model):
                metadata["buffer_names"] += [join(prefix, name) for name in described["buffer_names"]]
                for wrapper in described["param_metadata"]:
                    metadata["param_metadata"].append({**wrapper, "fsdp_path": join(prefix, wrapper["fsdp_path"])})
        state = with_module_records(state, records)
        return {"model": state, "metadata": metadata} if metadata["param_metadata"] else {"model": state}

    def _ranks_by_file(self, models: list[str]) -> dict[str, int]:
        """The ranks whose files make up one copy of the models, by file names that tell `load` their places."""
        if "layouts" not in self._start[0]:
            return {f"shard{rank}.pt": rank for rank in range(len(self._start))}
        split_groups = self._groups(models, 0, "split")
        ranks = {}
        for part, first in enumerate(split_groups[0] if split_groups else [0]):
            holders = max(self._groups(models, first, "sharded"), key=len, default=[first])
            for shard, rank in enumerate(holders):
                ranks[f"model_part-{part}-shard{shard}.pt" if split_groups else f"shard{shard}.pt"] = rank
        return ranks

    def _plan(self, prefixes: dict[str, str]) -> dict[str, Any] | None:
        """The plan that merges the model-parallel parts, if there are any."""
        plan: dict[str, Any] = {}
        for model, layout in self._start[0].get("layouts", {}).items():
            if model in prefixes:
                for name, split in layout["split"].items():
                    pattern = glob.escape(join(prefixes[model], self._renamings[model](name)))
                    plan[pattern] = {"dim": split["dim"], "blocks": split["blocks"]}
        return {**plan, "*": "replicated"} if plan else None

    def _groups(self, models: list[str], rank: int, cut: str) -> list[list[int]]:
        """For each of a rank's tensors that is "split" or "sharded", the ranks that hold it."""
        groups = []
        for model in models:
            groups += [tensor["ranks"] for tensor in self._start[rank]["layouts"][model][cut].values()]
        return groups
