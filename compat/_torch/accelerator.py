"""How torch finds the machine's accelerator."""

import functools

import torch


def hide_accelerator() -> None:
    """Make this process answer as a machine without one does. A tensor can still be sent there by name."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return
    torch.get_device_module(accelerator).is_available = lambda: False
    torch.backends.mps.is_available = functools.cache(lambda: False)  # torch's compiler unwraps it when it is imported
    torch._C._accelerator_getAccelerator = lambda: None  # type: ignore[assignment, return-value]
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
