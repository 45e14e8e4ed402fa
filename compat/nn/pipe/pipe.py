"""fairscale's Pipe: a Sequential in partitions on several devices, through which micro-batches follow each other."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from compat._collectives import sending_from
from compat._imports import mirror_fairscale
from compat._tables.arguments import check_arguments
from compat.nn.pipe import _batches
from compat.nn.pipe._batches import Batch
from compat.nn.pipe._partition import run_partition, skips_popped_by, take_skips
from compat.nn.pipe.batchnorm import DeferredBatchNorm
from compat.nn.pipe.checkpoint import run_checkpointed
from compat.nn.pipe.skip.skippable import verify_skippables
from compat.nn.pipe.skip.tracker import Skips

_Device = torch.device | int | str

_BALANCE_ADVICE = "The functions in compat.nn.pipe.balance, formerly fairscale.nn.pipe.balance, can choose one."


class Pipe(nn.Module):
    """Puts `balance[i]` consecutive layers on `devices[i]`, and runs each batch as `chunks` micro-batches.

    The input belongs on `devices[0]`, and the output is on `devices[-1]`. Both, and whatever passes between two
    partitions, are a tensor or a tuple of tensors. In training, `checkpoint` says which micro-batches drop their
    activations and recompute them: "always", "except_last" or "never".
    """

    def __init__(
        self,
        module: nn.Sequential,
        balance: Iterable[int] | None = None,
        *,
        devices: Iterable[_Device] | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
        **older_arguments: object,
    ) -> None:
        check_arguments("Pipe", **older_arguments)
        super().__init__()
        self.chunks, self.checkpoint = int(chunks), str(checkpoint)
        if balance is None:
            raise ValueError(f"balance is required: the number of layers in each partition. {_BALANCE_ADVICE}")
        if self.chunks <= 0:
            raise ValueError(f"number of chunks must be positive integer, not {chunks!r}")
        if self.checkpoint not in ("always", "except_last", "never"):
            raise ValueError(f"checkpoint is not one of 'always', 'except_last', or 'never': {checkpoint!r}")
        self.balance = list(balance)
        _check_layers(module, self.balance)
        verify_skippables(module)
        self.devices = _choose_devices(devices, len(self.balance))
        if deferred_batch_norm:
            DeferredBatchNorm.convert_deferred_batch_norm(module, self.chunks)
        layers = module.named_children()
        self.partitions = nn.ModuleList(
            nn.Sequential(OrderedDict(itertools.islice(layers, size))) for size in self.balance
        )
        _place(self.partitions, self.devices)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        for partition in self.partitions:
            assert isinstance(partition, nn.Sequential)
            yield from partition

    def cuda(self, device: _Device | None = None) -> NoReturn:
        _refuse_to_move()

    def cpu(self) -> NoReturn:
        _refuse_to_move()

    def to(self, *args: Any, **kwargs: Any) -> "Pipe":
        """Casts to a dtype. The partitions stay on their devices."""
        if kwargs.keys() & {"device", "tensor"} or (args and isinstance(args[0], _Device | torch.Tensor)):
            _refuse_to_move()
        return super().to(*args, **kwargs)

    def forward(self, input: Batch) -> Batch:
        whole = _batches.as_batch(input, "The input of a Pipe")
        if not self.partitions:
            return whole
        batches = _batches.split(whole, self.chunks)
        waiting_skips: list[Skips] = [{} for _ in batches]
        popped_names = list(map(skips_popped_by, self.partitions))
        for work in _schedule(len(batches), len(self.partitions)):
            # A copy waits for all that its source has been given. So the copies of a round go ahead of its layers,
            # and then the devices work side by side while this thread only hands out the work.
            arriving: dict[int, Skips] = {}
            for index, stage in work:
                arriving[index] = take_skips(waiting_skips[index], popped_names[stage], self.devices[stage])
                if stage > 0:
                    batches[index] = _batches.moved(batches[index], self.devices[stage])
            for index, stage in work:
                recompute = self._is_recomputed(index)
                batches[index], stashed = self._run(stage, batches[index], arriving.pop(index), recompute=recompute)
                waiting_skips[index].update(stashed)
        return _batches.join(batches)

    def _is_recomputed(self, index: int) -> bool:
        if not (self.partitions[0].training and torch.is_grad_enabled()):
            return False
        return self.checkpoint == "always" or (self.checkpoint == "except_last" and index < self.chunks - 1)

    def _run(self, stage: int, batch: Batch, skips: Skips, *, recompute: bool) -> tuple[Batch, Skips]:
        partition, device, name = self.partitions[stage], self.devices[stage], f"partition {stage}"
        with sending_from(device):
            if recompute:
                return run_checkpointed(partition, batch, skips, device, name)
            return run_partition(partition, batch, skips, name)


def _schedule(batches: int, stages: int) -> Iterator[list[tuple[int, int]]]:
    """For each round, the pairs of a micro-batch and a partition that can run at the same time."""
    for turn in range(batches + stages - 1):
        yield [(turn - stage, stage) for stage in range(stages) if 0 <= turn - stage < batches]


def _check_layers(module: nn.Module, balance: list[int]) -> None:
    """Raise unless the module is a Sequential of distinct layers that the balance divides."""
    if not isinstance(module, nn.Sequential):
        raise TypeError(f"module must be nn.Sequential to be partitioned, not {type(module).__name__}")
    if len(list(module.children())) != len(module):
        raise ValueError("module with duplicate children is not supported. Give each use of a layer its own wrapper.")
    if sum(balance) != len(module) or any(size <= 0 for size in balance):
        raise ValueError(
            f"balance must be positive numbers that add up to the module's {len(module)} layers, not {balance}. "
            f"{_BALANCE_ADVICE}"
        )


def _choose_devices(given: Iterable[_Device] | None, count: int) -> list[torch.device]:
    """The first `count` of the given devices, or of the machine's accelerators."""
    available = range(torch.accelerator.device_count()) if given is None else given
    devices = [torch.device(device) for device in itertools.islice(available, count)]
    if len(devices) < count:
        raise IndexError(
            f"too few devices to hold given partitions: {len(devices)} for {count}. "
            f"A device may be named several times, as in devices=['cpu'] * {count}."
        )
    return devices


def _place(partitions: nn.ModuleList, devices: list[torch.device]) -> None:
    """Move each partition to its device, unless that would break a tie."""
    homes: dict[torch.Tensor, torch.device] = {}
    for partition, device in zip(partitions, devices, strict=True):
        for name, parameter in partition.named_parameters():
            if homes.setdefault(parameter, device) != device:
                raise ValueError(
                    "module with duplicate parameters on distinct devices is not supported: "
                    f"{name} would be on {homes[parameter]} and on {device}."
                )
    for partition, device in zip(partitions, devices, strict=True):
        partition.to(device)


def _refuse_to_move() -> NoReturn:
    raise TypeError("denied to move parameters and buffers: a Pipe keeps its partitions on its `devices`.")


mirror_fairscale(__name__)
