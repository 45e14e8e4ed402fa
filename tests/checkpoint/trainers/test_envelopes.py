"""Frameworks' envelopes, with none of the frameworks installed."""

import argparse
import hashlib

import pytest
import torch
from torch import nn

from compat.checkpoint import convert, inspect, verify
from compat.testing import fairscale_on_cpu, run_ranks
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import LAYERS, assert_matches, assert_same_bits, converted, refusal, save_all


def fairseq_envelope(saved):
    return {
        "cfg": {"model": argparse.Namespace(layers=3)},
        "model": saved["model"],
        "criterion": {"weight": torch.ones(3)},
        "optimizer_history": [{"num_updates": 2}],
        "extra_state": {"ema": {key: tensor * 2 for key, tensor in saved["model"].items()}, "val_loss": 1.5},
        "last_optimizer_state": {**saved["optimizer"], "loss_scale": 4.0},
        "fsdp_metadata": saved["meta"],
    }


@pytest.fixture
def fairseq(tmp_path):
    model, optimizer, ranks = support.language_ranks()
    save_all(tmp_path / "source", list(map(fairseq_envelope, ranks)), "checkpoint_last-shard{}.pt")
    return model, optimizer, tmp_path / "source"


def test_fairseq_converts_the_model_and_on_request_its_average(fairseq, tmp_path):
    model, optimizer, source = fairseq
    output, report = converted(source, tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"]["extra_state"] == {"val_loss": 1.5}
    assert output["extra"]["last_optimizer_state"] == {"loss_scale": 4.0}
    assert "key='extra_state.ema'" in report.not_kept[0]
    average, _ = converted(source, tmp_path, key="extra_state.ema", weights_only=True)
    assert_same_bits(average["model"], {name: tensor * 2 for name, tensor in model.state_dict().items()})


def test_real_fairscale_shards_the_optimizer_state_of_keep_layout(tmp_path):
    model, optimizer = support.trained(models.Net())  # fairscale mangles the moments of a 0-dim parameter
    source, wrappers = tmp_path / "source", ["", "blk", "mid"]
    save_all(source, [fairseq_envelope(support.fsdp_rank(model, optimizer, wrappers, rank, 3)) for rank in range(3)])
    report = convert(source, tmp_path / "checkpoint_last.pt", keep_layout=True)
    assert "argparse.Namespace" in report.notices[0] and verify(source, tmp_path / "checkpoint_last.pt")
    saved = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    assert saved["cfg"] == {"model": argparse.Namespace(layers=3)} and saved["extra_state"] == {"val_loss": 1.5}
    assert saved["last_optimizer_state"]["loss_scale"] == 4.0

    def load_as_fairseq_does(rank):
        fairscale_on_cpu.install()
        from fairscale.nn import FullyShardedDataParallel

        wrapped = models.Net()
        wrapped.blk, wrapped.mid = FullyShardedDataParallel(wrapped.blk), FullyShardedDataParallel(wrapped.mid)
        wrapped = FullyShardedDataParallel(wrapped)
        wrapped.load_state_dict(saved["model"])
        shard = wrapped.get_shard_from_optim_state_dict(saved["last_optimizer_state"])
        return wrapped.local_state_dict(), [entry["exp_avg"] for entry in shard["state"].values()]

    for rank, (weights, moments) in enumerate(run_ranks(load_as_fairseq_does, 2)):
        expected = support.fsdp_rank(model, optimizer, wrappers, rank, 2)
        assert_same_bits(weights, expected["model"])
        assert len(moments) == 3
        assert all(map(torch.equal, moments, (entry["exp_avg"] for entry in expected["optimizer"]["state"].values())))


def test_fairseqs_flat_fp16_master_state_with_frozen_parameters(tmp_path):
    model = models.Net()
    model.blk.requires_grad_(False)
    trainable = nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    model, optimizer = support.trained(model, torch.optim.Adam(trainable))
    flat = support.fsdp_rank(trainable, optimizer, [""], 0, 1)["optimizer"]
    torch.save({"model": model.state_dict(), "last_optimizer_state": flat}, tmp_path / "checkpoint_last.pt")
    assert "model=" in converted(tmp_path, tmp_path)[1].notices[0]
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model, optimizer)


