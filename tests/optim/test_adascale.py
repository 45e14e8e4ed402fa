"""AdaScale against real fairscale, and against itself where fairscale is wrong."""

import contextlib
import copy
import gc
import importlib
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import compat.optim
from compat.checkpoint import CheckpointError, convert, load, save
from compat.nn import FullyShardedDataParallel, ShardedDataParallel
from compat.optim import OSS, AdaScale
from compat.testing import run_ranks

CLOSE = {"rtol": 0, "atol": 2e-6}
SETTINGS = {"lr": 0.05, "momentum": 0.9}


@pytest.fixture
def libraries():
    return compat.optim, importlib.import_module("fairscale.optim")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def groups(model):
    return [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters()), "lr": 0.02}]


def build(lib=compat.optim, passes=2, **options):
    model = network()
    return model, lib.AdaScale(SGD(groups(model), **SETTINGS), num_gradients_to_accumulate=passes, **options)


def accumulate(model, step, passes, *, scaled=True):
    torch.manual_seed(10 * step + (dist.get_rank() if dist.is_initialized() else 0))
    for index in range(passes):
        is_early = index < passes - 1 and hasattr(model, "no_sync")
        with model.no_sync() if is_early else contextlib.nullcontext():
            loss = (model(torch.randn(3, 4).to(next(model.parameters()).device)) - 0.5).square().mean()
            (loss / passes if scaled else loss).backward()


def train(model, optimizer, steps, passes=2, *, scaled=True, scheduler=None):
    gains = []
    for step in steps:
        optimizer.zero_grad()
        accumulate(model, step, passes, scaled=scaled)
        if not scaled:
            optimizer.scale_grad_by_num_grads_to_accum()
        gauge = optimizer if hasattr(optimizer, "gain") else optimizer.optim
        gains += [float(gauge.gain(index)) for index in (None, 0, -1)]
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return gains, [parameter.detach().cpu().clone() for parameter in model.parameters()]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 1.5}, {"smoothing": 0.7}, {"smoothing": 0.7, "debias_ewma": False}, {"is_scaled_loss": False}],
    ids=str,
)
def test_training_and_files_equal_fairscales(libraries, options):
    scaled = options.get("is_scaled_loss", True)
    runs = [build(lib, 3, **options) for lib in libraries]
    torch.testing.assert_close(*(train(*run, range(2), 3, scaled=scaled) for run in runs), **CLOSE)
    files = [through_a_file([part.state_dict() for part in run]) for run in runs]
    torch.testing.assert_close(*(file[1]["state"] for file in files), **CLOSE)

    expected = train(*runs[1], range(2, 6), 3, scaled=scaled)
    assert min(expected[0]) > 1.05
    for lib, file in zip(reversed(libraries), files, strict=True):
        run = build(lib, 3, **options)
        for part, state in zip(run, file, strict=True):
            part.load_state_dict(state)
        torch.testing.assert_close(train(*run, range(2, 6), 3, scaled=scaled), expected, **CLOSE)


