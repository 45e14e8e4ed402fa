"""Real fairscale trains and saves. Stock torch resumes from the output, and ends where an unbroken run ends."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from compat.checkpoint import convert, verify
from compat.testing import fairscale_on_cpu, run_ranks
from tests.checkpoint import fixture_models as models
from tests.checkpoint.support import assert_same_bits, converted, refusal

SAVED_AT, END = 3, 6
OPTIMIZERS = {
    "adam": (torch.optim.Adam, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "amsgrad": True}),
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
}
KINDS = ["shards", "unflattened", "gathered", "oss", "oss-ranks"]
each_run = pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in OPTIMIZERS])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Model(nn.Module):
    """`late` has no gradient before the save, and has one after it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 5)
        self.late = nn.Linear(5, 5)
        self.mid = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, step):
        tokens = torch.randint(11, (9,), generator=torch.Generator().manual_seed(step))
        x = self.embed(tokens[:-1])
        x = x + self.late(x) if step >= SAVED_AT else x
        return nn.functional.cross_entropy(self.head(self.norm(self.mid(x))), tokens[1:])


def build(name, model=None):
    model = model or Model()
    return model, OPTIMIZERS[name][0](model.parameters(), **OPTIMIZERS[name][1])


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return model


def save_with_fairscale(rank, root):
    fairscale_on_cpu.install()
    from fairscale.nn import FullyShardedDataParallel, ShardedDataParallel
    from fairscale.optim import OSS

    for kind, name in ((kind, name) for kind in KINDS for name in OPTIMIZERS):
        model, folder = Model(), root / f"{kind}-{name}"
        folder.mkdir(exist_ok=True)
        if kind.startswith("oss"):
            optimizer = OSS(model.parameters(), OPTIMIZERS[name][0], **OPTIMIZERS[name][1])
            train(model, optimizer, range(SAVED_AT))
            optimizer.consolidate_state_dict()
            weights = ShardedDataParallel(model, optimizer, reduce_buffer_size=0).state_dict()
            if kind == "oss-ranks" or rank == 0:
                state = (optimizer.optim if kind == "oss-ranks" else optimizer).state_dict()
                torch.save({"model": weights, "optimizer": state}, folder / f"checkpoint_{rank}.pt")
            continue
        flatten = kind != "unflattened"
        model.late.requires_grad_(False)  # fairscale's FSDP fails on a trainable wrapper that gets no gradient
        model.late, model.mid = (
            FullyShardedDataParallel(m, flatten_parameters=flatten) for m in (model.late, model.mid)
        )
        model, optimizer = build(name, FullyShardedDataParallel(model, flatten_parameters=flatten))
        with torch.no_grad():
            model(END)  # fairscale fails on a wrapper that has never run
        train(model, optimizer, range(SAVED_AT))
        if kind == "gathered":
            saved = {"model": model.state_dict(), "optimizer": model.gather_full_optim_state_dict(optimizer)}
        else:
            saved = {"model": model.local_state_dict(), "meta": model.local_metadata_dict()}
            saved["optimizer"] = optimizer.state_dict()
        if kind != "gathered" or rank == 0:
            torch.save(saved, folder / f"checkpoint_{rank}.pt")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    run_ranks(lambda rank: save_with_fairscale(rank, root), 3)
    return root


def to_dcp(runs, kind, name, destination):
    options = {"model": lambda: build(name)} if kind.startswith("oss") else {}
    convert(runs / f"{kind}-{name}", destination, **options)
    assert verify(runs / f"{kind}-{name}", destination, **options).differences == []


def load_dcp(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def assert_unbroken(weights, name):
    torch.testing.assert_close(weights, train(*build(name), range(END)).state_dict(), rtol=0, atol=2e-6)


@each_run
def test_from_pt(runs, kind, name, tmp_path):
    output, _ = converted(runs / f"{kind}-{name}", tmp_path)
    model, optimizer = build(name)
    model.load_state_dict(output["model"])
    optimizer.load_state_dict(output["optimizer"])
    assert_unbroken(train(model, optimizer, range(SAVED_AT, END)).state_dict(), name)


@each_run
def test_from_dcp(runs, kind, name, tmp_path):
    to_dcp(runs, kind, name, tmp_path / "dcp")
    model, optimizer = build(name)
    load_dcp(model, optimizer, tmp_path / "dcp")
    assert_unbroken(train(model, optimizer, range(SAVED_AT, END)).state_dict(), name)


def test_from_dcp_into_fully_shard_on_two_ranks(runs, tmp_path):
    cases = [(kind, name) for kind in ("shards", "oss") for name in OPTIMIZERS]
    for kind, name in cases:
        to_dcp(runs, kind, name, tmp_path / f"{kind}-{name}")

    def resume(kind, name):
        model = Model()
        for module in (model.late, model.mid, model):
            fully_shard(module)
        model, optimizer = build(name, model)
        load_dcp(model, optimizer, tmp_path / f"{kind}-{name}")
        return {key: t.full_tensor() for key, t in train(model, optimizer, range(SAVED_AT, END)).state_dict().items()}

    for (_, name), weights in zip(cases, run_ranks(lambda rank: [resume(*case) for case in cases], 2)[0], strict=True):
        assert_unbroken(weights, name)


def test_oss_state_goes_into_zero_redundancy_optimizer(runs, tmp_path):
    convert(runs / "oss-adamw", tmp_path / "out.pt")

    def resume(rank):
        model, output = Model(), torch.load(tmp_path / "out.pt")
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **OPTIMIZERS["adamw"][1])
        model.load_state_dict(output["model"])
        optimizer.load_state_dict(output["optimizer"])
        return train(model, optimizer, range(SAVED_AT, END)).state_dict()

    assert_unbroken(run_ranks(resume, 2)[0], "adamw")


def test_dcp_asks_for_the_names_of_oss_state(runs, tmp_path):
    assert "model=" in refusal(runs / "oss-adam", tmp_path, "dcp")


def test_flatten_params_wrapper_comes_off(tmp_path):
    from fairscale.nn.misc import FlattenParamsWrapper

    model = models.Net()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save(FlattenParamsWrapper(model).flat_state_dict(), tmp_path / "flat.pt")
    assert "model=" in refusal(tmp_path / "flat.pt", tmp_path)
    assert_same_bits(converted(tmp_path / "flat.pt", tmp_path, model=models.Net)[0]["model"], expected)


def test_several_flat_groups_follow_the_optimizer_or_their_sizes(tmp_path):
    from fairscale.nn.misc import FlattenParamsWrapper

    def flattened(model, groups):
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        torch.save(FlattenParamsWrapper(model, param_list=groups).flat_state_dict(), tmp_path / "flat.pt")
        return expected

    model, optimizer = models.net_with_groups()
    expected = flattened(model, [group["params"] for group in optimizer.param_groups])
    assert "one group for each flat tensor" in refusal(tmp_path / "flat.pt", tmp_path, model=models.Net)
    assert_same_bits(converted(tmp_path / "flat.pt", tmp_path, model=models.net_with_groups)[0]["model"], expected)

    def small():
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))

    model = small()
    expected = flattened(model, [[model[1].bias, model[0].bias], [model[0].weight, model[1].weight]])
    assert_same_bits(converted(tmp_path / "flat.pt", tmp_path, model=small)[0]["model"], expected)