def test_stale_flat_metadata_beside_whole_weights(tmp_path):
    model, _, ranks = support.language_ranks()
    torch.save({"model": dict(model.state_dict()), "shard_metadata": ranks[3]["meta"]}, tmp_path / "reshard.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model)


def test_experts_in_files_of_their_own(tmp_path):
    model, optimizer = support.trained(models.Net())
    for rank in range(2):
        saved = support.fsdp_rank(model, optimizer, ["", "mid"], rank, 2)
        expert = {"mid.flat_param_0": torch.arange(20.0) + rank}
        saved["meta"]["param_metadata"][1]["params"]["flat_param_0"]["padding"] = 0
        del saved["model"]["mid.flat_param_0"]
        for name, weights in ((f"rank-{rank}", expert), ("shared", saved["model"])):
            envelope = {"model": weights, "shard_metadata": saved["meta"], "optimizer_history": []}
            torch.save(envelope, tmp_path / f"checkpoint_last-{name}-shard{rank}.pt")
    for source in (
        tmp_path,
        tmp_path / "checkpoint_last-shared-shard1.pt",
        tmp_path / "checkpoint_last-rank-1-shard1.pt",
    ):
        assert "keep_experts=True" in refusal(source, tmp_path)
        weights = converted(source, tmp_path, keep_experts=True)[0]["model"]
        assert torch.equal(weights["out.weight"], model.out.weight)
        assert [weights[f"mid.rank_{rank}.bias"].tolist() for rank in range(2)] == [[16, 17, 18, 19], [17, 18, 19, 20]]


def vissl_model():
    return nn.ModuleDict({"trunk": models.Net(), "heads": nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 2)])})


def test_vissl_shards_behind_an_index(tmp_path):
    """The trunk and the first head are wrapped, and the second head is not."""
    model, optimizer = support.trained(vissl_model())
    source, plain = tmp_path / "source", model["heads"][1]
    for phase, rank in ((phase, rank) for phase in (1, 2) for rank in range(3)):
        trunk = support.fsdp_rank(model["trunk"], optimizer, ["", "blk"], rank, 3)
        head = support.fsdp_rank(model["heads"][0], optimizer, [""], rank, 3)
        entries = [*trunk["optimizer"]["state"].values(), head["optimizer"]["state"][0]]
        entries += [optimizer.state[parameter] for parameter in plain.parameters()]
        group = {**head["optimizer"]["param_groups"][0], "params": list(range(5))}
        base = {"model": {"trunk": trunk["model"], "heads": [head["model"], plain.state_dict()]}}
        base["meta"] = {"trunk": trunk["meta"], "heads": [head["meta"], {}]}
        state = {
            "base_model": base,
            "optimizer": {"optim": {"state": dict(enumerate(entries)), "param_groups": [group]}},
        }
        save_all(
            source,
            [{"type": "shard", "phase_idx": phase, "classy_state_dict": state}],
            f"model_phase{phase}_shard{rank}.torch",
        )
        shards = [f"/elsewhere/model_phase{phase}_shard{own}.torch" for own in range(3)]
        torch.save({"type": "shard_list", "shards": shards}, source / f"model_phase{phase}.torch")
    (source / "checkpoint.torch").symlink_to("model_phase2.torch")
    assert "2 checkpoints" in refusal(source, tmp_path)
    output, _ = converted(source / "checkpoint.torch", tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"]["phase_idx"] == 2

    convert(source / "model_phase1.torch", tmp_path / "whole.torch", keep_layout=True)
    whole = torch.load(tmp_path / "whole.torch")
    assert whole["type"] == "consolidated"
    for part, weights in whole["classy_state_dict"]["base_model"]["model"].items():
        assert_same_bits(weights, model[part].state_dict())
    assert_matches(converted(tmp_path / "whole.torch", tmp_path)[0], model, optimizer)


@pytest.mark.parametrize("unflattened", [[], [""]])
def test_vissl_shards_with_only_the_trunks_metadata(unflattened, tmp_path):
    model, _ = support.trained(vissl_model())
    for rank in range(3):
        trunk = support.fsdp_rank(model["trunk"], None, ["", "blk"], rank, 3)
        heads = [support.fsdp_rank(head, None, [""], rank, 3, unflattened)["model"] for head in model["heads"]]
        base = {"model": {"trunk": trunk["model"], "heads": heads}, "meta": {"trunk": trunk["meta"]}}
        torch.save({"type": "shard", "classy_state_dict": {"base_model": base}}, tmp_path / f"model_shard{rank}.torch")
    assert "model=" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model)


