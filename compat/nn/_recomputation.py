"""Activation checkpointing whose second run finds the module as the first run found it.

`checkpoint_wrapper`, Pipe and the model-parallel `checkpoint` all run on this. torch's non-reentrant checkpointing
needs both runs to save the same activations, but rewinds only the generators of the devices that its arguments show.
Between the runs, a script may freeze or unfreeze parameters, and the first run may update buffers. `_rewinding.py`
undoes the script's other changes: to modes, to attributes, and to the containers among the arguments.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from compat._collectives import CPU, current_accelerator
from compat._torch.autograd import stop_profiling_torchscript
from compat._torch.modules import all_modules, is_batch_norm, own_buffers, own_parameters
from compat._torch.tensors import write_count
from compat.nn._bits import as_bits
from compat.nn._rewinding import ABSENT, ArgumentContents, LayerSettings, look_up, replace_for_now

Context = Callable[[], contextlib.AbstractContextManager[object]]

# For each module, the modes in which a run has written to no buffer through `.data`.
_modes_without_hidden_writes: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()


class _ThisThread(threading.local):
    is_in_second_run = False


_this_thread = _ThisThread()


def is_in_second_run() -> bool:
    """Whether any kind of checkpointing is recomputing. A checkpointed module inside it then runs once more."""
    return _this_thread.is_in_second_run


@contextlib.contextmanager
def _marked_as_second() -> Iterator[None]:
    before, _this_thread.is_in_second_run = _this_thread.is_in_second_run, True
    try:
        yield
    finally:
        _this_thread.is_in_second_run = before


def run_recomputable(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    module: nn.Module | None,
    *,
    first_run: Context = contextlib.nullcontext,
    second_run: Context,
    rewinds_generators: bool = True,
) -> Any:
    """Call `function(*inputs)`, which runs `module`, and call it again when a backward pass needs its activations.

    The two contexts go around the two runs. Batch norms are left to the caller, who decides how often they count.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    stop_profiling_torchscript()
    record, contents = _FirstRun(module), ArgumentContents(inputs)
    count, has_run = len(inputs), False

    def run(*values: Any) -> Any:
        nonlocal has_run
        if has_run:
            with contents.rewound(), record.rewound(), _marked_as_second(), second_run():
                return function(*values[:count])
        has_run = True
        with record.noting_updates(), first_run():
            return function(*values[:count])

    # An empty tensor makes torch rewind a device's generator, and repeat its autocast, wherever the real inputs are.
    anchors = [torch.empty(0, device=device) for device in _accelerators_in_use(record.parameters)]
    # The second run is whole: code may follow the last activation, and TorchScript turns an early stop into an error.
    with set_checkpoint_early_stop(False):
        return checkpoint(run, *inputs, *anchors, use_reentrant=False, preserve_rng_state=rewinds_generators)


class _NamedValue(NamedTuple):
    """A value under a name, in a layer's attributes or in its buffers."""

    table: dict[str, Any]
    name: str
    value: Any


