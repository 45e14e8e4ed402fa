"""An accelerator "sim" in the host's memory, and a backend "simccl". They give real values, and make CUDA's demands.

- An operator refuses tensors of different devices, and freed storage. Fresh memory reads as NaN.
- A collective takes only tensors on the rank's own device, and its result arrives when it is waited for.
- A non-blocking copy to the CPU arrives when its own stream is synchronised. One from pinned memory reads that memory
  when the device next runs anything.

Kernels run at once, so a race between two streams of a device stays hidden. There are no convolutions, sparse tensors
or autocast, and random numbers come from the CPU's generator.
"""

import contextlib
import importlib.util
import os
import types

import torch
import torch.distributed as dist

from tests.accelerator import build

DEVICE_TYPE = "sim"
BACKEND = "simccl"


def install():
    """Make it this process's accelerator, for good. Call this before the process's first backward pass."""
    spec = importlib.util.spec_from_file_location(build.NAME, build.built_extension())
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)

    torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
    torch._register_device_module(DEVICE_TYPE, _device_module(extension))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    def backend(store, rank, size, timeout):
        return extension.backend(dist.ProcessGroupGloo(store, rank, size, timeout), int(os.environ["LOCAL_RANK"]))

    dist.Backend.register_backend(BACKEND, backend, devices=[DEVICE_TYPE])


def _device_module(extension):
    """What `torch.cuda` is for CUDA."""
    module = types.ModuleType(f"torch.{DEVICE_TYPE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _lazy_init=lambda: None,  # until torch has called this, it may skip `synchronize`
        _is_in_bad_fork=lambda: False,
        device_count=lambda: extension.DEVICE_COUNT,
        current_device=extension.current_device,
        set_device=lambda device: extension.select_device(_index(device)),
        device=lambda device: torch.accelerator.device_index(_index(device)),
        synchronize=torch.accelerator.synchronize,
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        stream=_on_stream,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda *device: torch.get_rng_state(),
        set_rng_state=lambda state, *device: torch.set_rng_state(state),
        pair_communicators=extension.pair_communicators,
        _library=_library_that_moves_parameters(),  # its registrations last as long as it does
    )
    return module


def _index(device):
    return device if isinstance(device, int) else torch.device(device).index


@contextlib.contextmanager
def _on_stream(stream):
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        before = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def _library_that_moves_parameters():
    """`parameter.data = ...` may cross between the CPU and CUDA, which is how `.to()` keeps a model's parameters."""

    def takes_data_of(one, other):
        return not any(tensor.is_meta or hasattr(tensor, "placements") for tensor in (one, other))

    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", takes_data_of, key)
    return library