def test_an_embedding_that_two_modules_hold_is_pointed_out(tmp_path):
    shared = nn.Embedding(5, 3)
    model = nn.ModuleDict({name: nn.ModuleDict({"embed_tokens": shared}) for name in ("encoder", "decoder")})
    ranks = [support.fsdp_rank(model, None, [""], rank, 2) for rank in range(2)]
    for saved in ranks:
        saved["meta"]["param_metadata"][0]["shared_param_info"] = []
        saved["model"]._metadata["_fpw_module.decoder.embed_tokens"] = {"version": 1}
    save_all(tmp_path, ranks)
    assert "no weights under decoder.embed_tokens" in converted(tmp_path, tmp_path)[1].notices[0]
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model)


def test_vissl_slices(tmp_path):
    model, layers = vissl_model(), {}
    for name, tensor in model.state_dict().items():
        layers[name] = f"/elsewhere/sliced_layers/{hashlib.sha1(name.encode()).hexdigest()}.torch"
        save_all(tmp_path, [{"type": "slice", "weight": tensor}], layers[name].removeprefix("/elsewhere/"))
    torch.save({"type": "slice_list", "layers": layers}, tmp_path / "sliced.torch")
    for source in (tmp_path, tmp_path / "sliced.torch"):
        assert_matches(converted(source, tmp_path)[0], model)


def test_allennlp(tmp_path):
    model, optimizer, ranks = support.language_ranks()
    for stem in ("model_state_e1_b0", "model_state_e2_b0", "best"):
        save_all(
            tmp_path, [{"weights": saved["model"], "metadata": saved["meta"]} for saved in ranks], stem + "_w{}.th"
        )
    for epoch in (1, 2):
        states = [{"optimizer": saved["optimizer"], "epochs_completed": epoch} for saved in ranks]
        save_all(tmp_path, states, f"training_state_e{epoch}_b0_w{{}}.th")
    output, _ = converted(tmp_path / "model_state_e2_b0_w1.th", tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"] == {"epochs_completed": 2}
    assert_matches(converted(tmp_path / "best_w0.th", tmp_path)[0], model)


def test_lightning_fsdp_keeps_its_layout_without_rank_zeros_shard(tmp_path):
    model, _, ranks = support.language_ranks()
    saved = {"state_dict": support.whole_state(model, LAYERS), "optimizer_states": [ranks[0]["optimizer"]]}
    torch.save(saved | {"pytorch-lightning_version": "1.9.5", "epoch": 1}, tmp_path / "epoch=0-step=3.ckpt")
    report = convert(tmp_path, tmp_path / "out/last.ckpt", keep_layout=True)
    kept = torch.load(tmp_path / "out/last.ckpt")
    assert (kept["optimizer_states"], kept["epoch"]) == ([], 1) and "one rank's shard" in report.notices[0]
    assert_same_bits(kept["state_dict"], model.state_dict())


def test_lightning_ddp_sharded_needs_no_conversion():
    description = inspect(support.FIXTURES / "legacy/lightning/input")
    assert not description.needs_conversion and 'strategy="ddp"' in description.next_step


@pytest.mark.parametrize("is_whole", [True, False])
def test_transformers(is_whole, tmp_path):
    model, optimizer, ranks = support.language_ranks()
    folder = tmp_path / "checkpoint-500"
    files = {
        "pytorch_model.bin": support.whole_state(model, [] if is_whole else LAYERS),
        "scheduler.pt": {"last_epoch": 2},
    }
    files |= {
        "optimizer.pt": optimizer.state_dict() if is_whole else ranks[0]["optimizer"],
        "scaler.pt": {"scale": 2.0},
    }
    files |= {"training_args.bin": argparse.Namespace(), "rng_state_0.pth": {"cpu": torch.get_rng_state()}}
    for name, saved in files.items():
        save_all(folder, [saved], name)
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer if is_whole else None)
    assert output["extra"] == {"scheduler": {"last_epoch": 2}, "scaler": {"scale": 2.0}}


def test_keep_layout_puts_oss_state_in_order_and_keeps_the_prefix(tmp_path):
    model, optimizer = support.trained(*models.net_with_groups())
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(
        {"model": weights, "optimizers": [{"state": support.oss_ranks(optimizer, 3)}], "reporter": {}},
        tmp_path / "a.pth",
    )
    convert(tmp_path / "a.pth", tmp_path / "b.pth", keep_layout=True)
    kept = torch.load(tmp_path / "b.pth")
    assert_same_bits(kept["model"], weights)
    assert_matches({"model": model.state_dict(), "optimizer": kept["optimizers"][0]}, model, optimizer)
