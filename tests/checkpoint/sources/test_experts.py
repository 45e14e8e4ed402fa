"""Tensors that every rank holds whole: experts, replicas and buffers."""

import pytest
import torch
from torch import nn

from compat.testing import fairscale_on_cpu, run_ranks
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all


def train_with_experts(rank, folder):
    fairscale_on_cpu.install()
    from fairscale.nn import FullyShardedDataParallel

    groups = [torch.distributed.new_group([own]) for own in range(3)]
    torch.manual_seed(0)
    model = models.Net()
    torch.manual_seed(rank)
    expert = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.mid = FullyShardedDataParallel(expert, groups[rank], groups[rank])
    model = FullyShardedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 4)).sum().backward()
    optimizer.step()
    saved = {"model": model.local_state_dict(), "meta": model.local_metadata_dict(), "opt": optimizer.state_dict()}
    torch.save(saved, folder / f"local{rank}.pt")
    torch.save(model.state_dict(), folder / f"whole.rank{rank}.pt")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    run_ranks(lambda rank: train_with_experts(rank, folder), 3)
    return folder


@pytest.mark.parametrize("name", ["local0.pt", "whole.rank0.pt"])
def test_experts_are_refused_or_all_kept(name, experts, tmp_path):
    message = refusal(experts / name, tmp_path)
    assert "mid" in message and "keep_experts=True" in message
    expected = {}
    for rank in range(3):
        expected |= {
            key.replace("mid.", f"mid.rank_{rank}."): t
            for key, t in torch.load(experts / f"whole.rank{rank}.pt").items()
        }
    output, _ = converted(experts / name, tmp_path, keep_experts=True)
    assert_same_bits(output["model"], expected)


def test_each_expert_keeps_its_optimizer_state(experts, tmp_path):
    state = converted(experts / "local0.pt", tmp_path, keep_experts=True)[0]["optimizer"]["state"]
    for rank in range(3):
        flat = torch.load(experts / f"local{rank}.pt")["opt"]["state"][1]["exp_avg"]
        assert torch.equal(state[f"mid.rank_{rank}.0.weight"]["exp_avg"], flat[:16].view(4, 4))


@pytest.mark.parametrize("is_zip", [True, False])
def test_buffers_that_differ_take_rank_zeros_value(is_zip, tmp_path):
    model, optimizer, ranks = support.language_ranks()
    ranks[2]["model"]["position"] += 1
    save_all(tmp_path, ranks, _use_new_zipfile_serialization=is_zip)
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert report.notices == ["Buffers differ between ranks; the output has rank 0's: position."]


@pytest.mark.parametrize("is_zip", [True, False])
def test_replicas_may_drift_a_little(is_zip, tmp_path):
    model, _ = support.language()

    def save_with_drift(drift):
        other = {**model.state_dict(), "norm.weight": model.norm.weight.detach() + drift}
        return save_all(tmp_path, [model.state_dict(), other], "rank{}.pt", _use_new_zipfile_serialization=is_zip)

    output, report = converted(save_with_drift(1e-5), tmp_path)
    assert_matches(output, model)
    assert len(report.notices) == 1 and "norm.weight" in report.notices[0]
    assert "not replicas" in refusal(save_with_drift(0.5), tmp_path)
    assert "not replicas" in refusal(save_with_drift(float("nan")), tmp_path)


def test_weights_on_rank_zero_only(tmp_path):
    model, _ = support.language()
    save_all(
        tmp_path, [{"model": support.whole_state(model, support.LAYERS)}, {"model": {}}, {"model": {}}], "rank{}.pt"
    )
    assert_matches(converted(tmp_path, tmp_path)[0], model)


def test_a_tie_across_wrappers_keeps_both_copies(tmp_path):
    model, optimizer = support.trained(models.Net())
    ranks = [support.fsdp_rank(model, optimizer, ["", "out"], rank, 2) for rank in range(2)]
    for keys in (["model", "meta"], ["model"]):
        save_all(tmp_path, [{key: saved[key] for key in keys} for saved in ranks])
        output, report = converted(tmp_path, tmp_path, model=models.tied_net)
        assert_matches(output, model)
        assert "inp.weight and out.weight" in report.notices[0]
