"""The simulation refuses and delays what it claims to. Otherwise the tests that run on it would show nothing."""

import pytest
import torch
import torch.distributed as dist

from tests.accelerator.harness import Accelerators


def has_arrived(copy):
    return not copy.isnan().any()


def devices_do_not_mix(rank, device):
    values = torch.ones(2, device=device)
    (values.requires_grad_() * torch.tensor(3.0)).sum().backward()
    assert values.grad.tolist() == [3, 3]
    for other in (torch.ones(2), torch.ones(2, device=torch.device(device.type, 5))):
        with pytest.raises(RuntimeError, match="same device"):
            values + other
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        values + 1


def collectives_are_strict_and_late(rank, device):
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=torch.device(device.type, 5)))
    values = torch.ones(1, device=device)
    work = dist.all_reduce(values, async_op=True)
    assert values.item() == 1
    work.wait()
    assert values.item() == 2


def a_download_waits_for_its_own_stream(rank, device):
    values, side = torch.ones(2, device=device), torch.Stream()
    with side:
        copy = values.to("cpu", non_blocking=True)
    (values + 1).cpu()
    torch.accelerator.current_stream().synchronize()
    torch.accelerator.synchronize(5)
    assert not has_arrived(copy)
    torch.accelerator.current_stream().wait_stream(side)
    values.add_(1)
    assert not has_arrived(copy)
    torch.accelerator.current_stream().synchronize()
    assert copy.tolist() == [1, 1]


def an_event_covers_the_copies_before_it(rank, device):
    values = torch.ones(2, device=device)
    before = values.to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    after = values.to("cpu", non_blocking=True)
    event.synchronize()
    assert has_arrived(before) and not has_arrived(after)
    torch.accelerator.synchronize()
    assert has_arrived(after)


def an_upload_reads_pinned_memory_late(rank, device):
    source = torch.ones(2).pin_memory()
    copy = source.to(device, non_blocking=True)
    source.zero_()
    assert copy.tolist() == [0, 0]


def test_the_simulation_is_as_strict_as_it_says():
    def check(rank, device):
        devices_do_not_mix(rank, device)
        collectives_are_strict_and_late(rank, device)
        a_download_waits_for_its_own_stream(rank, device)
        an_event_covers_the_copies_before_it(rank, device)
        an_upload_reads_pinned_memory_late(rank, device)

    torch.ones(1, requires_grad=True).backward()  # as other tests do, which must not spoil the ranks
    Accelerators(are_simulated=True).run(check)
