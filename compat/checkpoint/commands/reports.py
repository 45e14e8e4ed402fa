"""What `convert`, `inspect` and `verify` return. `--json` prints these."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, step_of
from compat.checkpoint.layouts.algorithms import algorithm_of


@dataclass(kw_only=True)
class Summary:
    """A source, as all three commands describe it."""

    kind: str
    framework: str | None
    ranks: int
    parts: int
    files: list[str]
    ignored_files: list[str]
    partial: bool  # the files show that the model has more
    tensors: int
    tensors_from_base: int | None
    parameters: int  # elements; tied ones count once, and known buffers not at all
    dtypes: dict[str, int]  # the number of tensors of each
    ties: dict[str, str]
    optimizer: dict[str, Any] | None
    extra: list[str]
    has_checksums: bool
    notices: list[str]
    assumed: list[str]  # the choices that change tensors, and that the files cannot confirm
    not_kept: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(kw_only=True)
class Report(Summary):
    """What `convert` returns."""

    destination: str
    format: str
    bare: bool = False
    bytes_written: int
    verified: bool = True


@dataclass(kw_only=True)
class Description(Summary):
    """What `inspect` returns."""

    needs_conversion: bool
    next_step: str
    weights: dict[str, dict[str, Any]]


@dataclass(kw_only=True)
class Verdict(Summary):
    """What `verify` returns. It is true if nothing differs."""

    destination: str
    differences: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of a `Summary`."""
    origin, weights = checkpoint.origin, checkpoint.weights
    counted = [
        tensor for name, tensor in weights.items() if name not in checkpoint.ties and name not in checkpoint.buffers
    ]
    has_checksums = origin.container.has_checksums and all(storage.crc is not None for storage in origin.storages)
    return {
        "kind": origin.kind,
        "framework": origin.trainer,
        "ranks": origin.ranks,
        "parts": origin.parts,
        "files": list(map(str, origin.files)),
        "ignored_files": list(map(str, origin.ignored)),
        "partial": checkpoint.findings.is_partial,
        "tensors": len(weights),
        "tensors_from_base": origin.from_base,
        "parameters": sum(tensor.numel for tensor in counted),
        "dtypes": dict(Counter(tensor.dtype.name for tensor in weights.values()).most_common()),
        "ties": dict(checkpoint.ties),
        "optimizer": _optimizer(checkpoint),
        "extra": list(map(str, checkpoint.extra)),
        "has_checksums": has_checksums,
        "notices": list(checkpoint.findings.notices),
        "assumed": list(checkpoint.findings.assumed),
        "not_kept": list(checkpoint.findings.not_kept),
    }


def _optimizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return None
    step = next(filter(None, map(step_of, optimizer.entries)), None)
    return {
        "kind": str(checkpoint.origin.optimizer),
        "algorithm": algorithm_of(optimizer.groups[0].settings if optimizer.groups else {}).name,
        "groups": [group.size for group in optimizer.groups],
        "state": list(dict.fromkeys(str(key) for entry in optimizer.entries for key in entry)),
        "step": step if step is not None and 0 < step < float("inf") else None,
        "named": optimizer.names is not None,
    }
