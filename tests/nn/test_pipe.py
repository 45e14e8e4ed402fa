"""Pipe and its balancing, against real fairscale and against the plain Sequential."""

import contextlib
import copy
import importlib
import itertools
import random
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from compat.nn import Pipe
from compat.nn.pipe import is_checkpointing, is_recomputing
from compat.nn.pipe.balance import balance_by_size, balance_by_time, blockpartition, profile
from tests.nn.data_parallel.fsdp.harness import CLOSE, adam, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fairscale.nn.Pipe has been upstreamed")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, batch):
        return self.function(batch)


class OnFirst(nn.Sequential):
    """Hands the rest of a tuple on, as the layers of fairseq's pipeline model do with masks and tokens."""

    def forward(self, batch):
        return super().forward(batch[0]), *batch[1:]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(
            embed=OnFirst(nn.Embedding(9, 4), nn.Dropout(0.2)),
            mask=Call(lambda batch: (batch[0], batch[0] * 2, batch[1] > 0)),
            mix=OnFirst(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True)),
            drop=OnFirst(nn.Dropout(0.3), nn.Linear(4, 4), nn.BatchNorm1d(3, momentum=None)),
            join=Call(lambda batch: (batch[0] * batch[2][:, None, None] + batch[1], batch[2])),
        )
    )


def on_cpu(*members, **options):
    return Pipe(nn.Sequential(*members), [1] * len(members), devices=["cpu"] * len(members), **options)


def train(pipe, optimizer, steps):
    outputs = []
    for step in steps:
        torch.manual_seed(step)
        rows = 8 - step % 3  # 6 rows make only 3 of 4 micro-batches
        optimizer.zero_grad()
        outputs.append(pipe((torch.randint(9, (rows, 3)), torch.randn(rows))))
        outputs[-1][0].square().mean().backward()
        optimizer.step()
    return outputs, torch.rand(1), pipe.state_dict()


def beside_fairscale(check):
    """Call `check` with both classes. It runs in a process of its own, because fairscale's threads can hang an exit."""
    kinds = Pipe, importlib.import_module("fairscale.nn").Pipe
    on_ranks(lambda rank: check(kinds), 1)


@pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
def test_training_and_files_equal_fairscales(checkpoint):
    variants = itertools.product([1, 4], [False, True])
    beside_fairscale(lambda kinds: [check_parity(kinds, checkpoint, *variant) for variant in variants])


def check_parity(kinds, checkpoint, chunks, deferred):
    def build(kind):
        options = {"chunks": chunks, "checkpoint": checkpoint, "deferred_batch_norm": deferred}
        pipe = kind(layers(), [2, 1, 2], devices=["cpu"] * 4, **options)
        return pipe, adam(pipe.parameters())

    runs = [build(kind) for kind in kinds]
    torch.testing.assert_close(*(train(*run, range(2)) for run in runs), **CLOSE)
    assert list(runs[0][0].state_dict()) == list(runs[1][0].state_dict())

    swapped = [build(kind) for kind in reversed(kinds)]
    for new, old in zip(itertools.chain(*swapped), itertools.chain(*runs), strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    torch.testing.assert_close(*(train(*run, range(2, 5)) for run in swapped), **CLOSE)
    batch = torch.arange(9).view(3, 3), torch.ones(3)
    torch.testing.assert_close(*(pipe.eval()(batch) for pipe, _ in swapped), **CLOSE)


def test_partitions_on_accelerators_train_as_on_the_cpu(accelerators):
    def run(devices, dropout):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(dropout)) for _ in devices]
        pipe = Pipe(nn.Sequential(*blocks), [1] * 3, devices=devices, chunks=6, deferred_batch_norm=True)
        output = pipe(torch.randn(48, 4).to(pipe.devices[0]))
        output.square().mean().backward()
        assert [output.device, *(p[0][1].sum.device for p in pipe.partitions)] == [pipe.devices[-1], *pipe.devices]
        return [t.cpu() for t in (output, *pipe.buffers(), *(p.grad for p in pipe.parameters()))], torch.rand(1)

    def on_rank(rank, device):
        dropout = 0.3 if accelerators.are_simulated else 0.0  # a GPU draws other numbers than the CPU
        torch.testing.assert_close(run([1, "cpu", 0], dropout), run(["cpu"] * 3, dropout), **CLOSE)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        assert balance_by_size(2, model, torch.ones(2, 4)) == balance_by_time(2, model, torch.ones(2, 4), timeout=0)
        assert [device.index for device in Pipe(model, [1, 1]).devices] == [0, 1]

    accelerators.run(on_rank, 2)


