"""Experts get the numbers that they have in the model on one GPU, and none is missing without a word."""

import argparse
from collections import OrderedDict

import pytest
import torch
from torch import nn

from compat.checkpoint import CheckpointError, MismatchError, convert, load, save
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all


class Expert(nn.Linear):
    _version = 2

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("running_mean", torch.rand(()))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class CountingExpert(Expert):
    def __init__(self):
        super().__init__()
        self.tokens = torch.randint(10**9, ()).item()

    def get_extra_state(self):
        return {"tokens": self.tokens}

    def set_extra_state(self, state):
        self.tokens = state["tokens"]


def mixture(total, local=None, expert=Expert):
    gate = nn.ModuleDict({"wg": nn.Linear(3, total, bias=False)})
    experts = nn.ModuleList(expert() for _ in range(local or total))
    layer = nn.ModuleDict({"gate": gate, "experts": experts})
    return nn.ModuleDict({"first": nn.Linear(3, 3), "moe": layer, "last": nn.Linear(3, 2)})


def rank_of(model, rank, local):
    """The model as one rank holds it, over the same parameters."""
    own = nn.ModuleList(model.moe.experts[rank * local : (rank + 1) * local])
    return nn.ModuleDict({**model, "moe": nn.ModuleDict({"gate": model.moe.gate, "experts": own})})


