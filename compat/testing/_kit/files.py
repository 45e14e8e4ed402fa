"""The files that the kit saves halfway through a run, unless the user passes `save`: one for each rank."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from compat.testing._kit.parts import loose_parameters
from compat.testing._snapshots.kinds import is_fsdp, is_sharded_optimizer, local_state


def save_parts(parts: dict[str, Any], folder: Path) -> None:
    """Write this rank's file, with each part's state as a script on fairscale would save it."""
    saved = {name: _state_to_save(part) for name, part in parts.items()}
    loose = [parameter.detach() for parameter in loose_parameters(parts)]
    metadata = {name: part.local_metadata_dict() for name, part in parts.items() if is_fsdp(part)}
    torch.save({"parts": saved, "outside_models": loose, "metadata": metadata}, _file_of(dist.get_rank(), folder))


def _state_to_save(part: Any) -> Any:
    if not is_sharded_optimizer(part):
        return local_state(part)
    for recipient in range(part.world_size):
        part.consolidate_state_dict(recipient)
        if recipient == part.rank:
            state = part.state_dict()  # now, because fairscale forgets it at the next consolidation
    return state


def load_parts(parts: dict[str, Any], folder: Path) -> None:
    """Restore the parts of a run on the shims from this rank's file."""
    content = saved_by(dist.get_rank(), folder)
    for parameter, value in zip(loose_parameters(parts), content["outside_models"], strict=True):
        parameter.detach().copy_(value)
    for name, part in parts.items():
        set_local_state(part, content["parts"][name])


def set_local_state(part: Any, state: Any) -> None:
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif is_fsdp(part):
        part.load_local_state_dict(state)
    else:
        part.load_state_dict(state)


def saved_by(rank: int, folder: Path) -> dict[str, Any]:
    """The content of the file that `save_parts` wrote on a rank. Early recordings have no "metadata" in it."""
    # A scheduler's state may hold any object. The file is from this test, or from its own recording.
    return torch.load(_file_of(rank, folder), map_location="cpu", weights_only=False)


def _file_of(rank: int, folder: Path) -> Path:
    return folder / f"rank{rank}.pt"