class _FirstRun:
    """What the first run found in a module, as far as the second might find it otherwise."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._layers = [] if module is None else all_modules(module)
        self._settings = LayerSettings(self._layers)
        self.parameters: dict[torch.Tensor, bool] = {}  # whether each was trainable
        self._attributes_with_gradients: list[_NamedValue] = []  # such as the views of a flat parameter
        self._updated_buffers: list[_NamedValue] = []  # with their earlier values
        self._updated_attributes: list[_NamedValue] = []
        for layer in self._layers:
            for parameter in own_parameters(layer).values():
                if parameter is not None:
                    self.parameters[parameter] = parameter.requires_grad
            attributes = vars(layer)
            for name, value in attributes.items():
                if type(value) is torch.Tensor:
                    self._attributes_with_gradients.append(_NamedValue(attributes, name, value.requires_grad))

    @contextlib.contextmanager
    def noting_updates(self) -> Iterator[None]:
        """Keep the earlier values of the buffers that the run changes."""
        buffers = []
        for layer in self._layers:
            if not is_batch_norm(layer):
                table = own_buffers(layer)
                buffers += [_WatchedBuffer(table, name, buffer) for name, buffer in table.items()]
        if not buffers or self._module is None:
            yield
            self._settings.forget_assigned()
            return
        built = [layer for layer in self._layers if not isinstance(layer, LazyModuleMixin)]  # others are built but once
        attributes = [(vars(layer), dict(vars(layer))) for layer in built]
        yield
        self._settings.forget_assigned()
        self._updated_buffers = [buffer.earlier() for buffer in _changed(buffers, self._module)]
        if self._updated_buffers:  # attributes may describe a buffer, as the length of a cache does
            for now, before in attributes:
                for name in now.keys() | before.keys():
                    if now.get(name, ABSENT) is not before.get(name, ABSENT):
                        self._updated_attributes.append(_NamedValue(now, name, before.get(name, ABSENT)))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A context in which the module is as it was. What the first run updated is not updated again."""
        with self._settings.rewound(), contextlib.ExitStack() as stack:
            for parameter, was_trainable in self.parameters.items():
                if parameter.requires_grad != was_trainable and parameter.is_leaf:
                    stack.callback(parameter.requires_grad_, not was_trainable)
                    parameter.requires_grad_(was_trainable)
            for table, name, had_gradient in self._attributes_with_gradients:
                value = table.get(name)
                if type(value) is torch.Tensor and value.is_floating_point() and value.requires_grad != had_gradient:
                    replace_for_now(stack, table, name, value.detach().requires_grad_(had_gradient))
            for table, name, value in self._updated_attributes:
                replace_for_now(stack, table, name, value)
            for table, name, value in self._updated_buffers:
                replace_for_now(stack, table, name, value.clone() if _is_plain(value) else value)
            yield


class _WatchedBuffer:
    """A buffer, and a copy of it from before a run."""

    def __init__(self, table: dict[str, Any], name: str, buffer: Any) -> None:
        self._table, self._name, self._buffer = table, name, buffer
        self._copy = self._buffer.clone() if _is_plain(self._buffer) else None
        self._writes = 0 if self._copy is None else write_count(self._buffer)

    @property
    def is_on_cpu(self) -> bool:
        return self._copy is not None and self._copy.is_cpu

    def was_replaced_or_written(self) -> bool:
        if look_up(self._table, self._name) is not self._buffer:
            return True
        return self._copy is not None and write_count(self._buffer) != self._writes

    def has_other_values(self) -> bool:
        if self._copy is None:
            return False
        is_alike = (self._buffer.dtype, self._buffer.device) == (self._copy.dtype, self._copy.device)
        return not (is_alike and torch.equal(as_bits(self._buffer), as_bits(self._copy)))

    def earlier(self) -> _NamedValue:
        """The buffer as it was. A cast or a move stays, because FullyShardedDataParallel makes it only once."""
        if self._copy is None:
            return _NamedValue(self._table, self._name, self._buffer)
        now = look_up(self._table, self._name)
        return _NamedValue(self._table, self._name, self._copy.to(now) if _is_plain(now) else self._copy)


def _changed(buffers: list[_WatchedBuffer], module: nn.Module) -> list[_WatchedBuffer]:
    """The buffers that a run has changed.

    Only values show a write through `.data`, and comparing them makes the host wait for an accelerator. So there they
    are compared only until a run in this mode has made no such write.
    """
    trusted_modes = _modes_without_hidden_writes.setdefault(module, set())
    changed, has_hidden_write = [], False
    for buffer in buffers:
        if buffer.was_replaced_or_written():
            changed.append(buffer)
        elif (buffer.is_on_cpu or module.training not in trusted_modes) and buffer.has_other_values():
            changed.append(buffer)
            has_hidden_write = True
    if not has_hidden_write:
        trusted_modes.add(module.training)
    return changed


def _is_plain(value: Any) -> bool:
    """Whether this is an ordinary dense tensor, which can be copied and compared."""
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _accelerators_in_use(parameters: dict[torch.Tensor, bool]) -> set[torch.device]:
    """The current accelerator and those of the parameters. This starts none that the program has not."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
        return set()
    return {current_accelerator(), *(parameter.device for parameter in parameters)} - {CPU, torch.device("meta")}