def save_ranks(folder, model, local, names="rank{}.pt", optimizer=None):
    ranks = []
    for rank in range(len(model.moe.experts) // local):
        own = rank_of(model, rank, local)
        ranks.append({"model": own.state_dict()})
        if optimizer is not None:
            state = dict(enumerate(optimizer.state[parameter] for parameter in own.parameters()))
            ranks[-1]["optimizer"] = {
                "state": state,
                "param_groups": [{**optimizer.param_groups[0], "params": [*state]}],
            }
    return save_all(folder, ranks, names)


def save_as_fairseq(folder, model, local, count=None):
    def write(name, weights, **more):
        weights = OrderedDict(weights)
        weights._metadata = rank_of(model, 0, local).state_dict()._metadata
        cfg = {"model": argparse.Namespace(moe_expert_count=count or len(model.moe.experts))}
        torch.save({"cfg": cfg, "model": weights, "optimizer_history": [], **more}, folder / name)
        return folder / name

    folder.mkdir(exist_ok=True)
    write("model-shared.pt", {name: own for name, own in model.state_dict().items() if "experts" not in name})
    states = [rank_of(model, rank, local).state_dict() for rank in range(len(model.moe.experts) // local)]
    return [
        write(f"model-rank-{rank}.pt", {name: own for name, own in state.items() if "experts" in name}, tokens_seen=7)
        for rank, state in enumerate(states)
    ]


@pytest.mark.parametrize(("total", "local"), [(2, 1), (6, 2), (12, 1), (12, 4)])
def test_each_ranks_whole_state_dict(total, local, tmp_path):
    model, optimizer = support.trained(mixture(total))
    paths = save_ranks(tmp_path, model, local, optimizer=optimizer)
    for source, options in ((tmp_path, {}), (paths[-1], {}), (paths, {"model": model})):
        output, _ = converted(source, tmp_path, **options)
        assert_matches(output, model, optimizer)
        assert list(output["model"]) == list(model.state_dict())


@pytest.mark.parametrize("names", ["moe_{}.pt", "gpu{}/last.pt", "moe-{}-of-3.pt"])
def test_ranks_under_other_names(names, tmp_path):
    save_ranks(tmp_path, model := mixture(6), 2, names)
    assert_matches(converted(tmp_path, tmp_path)[0], model)


@pytest.mark.parametrize(("total", "local"), [(4, 1), (6, 3), (12, 1)])
def test_fairseqs_expert_files(total, local, tmp_path):
    paths = save_as_fairseq(tmp_path, model := mixture(total), local)
    for source in (tmp_path, paths[1], tmp_path / "model-shared.pt"):
        output, report = converted(source, tmp_path)
        assert_matches(output, model)
        assert list(output["model"]) == list(model.state_dict())
        assert "tokens_seen" in str([*output["extra"], *report.not_kept])


@pytest.mark.parametrize("keep_experts", [False, True])
@pytest.mark.parametrize("gone", [[0], [1], [3], [2, 3]])
@pytest.mark.parametrize("write", [save_ranks, save_as_fairseq])
def test_a_set_with_a_file_missing_is_refused(write, gone, keep_experts, tmp_path):
    paths = write(tmp_path, mixture(8), 2)
    for rank in gone:
        paths[rank].unlink()
    for source in (tmp_path, next(path for path in paths if path.exists())):
        assert "missing" in refusal(source, tmp_path, keep_experts=keep_experts)


def test_fairseqs_files_must_agree_with_cfg_and_have_their_shared_file(tmp_path):
    save_as_fairseq(tmp_path, mixture(4), 2, count=8)
    assert "8 experts" in refusal(tmp_path, tmp_path)
    save_as_fairseq(tmp_path, mixture(4), 2)
    (tmp_path / "model-shared.pt").unlink()
    assert "model-shared.pt" in refusal(tmp_path, tmp_path)


@pytest.mark.parametrize("name", ["last.pt", "rank0.pt", "rank1.pt"])
def test_a_lone_file_is_refused_unless_it_is_taken_as_it_is(name, tmp_path):
    own = rank_of(mixture(6), 1, 2)
    torch.save(own.state_dict(), tmp_path / name)
    assert "2 of 6 in moe" in refusal(tmp_path / name, tmp_path)
    output, report = converted(tmp_path / name, tmp_path, partial=True)
    assert_matches(output, own)
    assert report.partial
    assert "2 of 6 in moe" in report.notices[0]


def test_keep_experts_keeps_its_names(tmp_path):
    save_ranks(tmp_path, model := mixture(4), 2)
    weights = converted(tmp_path, tmp_path, keep_experts=True)[0]["model"]
    assert torch.equal(weights["moe.experts.1.rank_1.weight"], model.moe.experts[3].weight)


@pytest.mark.parametrize("expert", [Expert, CountingExpert])
def test_versions_and_extra_state_follow_their_experts(expert, tmp_path):
    save_ranks(tmp_path, model := mixture(4, expert=expert), 2)
    fresh, stock = mixture(4, expert=expert), mixture(4, expert=expert)
    load(tmp_path, fresh)
    output, report = converted(tmp_path, tmp_path)
    stock.load_state_dict(output["model"])
    assert report.not_kept == []
    for loaded in (fresh, stock):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_gives_each_rank_its_own_experts_or_refuses(tmp_path):
    model, counting = mixture(4), mixture(4, expert=CountingExpert)
    save_ranks(tmp_path / "four", model, 1)
    save_ranks(tmp_path / "counting", counting, 1)
    save_as_fairseq(tmp_path / "fairseq", model, 2)
    convert(tmp_path / "fairseq", tmp_path / "kept.pt", keep_experts=True)
    torch.save(rank_of(model, 0, 2).state_dict(), tmp_path / "lone.pt")
    torch.save(model.state_dict(), tmp_path / "whole.pt")

    def on_each_rank(rank):
        world = torch.distributed.group.WORLD
        for name in ("four", "fairseq", "kept.pt", "whole.pt"):
            load(tmp_path / name, own := mixture(4, 2))
            assert_same_bits(own.state_dict(), rank_of(model, rank, 2).state_dict())
        load(tmp_path / "counting", own := mixture(4, 2, CountingExpert))
        save(tmp_path / "saved.pt", own, process_group=world)
        load(tmp_path / "saved.pt", again := mixture(4, 2, CountingExpert))
        torch.testing.assert_close(again.state_dict(), rank_of(counting, rank, 2).state_dict(), rtol=0, atol=0)
        with pytest.raises(MismatchError, match="only one rank's experts"):
            load(tmp_path / "lone.pt", mixture(4, 2), process_group=world, partial=True)

    run_ranks(on_each_rank, 2)
    with pytest.raises(CheckpointError):  # without ranks, nothing says which two of the four these are
        load(tmp_path / "whole.pt", mixture(4, 2))
