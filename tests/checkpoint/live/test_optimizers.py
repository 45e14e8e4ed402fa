"""Optimizer state and settings, whatever the optimizer and its groups."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

from compat.checkpoint import AmbiguousError, MismatchError, UnsupportedError, load, save
from compat.nn import FullyShardedDataParallel
from compat.optim import OSS
from compat.testing import run_ranks
from tests.checkpoint.live.harness import (
    adamw,
    assert_same,
    file_state,
    fsdp1,
    loss,
    net,
    plain_state,
    shard_fully,
    shim,
    target,
    train,
    trained,
)

ELEMENTWISE = {
    "Adadelta": optim.Adadelta,
    "Adagrad": lambda parameters: optim.Adagrad(parameters, initial_accumulator_value=0.1),
    "Adam": lambda parameters: optim.Adam(parameters, amsgrad=True),
    "Adamax": optim.Adamax,
    "ASGD": optim.ASGD,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": lambda parameters: optim.RMSprop(parameters, lr=1e-3, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.01, momentum=0.9, dampening=0.1),
    "plain SGD": lambda parameters: optim.SGD(parameters, lr=0.01),
}
OTHERS = {
    "Adafactor": optim.Adafactor,
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "fused AdamW": lambda parameters: optim.AdamW(parameters, fused=True),
}


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_every_optimizer_continues_to_the_bit(tmp_path, suffix):
    for name, make in (ELEMENTWISE | OTHERS).items():
        save(tmp_path / f"{name}{suffix}", *trained(2, make))
        model = net(1)
        optimizer = make(model.parameters())
        load(tmp_path / f"{name}{suffix}", model, optimizer)
        train(model, optimizer, [2])
        assert_same(plain_state(model, optimizer), plain_state(*trained(3, make)))


def test_optimizers_with_state_of_their_own_kind(tmp_path):
    def lbfgs(seed):
        model = net(seed)
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (value := loss(model, 0)).backward()
            return value

        return model, optimizer, lambda: optimizer.step(closure)

    def sparse(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(5, 3, sparse=True)
        optimizer = optim.SparseAdam(model.parameters())
        return (
            model,
            optimizer,
            lambda: (optimizer.zero_grad(), model(torch.tensor([1])).sum().backward(), optimizer.step()),
        )

    for build in (lbfgs, sparse):
        (model, optimizer, step), (other, other_optimizer, other_step) = build(0), build(1)
        step()
        save(tmp_path / "saved.pt", model, optimizer)
        load(tmp_path / "saved.pt", other, other_optimizer)
        step(), other_step()
        assert_same(other.state_dict(), model.state_dict())


@pytest.mark.slow
def test_every_elementwise_optimizer_passes_through_sharded_models(tmp_path):
    for name, make in ELEMENTWISE.items():
        save(tmp_path / f"{name}.pt", *trained(2, make))
    save(tmp_path / "Adafactor.pt", *trained(2, optim.Adafactor))

    def work(rank):
        flat, sharded = shim(net(1)), shard_fully(net(1))
        for name, make in ELEMENTWISE.items():
            for model, before, after in ((flat, f"{name}.pt", name), (sharded, name, f"{name}-again.pt")):
                optimizer = make(model.parameters())
                load(tmp_path / before, model, optimizer)
                save(tmp_path / after, model, optimizer)
        with pytest.raises(MismatchError, match=r"row_var of \S+ is not elementwise"):
            load(tmp_path / "Adafactor.pt", flat, optim.Adafactor(flat.parameters()))
        optimizer = optim.Adafactor(sharded.parameters())
        load(tmp_path / "Adafactor.pt", sharded, optimizer)
        save(tmp_path / "Adafactor-again.pt", sharded, optimizer)

    run_ranks(work, 2)
    for name in (*ELEMENTWISE, "Adafactor"):
        assert_same(file_state(tmp_path / f"{name}-again.pt"), file_state(tmp_path / f"{name}.pt"))


def grouped(model, order=(0, 1)):
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "lr": 0.02},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return [groups[index] for index in order]


def partly_trained(seed):
    model = net(seed)
    model.mix.bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.randn(3, 2))
    return model


@pytest.mark.parametrize("name", ["saved", "saved.pt", "positional.pt"])
def test_groups_schedules_and_parameters_without_state(tmp_path, name):
    def build(seed, order):
        model = partly_trained(seed)
        return model, adamw(grouped(model, order))

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            train(model, optimizer, [step])
            scheduler.step()

    model, optimizer = build(0, (0, 1))
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    run(model, optimizer, scheduler, range(2))
    if name == "positional.pt":
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "schedule": scheduler.state_dict()}
        torch.save(saved, tmp_path / name)
    else:
        save(tmp_path / name, model, optimizer, extra={"schedule": scheduler.state_dict()})

    other, other_optimizer = build(1, (0, 1) if name == "positional.pt" else (1, 0))
    extra = load(tmp_path / name, other, other_optimizer)
    assert sorted(group["initial_lr"] for group in other_optimizer.param_groups) == [0.01, 0.02]
    assert extra["schedule"] == scheduler.state_dict()
    other_scheduler = optim.lr_scheduler.MultiStepLR(other_optimizer, [1, 3], last_epoch=1)
    other_scheduler.load_state_dict(extra["schedule"])
    for own in ((model, optimizer, scheduler), (other, other_optimizer, other_scheduler)):
        run(*own, range(2, 4))
        own[0].unused.grad = torch.ones(3, 2)
        own[1].step()
    assert_same(other.state_dict(), model.state_dict())


def test_settings_that_suit_this_run_are_kept(tmp_path):
    model, optimizer = trained(1)
    saved = {"model": model.state_dict(), "optimizer": copy.deepcopy(optimizer.state_dict())}
    saved["optimizer"]["param_groups"][0].update(foreach=True, decoupled_weight_decay=False)
    torch.save(saved, tmp_path / "saved.pt")
    optimizer = optim.Adam(model.parameters(), lr=torch.tensor(0.5), fused=True, decoupled_weight_decay=True)
    load(tmp_path / "saved.pt", model, optimizer)
    (group,) = optimizer.param_groups
    assert (group["fused"], group["foreach"], group["decoupled_weight_decay"]) == (True, None, True)
    assert_same(group["lr"], torch.tensor(0.01))


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_dtypes_are_kept(tmp_path, name):
    class Wide(optim.SGD):
        """As optimizers that keep float32 moments of narrow parameters."""

    def build():
        model = nn.Sequential(nn.Linear(2, 3).bfloat16(), nn.Linear(3, 2).double(), nn.Linear(1, 1, dtype=torch.cfloat))
        return model, Wide(model.parameters())

    model, optimizer = build()
    for p in model.parameters():
        scalars = {"step": torch.tensor(2**40 + 1), "scale": torch.tensor(0.1, dtype=torch.float64), "count": 3}
        optimizer.state[p] = {"moment": torch.randn(p.shape), **scalars}
    save(tmp_path / name, model, optimizer)
    other, other_optimizer = build()
    load(tmp_path / name, other, other_optimizer)
    assert_same(plain_state(other, other_optimizer), plain_state(model, optimizer))


def test_torchs_state_follows_a_model_of_another_dtype(tmp_path):
    save(tmp_path / "saved.pt", *trained(2, optim.NAdam))
    model = net(1).bfloat16()
    optimizer = optim.NAdam(model.parameters())
    load(tmp_path / "saved.pt", model, optimizer)
    for entry in optimizer.state.values():
        assert (entry["exp_avg"].dtype, entry["mu_product"].dtype) == (torch.bfloat16, torch.float32)
    train(model, optimizer, [2])


def test_optimizers_that_do_not_fit_are_refused(tmp_path):
    model = net()
    optimizer = adamw(grouped(model))
    train(model, optimizer, [0])
    save(tmp_path / "saved.pt", model, optimizer)
    save(tmp_path / "weights.pt", model)
    some = list(model.blocks.parameters())
    save(tmp_path / "some.pt", model, adamw(some))
    for file, other, words in [
        ("saved.pt", adamw(model.parameters()), "saved in groups with different settings"),
        ("saved.pt", optim.SGD(grouped(model)), "the state is of Adam or AdamW, and this optimizer is SGD"),
        ("saved.pt", adamw([model.mix.bias]), "unexpected state, because the optimizer lacks them: embed.weight"),
        ("some.pt", adamw(model.parameters()), "missing from the saved optimizer: temperature"),
        ("weights.pt", optimizer, "has no optimizer state"),
        ("saved.pt", adamw(net().parameters()), "has a parameter that is not the model's"),
    ]:
        with pytest.raises(MismatchError, match=words):
            load(tmp_path / file, model, other)
    assert load(tmp_path / "weights.pt", model, optimizer, weights_only=True) == {}
    with pytest.raises(UnsupportedError, match="pt"):
        save(tmp_path / "folder", model, optim.NAdam(model.parameters()))
    assert not (tmp_path / "folder").exists()


def test_partitioned_and_flat_optimizers(tmp_path):
    model = partly_trained(0)
    optimizer = adamw(grouped(model))
    train(model, optimizer, range(2))
    save(tmp_path / "groups.pt", model, optimizer)
    want = plain_state(model, optimizer)
    uneven, uneven_optimizer = trained(2)
    uneven_optimizer.state[uneven.mix.bias]["step"] -= 1
    save(tmp_path / "uneven.pt", uneven, uneven_optimizer)
    del uneven_optimizer.state[uneven.mix.bias]
    save(tmp_path / "unused.pt", uneven, uneven_optimizer)

    def work(rank):
        for kind in (ZeroRedundancyOptimizer, OSS):
            own = partly_trained(1)
            partitioned = kind(grouped(own), optim.AdamW, lr=0.5)
            torch.distributed.broadcast(own.unused.data, 0)
            train(own, partitioned, [5])
            load(tmp_path / "groups.pt", own, partitioned)
            assert [group["lr"] for group in partitioned.param_groups] == [0.02, 0.01]
            assert not partitioned.state
            save(tmp_path / f"{kind.__name__}.pt", own, partitioned)
            partitioned.load_state_dict(torch.load(tmp_path / f"{kind.__name__}.pt")["optimizer"])

        flat, flat_optimizer = target("shim")
        with pytest.raises(MismatchError, match=r"mix.bias were saved at different steps"):
            load(tmp_path / "uneven.pt", flat, flat_optimizer)
        load(tmp_path / "unused.pt", flat, flat_optimizer)
        save(tmp_path / "filled.pt", flat, flat_optimizer)
        apart = fsdp1(net(1), use_orig_params=True)
        load(tmp_path / "uneven.pt", apart, apart_optimizer := adamw(apart.parameters()))
        save(tmp_path / "apart.pt", apart, apart_optimizer)

        sharded, sharded_optimizer = target("fully-shard")
        load(tmp_path / "uneven.pt", sharded, sharded_optimizer)
        sharded_optimizer.state[sharded.mix.weight]["step"] += rank
        with pytest.raises(
            MismatchError, match=r"disagree on step in the optimizer state of mix.weight: 2.0 on rank 0"
        ):
            save(tmp_path / "disagreed", sharded, sharded_optimizer)

    run_ranks(work, 2)
    for name in ("ZeroRedundancyOptimizer.pt", "OSS.pt"):
        assert_same(file_state(tmp_path / name), want)
    assert_same(file_state(tmp_path / "apart.pt"), file_state(tmp_path / "uneven.pt"))
    zeros = {"step": torch.tensor(2.0), "exp_avg": torch.zeros(5), "exp_avg_sq": torch.zeros(5)}
    assert_same(file_state(tmp_path / "filled.pt")["state"]["mix.bias"], zeros)
    assert not (tmp_path / "disagreed").exists()


class Counting(optim.AdamW):
    """It counts outside `state`, and adds the count to its state dict."""

    count, place = 0, staticmethod(lambda saved: saved)

    def state_dict(self):
        self.place(saved := super().state_dict())["count"] = self.count
        return saved

    def load_state_dict(self, saved):
        self.count = self.place(saved).pop("count")
        super().load_state_dict(saved)


def test_what_an_optimizer_adds_to_its_state_dict_is_kept_or_refused(tmp_path, caplog):
    model, optimizer = trained(1, Counting)
    optimizer.count = 7
    with pytest.raises(UnsupportedError, match="state under count, which belongs to no parameter"):
        save(tmp_path / "saved.pt", model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "stock.pt")
    with pytest.raises(MismatchError, match="has count, which belongs to no parameter"):
        load(tmp_path / "stock.pt", model, optimizer)
    assert load(tmp_path / "stock.pt", *trained(1)) == {"optimizer": {"count": 7}}
    assert "The optimizer did not get count" in caplog.text

    other = Counting(model.parameters())
    optimizer.place = other.place = lambda saved: saved["param_groups"][0]
    save(tmp_path / "saved.pt", model, optimizer)
    load(tmp_path / "saved.pt", model, other)
    assert other.count == 7


def test_flat_state_of_equal_wrappers_never_follows_another_live_order(tmp_path, caplog):
    def layers(wrap=lambda module: module):
        torch.manual_seed(0)
        return nn.Sequential(*(wrap(nn.Linear(3, 3)) for _ in range(3)))

    def stepped(model):
        optimizer = adamw(model.parameters())
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        return model, optimizer

    def work(rank):
        model, optimizer = stepped(FullyShardedDataParallel(layers(FullyShardedDataParallel)))
        saved = {"model": model.local_state_dict(), "optimizer": optimizer.state_dict(), **model.local_metadata_dict()}
        torch.save(saved, tmp_path / f"shard{rank}.pt")
        torch.distributed.barrier()
        with pytest.raises(AmbiguousError, match="fits both orders"):
            load(tmp_path, model, adamw(list(model.parameters())[::-1]))

    run_ranks(work, 2)
    model, want = layers(), plain_state(*stepped(layers()))
    load(tmp_path, model, optimizer := adamw(list(model.parameters())[::-1]))
    assert_same(plain_state(model, optimizer), want, atol=1e-7)
    assert "read in the model's order" in caplog.text
    optimizer = adamw([parameter for layer in reversed(model) for parameter in layer.parameters()])
    with pytest.raises(AmbiguousError, match="fits both orders"):
        load(tmp_path, model, optimizer)
    load(tmp_path, model, optimizer, saved_model=lambda: (plain := layers(), adamw(plain.parameters())))
    assert_same(plain_state(model, optimizer), want, atol=1e-7)


def test_nested_settings_and_a_load_in_inference_mode(tmp_path):
    model, optimizer = trained(2)
    optimizer.param_groups[0]["milestones"] = milestones = {10: 0.1, 20: {}}
    save(tmp_path / "saved", model, optimizer)
    stock = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    stock["optimizer"]["param_groups"][0]["milestones"] = {10: 0.0, 20: {}}
    dcp.load(stock, checkpoint_id=tmp_path / "saved", no_dist=True)
    assert stock["optimizer"]["param_groups"][0]["milestones"]["10"] == 0.1  # stock makes keys text
    model, optimizer = target("plain")
    with torch.inference_mode():
        load(tmp_path / "saved", model, optimizer)
    assert optimizer.param_groups[0]["milestones"] == milestones
    train(model, optimizer, [2])
    assert_same(plain_state(model, optimizer), plain_state(*trained(3)))