@pytest.mark.parametrize("debias", [True, False])
def test_changes_during_training_and_the_wrapper_equal_fairscales(libraries, debias):
    def run(lib, wrapper):
        model = network()
        options = {"num_gradients_to_accumulate": 2, "debias_ewma": debias}
        if wrapper:
            optimizer = lib.AdaScaleWrapper(model[0].parameters(), **options, optim_cls=SGD, **SETTINGS)
        else:
            optimizer = lib.AdaScale(SGD(model[0].parameters(), **SETTINGS), **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        first = train(model, optimizer, range(2), scheduler=scheduler)
        model.zero_grad()
        optimizer.add_param_group({"params": model[2].parameters()})
        optimizer.set_scale(4.0)
        optimizer.set_num_gradients_to_accumulate(4)
        second = train(model, optimizer, range(2, 5), 4)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        return first, second, rates, optimizer.scale, optimizer.smoothing, optimizer.state["adascale"]

    for wrapper in (False, True):
        torch.testing.assert_close(*(run(lib, wrapper) for lib in libraries), **CLOSE)


def sharded_forms(lib, **options):
    return {
        "plain": lambda model: lib.AdaScale(SGD(groups(model), **SETTINGS), **options),
        "around OSS": lambda model: lib.AdaScale(lib.OSS(groups(model), SGD, **SETTINGS), **options),
        "builds OSS": lambda model: lib.AdaScaleWrapper(groups(model), optim_cls=lib.OSS, **SETTINGS, **options),
        "in OSS": lambda model: lib.OSS(model.parameters(), lib.AdaScaleWrapper, **SETTINGS, **options),
    }


def check_distributed_parity(passes):
    results = []
    for name in ("compat.optim", "fairscale.optim"):
        results.append({})
        for form, make in sharded_forms(importlib.import_module(name), num_gradients_to_accumulate=passes).items():
            model = network()
            results[-1][form] = train(DistributedDataParallel(model), make(model), range(3), passes)
    torch.testing.assert_close(*results, **CLOSE)
    assert max(results[1]["plain"][0]) > 1.05
    return results[1]["plain"]


def check_resuming_with_oss(expected):
    """fairscale cannot save or load AdaScale around OSS, so its side is a plain optimizer."""
    ours, theirs = (sharded_forms(importlib.import_module(name)) for name in ("compat.optim", "fairscale.optim"))
    sharded, plain = ours["around OSS"], theirs["plain"]
    for saver, loader in [(sharded, sharded), (sharded, plain), (plain, sharded)]:
        optimizer = saver(model := network())
        train(DistributedDataParallel(model), optimizer, range(2), 1)
        if saver is sharded:
            optimizer.consolidate_state_dict(-1)
        weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
        optimizer = loader(model := network())
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        gains, end = train(DistributedDataParallel(model), optimizer, [2], 1)
        torch.testing.assert_close((gains, end), (expected[0][-3:], expected[1]), **CLOSE)


def check_reloading_in_oss():
    """No file holds the ranks' own averages. A new optimizer starts them afresh, and a used one keeps its own."""

    def run(lib, is_new):
        make = sharded_forms(lib, num_gradients_to_accumulate=2)["in OSS"]
        optimizer = make(model := network())
        train(DistributedDataParallel(model), optimizer, range(3))
        state = through_a_file(optimizer.state_dict(all_ranks=True))
        if is_new:
            optimizer = make(model := copy.deepcopy(model))
        optimizer.load_state_dict(state)
        return train(DistributedDataParallel(model), optimizer, range(3, 5))

    for is_new in (False, True):
        with pytest.warns(UserWarning, match="'adascale' differs between ranks"):
            ours = run(compat.optim, is_new)
        torch.testing.assert_close(ours, run(importlib.import_module("fairscale.optim"), is_new), **CLOSE)


def check_load_and_save(expected, folder):
    fairscales = sharded_forms(importlib.import_module("fairscale.optim"))["plain"](model := network())
    train(DistributedDataParallel(model), fairscales, [0], 1)
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optim": fairscales.state_dict()}, folder / "old.pt")
        convert(folder / "old.pt", folder / "converted.pt")
    dist.barrier()
    forms = sharded_forms(compat.optim)
    for form, old, new in [
        ("plain", "old.pt", "a"),
        ("around OSS", "converted.pt", "b.pt"),
        ("builds OSS", "old.pt", "c"),
    ]:
        for step, source in enumerate([old, new], 1):
            optimizer = forms[form](model := network())
            extra = load(folder / source, model := DistributedDataParallel(model), optimizer)
            gains, end = train(model, optimizer, [step], 1)
            save(folder / new, model, optimizer, extra={} if form == "plain" else extra)
        torch.testing.assert_close((gains, end), (expected[0][-3:], expected[1]), **CLOSE)


def check_sharded_wrappers(expected):
    for shard_gradients in (False, True):
        optimizer = AdaScale(OSS(groups(model := network()), SGD, **SETTINGS), num_gradients_to_accumulate=2)
        model = ShardedDataParallel(model, optimizer, shard_gradients=shard_gradients)
        torch.testing.assert_close(train(model, optimizer, range(3)), expected, **CLOSE)
    alone, _ = dist.new_subgroups(1)
    for process_group in (None, (alone, dist.group.WORLD)):
        model = FullyShardedDataParallel(network(), process_group, flatten_parameters=False)
        optimizer = AdaScale(SGD(groups(model), **SETTINGS), num_gradients_to_accumulate=2)
        gains = train(model, optimizer, range(3))[0]
        torch.testing.assert_close((gains, list(model.state_dict().values())), expected, **CLOSE)


def test_on_two_ranks(libraries, tmp_path):
    def on_rank(rank):
        check_resuming_with_oss(expected := check_distributed_parity(passes=1))
        check_load_and_save(expected, tmp_path)
        check_reloading_in_oss()
        check_sharded_wrappers(check_distributed_parity(passes=2))

    run_ranks(on_rank, 2)


def test_on_accelerators(accelerators):
    def run(device):
        sharded = OSS(groups(model := network().to(device)), SGD, **SETTINGS)
        optimizer = AdaScale(sharded, num_gradients_to_accumulate=2)
        return train(ShardedDataParallel(model, sharded), optimizer, range(3))

    results = accelerators.run(lambda rank, device: run(device))
    torch.testing.assert_close(results, run_ranks(lambda rank: run("cpu"), 2), **CLOSE)


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_resumed_run_follows_its_scheduler(loads_first):
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, range(2), scheduler=scheduler)
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    expected = train(model, optimizer, range(2, 5), scheduler=scheduler)

    (model := network()).load_state_dict(weights)
    inner = SGD(groups(model), **SETTINGS)
    if loads_first:
        inner.load_state_dict(state)
    optimizer = AdaScale(inner, num_gradients_to_accumulate=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if not loads_first:
        optimizer.load_state_dict(state)
    torch.testing.assert_close(train(model, optimizer, range(2, 5), scheduler=scheduler), expected, rtol=0, atol=0)


def test_load_gives_averages_only_to_the_groups_that_they_are_of(tmp_path, caplog):
    model, optimizer = build()
    train(model, optimizer, range(2))
    save(tmp_path / "with.pt", model, optimizer)
    other = network()
    reordered = AdaScale(SGD(groups(other)[::-1], **SETTINGS), num_gradients_to_accumulate=2)
    with pytest.raises(CheckpointError, match="adascale has a value for each group"):
        load(tmp_path / "with.pt", other, reordered)
    with pytest.raises(CheckpointError, match="Give that entry another key"):
        save(tmp_path / "with.pt", model, optimizer, extra={"optimizer": "sgd"})

    save(tmp_path / "without.pt", other, SGD(groups(other), **SETTINGS))
    load(tmp_path / "without.pt", model, optimizer)
    assert optimizer.gain() == 1 and "no adascale, so that starts afresh" in caplog.text


def test_the_averages_are_not_taken_for_a_parameters_state(tmp_path):
    def on_rank(rank):
        optimizer = SGD((model := network()).parameters(), **SETTINGS)
        accumulate(model, 0, passes=1)
        optimizer.step()
        save(tmp_path / "plain.pt", model, optimizer)
        sharded = sharded_forms(compat.optim, num_gradients_to_accumulate=2)["in OSS"](other := network())
        load(tmp_path / "plain.pt", other, sharded)
        torch.testing.assert_close(sharded.optim.state[other[0].bias], optimizer.state[model[0].bias])

    run_ranks(on_rank, 1)


def test_only_what_reaches_the_gradients_counts():
    expected = train(*build(), range(3))
    model = network().requires_grad_(False)
    unused = {"params": [torch.ones(1, requires_grad=True), *groups(model)[0]["params"]]}
    optimizer = AdaScale(SGD([unused, groups(model)[1]], **SETTINGS), num_gradients_to_accumulate=2)
    model.requires_grad_(True)
    torch.autograd.grad(model(torch.ones(4)).sum(), list(model.parameters()))
    model.forward = lambda x: checkpoint(
        model[1:], checkpoint(model[0], x.requires_grad_(), use_reentrant=True), use_reentrant=True
    )
    torch.testing.assert_close(train(model, optimizer, range(3)), expected, rtol=0, atol=0)


def test_a_gradient_scaler_unscales_for_a_fused_optimizer_and_an_overflow_is_forgotten():
    model = nn.Linear(1, 1, bias=False)
    optimizer = AdaScale(SGD(model.parameters(), lr=0.5, fused=True), num_gradients_to_accumulate=2)
    scaler, start = torch.amp.GradScaler("cpu", init_scale=1024.0), model.weight.item()
    for value in (float("inf"), 1.0):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            scaler.scale(model(torch.tensor([value])) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.item() == pytest.approx(start - 0.5)


def test_sparse_gradients_give_the_gain_of_dense_ones():
    def gain(sparse):
        table = nn.Embedding(4, 2, sparse=sparse)
        optimizer = AdaScale(SGD(table.parameters()), num_gradients_to_accumulate=2)
        for tokens in ([0, 0, 1], [1, 2]):
            table(torch.tensor(tokens)).sum().backward()
        return optimizer.gain()

    assert gain(sparse=True) == gain(sparse=False) > 1


def test_misuse_raises_what_fairscale_raises(libraries):
    for lib in libraries:
        with pytest.raises(RuntimeError):
            build(lib, passes=1)
        for options in ({"passes": 0}, {"scale": 0.5}):
            with pytest.raises(AssertionError):
                build(lib, **options)
        model, optimizer = build(lib)
        with pytest.raises(AssertionError):
            optimizer.scale_grad_by_num_grads_to_accum()
        accumulate(model, 0, passes=1)
        early = {"step": (), "zero_grad": (), "state_dict": (), "load_state_dict": ({},), "add_param_group": ({},)}
        for method, arguments in {**early, "set_scale": (2,), "set_num_gradients_to_accumulate": (3,)}.items():
            with pytest.raises(AssertionError):
                getattr(optimizer, method)(*arguments)


def test_unhooking_frees_the_parameters():
    model, optimizer = build()
    train(model, optimizer, range(1))
    weight = weakref.ref(model[0].weight)
    optimizer.unhook()
    del model, optimizer
    gc.collect()
    assert weight() is None