def test_micro_batches_start_in_the_pipelines_order():
    runs = []

    def noting(stage):
        def run(x):
            runs.append((int(x.item()), stage, is_checkpointing(), is_recomputing()))
            return x.abs()

        return Call(run)

    pipe = on_cpu(noting("a"), noting("b"), chunks=3)
    output = pipe(torch.arange(3.0).requires_grad_())
    order = [(0, "a"), (1, "a"), (0, "b"), (2, "a"), (1, "b"), (2, "b")]
    assert runs == [(index, stage, index < 2, False) for index, stage in order]
    for _ in range(2):
        runs.clear()
        output.sum().backward(retain_graph=True)
        assert runs == [(index, stage, False, True) for index, stage in reversed(order) if index < 2]
    runs.clear()
    pipe.eval()(torch.arange(3.0).requires_grad_()).sum().backward()
    assert runs == [(index, stage, False, False) for index, stage in order]


@pytest.mark.parametrize(("checkpoint", "kept"), [("always", 0), ("except_last", 1), ("never", 3)])
def test_checkpointing_drops_activations(checkpoint, kept):
    inner = []

    def run(x):
        hidden = x + 1
        inner.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    output = on_cpu(Call(run), chunks=3, checkpoint=checkpoint)(torch.ones(3, requires_grad=True))
    assert output.requires_grad and sum(storage() is not None for storage in inner) == kept


def test_autocast_ties_copies_and_autograd_grad_work_as_without_a_pipe():
    plain = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    plain[1].weight = plain[0].weight
    pipe, x = copy.deepcopy(on_cpu(*plain, checkpoint="always")), torch.randn(4, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        outputs = {model: model(x) for model in (pipe, plain)}
    results = [(y, torch.autograd.grad(y.sum(), list(model.parameters()))) for model, y in outputs.items()]
    torch.testing.assert_close(*results, **CLOSE)


def test_it_is_indexed_like_the_sequential():
    plain = layers()
    pipe = Pipe(plain, iter([2, 3]), devices=itertools.repeat("cpu"), chunks=2.0)
    assert (len(pipe), list(pipe), pipe[2], pipe[-4]) == (5, list(plain), plain.mix, plain.mask)
    assert (pipe.balance, pipe.devices, pipe.chunks) == ([2, 3], [torch.device("cpu")] * 2, 2)
    assert pipe.to(torch.float64).partitions[1].mix[0].weight.dtype == torch.float64
    assert Pipe(nn.Sequential(), [])((x := torch.ones(1),)) == (x,)


def tied():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].bias = model[0].bias
    return model


def pair(kind, balance=(1, 1), second=None, **options):
    model = nn.Sequential(nn.Linear(1, 1), second or nn.Linear(1, 1))
    return kind(model, balance, **{"devices": ["cpu"] * 2, **options})


MISUSE = {
    "no balance": (ValueError, lambda kind: pair(kind, None)),
    "too many layers": (ValueError, lambda kind: pair(kind, [2, 1])),
    "an empty partition": (ValueError, lambda kind: pair(kind, [2, 0])),
    "no chunks": (ValueError, lambda kind: pair(kind, chunks=0)),
    "another mode": (ValueError, lambda kind: pair(kind, checkpoint=True)),
    "few devices": (IndexError, lambda kind: pair(kind, devices=["cpu"])),
    "no Sequential": (TypeError, lambda kind: kind(nn.Linear(1, 1), [1])),
    "a layer twice": (ValueError, lambda kind: kind(nn.Sequential(*[nn.ReLU()] * 2), [2], devices=["cpu"])),
    "a tie across devices": (ValueError, lambda kind: kind(tied(), [1, 1], devices=["cpu", "cpu:1"])),
    "past the end": (IndexError, lambda kind: pair(kind)[2]),
    "cpu": (TypeError, lambda kind: pair(kind).cpu()),
    "cuda": (TypeError, lambda kind: pair(kind).cuda()),
    "to a device": (TypeError, lambda kind: pair(kind).to("cpu")),
    "to a keyword": (TypeError, lambda kind: pair(kind).to(device="cpu")),
    "to a tensor": (TypeError, lambda kind: pair(kind).to(torch.ones(1))),
    "a number goes in": (TypeError, lambda kind: pair(kind)((torch.ones(1), 2))),
    "text comes out": (TypeError, lambda kind: pair(kind, second=Call(str))(torch.ones(1))),
    "in place": (
        RuntimeError,
        lambda kind: pair(kind, second=nn.ReLU(True), chunks=2)(torch.ones(2, 1)).sum().backward(),
    ),
}


def test_misuse_raises_what_fairscale_raises():
    def check(kinds):
        for kind, (name, (error, misuse)) in itertools.product(kinds, MISUSE.items()):
            with contextlib.suppress(error):
                misuse(kind)
                pytest.fail(f"{kind} accepts: {name}")

    beside_fairscale(check)


def test_a_mask_may_come_ahead_of_a_tensor_with_a_gradient():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    pipe = on_cpu(Call(lambda x: (x > 0, x * x)), Call(lambda pair: pair[0] * pair[1]), checkpoint="always")
    pipe(x).sum().backward()
    assert x.grad.tolist() == [0, 4]


def test_what_fairscale_gets_wrong_in_silence_is_refused():
    with pytest.raises(ValueError, match=r"\[4, 1\] rows"):
        on_cpu(nn.Identity(), chunks=2)((torch.ones(4), torch.ones(1)))
    pipe = on_cpu(nn.Sequential(Call(lambda x: x.div_(255)), nn.Linear(1, 1)), checkpoint="always")
    with pytest.raises(RuntimeError, match="cannot recompute partition 0, because its input was changed in place"):
        pipe(torch.ones(1)).backward()


def test_a_deferred_batch_norm_keeps_the_mode_and_counts_float16_without_overflow():
    pipe = on_cpu(nn.BatchNorm1d(1, momentum=1.0).eval(), chunks=2, deferred_batch_norm=True)
    assert not pipe[0].training
    pipe.train()(torch.tensor([[300.0], [500.0]] * 2, dtype=torch.float16))
    assert (pipe[0].running_mean, pipe[0].running_var) == (400, 100**2)


def test_costs_are_cut_where_fairscale_cuts_them():
    theirs = importlib.import_module("fairscale.nn.pipe.balance.blockpartition")
    draw = random.Random(0)
    for _ in range(500):
        costs = draw.sample(range(30), draw.randint(1, 14))  # with several lowest costs, fairscale may never finish
        count = draw.randint(1, len(costs))
        expected = theirs.solve(costs, count)
        assert blockpartition.solve(costs, count) == expected or not all(expected)  # no Pipe takes an empty partition


def test_no_partition_is_empty():
    draw = random.Random(0)
    for _ in range(500):
        costs = [draw.choice([0, 0, 1, 7]) for _ in range(draw.randint(1, 14))]
        count = draw.randint(1, len(costs))
        blocks = blockpartition.solve(costs, count)
        assert all(blocks) and len(blocks) == count and list(itertools.chain(*blocks)) == costs
    for count in (0, 3):
        with pytest.raises(ValueError, match="between 1 and the 2 layers"):
            blockpartition.solve([1, 2], count)


def test_balance_by_time_leaves_the_model_alone(monkeypatch):
    clock = [0]
    monkeypatch.setattr(profile.time, "perf_counter_ns", lambda: clock[0])

    def lasting(nanoseconds):
        def run(x):
            clock[0] += nanoseconds
            return x

        return Call(run)

    model = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(inplace=True), *map(lasting, (1, 1, 5, 5, 5))).eval()
    before = copy.deepcopy(model.state_dict())
    assert balance_by_time(2, model, torch.randn(3, 2), timeout=0, device="cpu") == [5, 2]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model[0].training and model[0].weight.grad is None
    model(torch.randn(3, 2)).sum().backward()
    with pytest.raises(ValueError, match="already has gradient"):
        balance_by_time(2, model, torch.randn(3, 2))


def test_balance_by_size_counts_activations_and_parameters():
    model = nn.Sequential(
        nn.Linear(10, 10),  # 110 parameters, and its output
        Call(lambda x: (x + 1).sin()),  # a saved tensor too
        Call(lambda x: x + torch.ones_like(x, requires_grad=True)),  # a leaf too
        nn.Flatten(),  # a view of its input
    )
    micro_batch = 2 * 10 * 4
    sizes = profile.profile_sizes(model, torch.ones(8, 10), 4, 3.0, torch.device("cpu"))
    assert sizes == [3 * 110 * 4 + micro_batch, 2 * micro_batch, 2 * micro_batch, 0]
    model = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3)), *(Call(lambda x: (x + 1).sin()) for _ in range(3)))
    assert balance_by_size(2, model, torch.ones(8, 10), param_scale=0) == [4, 2]
    assert balance_by_size(2, model, torch.ones(8, 10), param_scale=100) == [2, 4]
