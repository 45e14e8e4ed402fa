"""Files that would join without an error, and give wrong tensors or lose some."""

import pytest
import torch
from torch import nn

from compat.checkpoint import convert
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama
from tests.checkpoint.support import LAYERS, assert_matches, converted, language_ranks, refusal, save_all, trained
from tests.checkpoint.trainers.test_envelopes import fairseq_envelope


def uneven():
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 2), nn.Linear(2, 1))


@pytest.mark.parametrize("pattern", ["llama-13b-part{}.pth", "llama.rank{}.pth"])
def test_a_part_under_any_name_is_never_taken_for_the_whole(pattern, tmp_path):
    model, parts = llama(2)
    paths = save_all(tmp_path, parts, pattern)
    assert_matches(converted(paths[0], tmp_path)[0], model)
    paths[1].unlink()
    assert "part 1 is missing" in refusal(tmp_path, tmp_path)


def test_exchanged_files_of_oss(tmp_path):
    model, optimizer = trained(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 5), nn.Linear(5, 3)))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    save_all(tmp_path, support.oss_ranks(optimizer, 2)[::-1], "optimizer.rank{}.pt")
    assert "optimizer.rank0.pt" in refusal(tmp_path, tmp_path)


def test_exchanged_optimizer_shards_beside_weights_in_order(tmp_path):
    ranks = language_ranks()[2]
    save_all(tmp_path, [saved.pop("optimizer") for saved in ranks][::-1], "optimizer{}.pt")
    save_all(tmp_path, ranks, "model{}.pt")
    assert "optimizer3.pt: is not rank 3" in refusal(tmp_path, tmp_path)


def without_optimizer(more_of_rank):
    return [{"model": s["model"], "meta": s["meta"], **more_of_rank(r)} for r, s in enumerate(language_ranks()[2])]


@pytest.mark.parametrize(
    "mark",
    [*(lambda n, k=k: {k: n} for k in ("updates", "train_step", "it")), lambda n: {"s": {"step": torch.tensor(n)}}],
)
def test_counters_under_any_usual_name(mark, tmp_path):
    paths = save_all(tmp_path, without_optimizer(lambda rank: mark(5 + (rank == 1))))
    assert refusal(tmp_path, tmp_path).startswith(f"{paths[1]}: does not belong")


def test_counts_that_ranks_keep_for_themselves_may_differ(tmp_path):
    save_all(tmp_path, without_optimizer(lambda rank: {"loader": {"step": rank}, "steps_in_epoch": rank, "rank": rank}))
    for options in ({}, {"keep_layout": True}):
        report = converted(tmp_path, tmp_path, **options)[1]
        assert report.notices == []
        assert report.not_kept == [
            "loader.step, steps_in_epoch, rank: the other ranks' values, which differ from rank 0's"
        ]


def test_a_rank_that_the_script_saved(tmp_path):
    paths = save_all(tmp_path, without_optimizer(lambda rank: {"rank": [0, 2, 1, 3][rank]}))
    assert refusal(tmp_path, tmp_path).startswith(f"{paths[1]}: is not rank 1")


def test_a_scripts_tensors_in_the_state_dict_are_no_weights(tmp_path):
    model, _, ranks = language_ranks()
    save_all(tmp_path, [{**s["model"], "meta": s["meta"], "loss": torch.tensor(r + 1.0)} for r, s in enumerate(ranks)])
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model)
    assert output["extra"] == {"loss": 1}


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("unflattened", [[""], ["1"], ["", "1", "2"]])
def test_optimizer_shards_of_mixed_wrappers_beside_whole_weights(unflattened, world_size, tmp_path):
    (model, optimizer), wrappers = trained(uneven()), ["", "1", "2"]
    ranks = [support.fsdp_rank(model, optimizer, wrappers, r, world_size, unflattened) for r in range(world_size)]
    save_all(tmp_path, [saved["optimizer"] for saved in ranks], "optimizer.rank{}.pt")
    for more in ({}, {"meta": ranks[0]["meta"]}):
        torch.save({"model": support.whole_state(model, wrappers), **more}, tmp_path / "model.pt")
        assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)


def test_rank_zeros_shard_beside_unwrapped_parameters(tmp_path):
    model, optimizer = trained(uneven())
    state = optimizer.state_dict()
    state["state"][2] = support.fsdp_rank(model[1], optimizer, [""], 0, 3)["optimizer"]["state"][0]
    del state["state"][3]
    state["param_groups"][0]["params"].remove(3)
    for weights in (support.whole_state(model, ["1"]), dict(model.state_dict())):
        torch.save({"model": weights, "optimizer": state}, tmp_path / "last.pt")
        assert_matches(converted(tmp_path, tmp_path)[0], model)


def test_rank_zeros_shard_in_a_file_of_its_own(tmp_path):
    model, _, ranks = language_ranks()
    torch.save(dict(model.state_dict()), tmp_path / "pytorch_model.bin")
    torch.save(ranks[0]["optimizer"], tmp_path / "optimizer.pt")
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model)
    assert "only one rank's shard" in report.notices[0]


@pytest.mark.parametrize("has_model", [False, True])
def test_rank_zeros_share_of_oss_with_frozen_parameters(has_model, tmp_path):
    model = models.Net()
    model.inp.requires_grad_(False)
    model, optimizer = trained(model)
    torch.save({"model": model.state_dict(), "optimizer": support.oss_ranks(optimizer, 3)[0]}, tmp_path / "last.pt")
    assert_matches(converted(tmp_path, tmp_path, model=model if has_model else None)[0], model)


def test_a_lone_unflattened_shard_is_not_taken_for_whole_weights(tmp_path):
    model = uneven()
    shard = support.fsdp_rank(model, None, [""], 0, 3, [""])["model"]
    torch.save({**shard, **model[2].state_dict(prefix="2.")}, tmp_path / "checkpoint.pt")
    assert "model=" in refusal(tmp_path, tmp_path)


def test_a_whole_parameter_of_one_element_among_shards(tmp_path):
    model = uneven()
    shards = [support.fsdp_rank(model, None, [""], rank, 3, [""])["model"] for rank in range(3)]
    save_all(tmp_path, [{**shard, **model[3].state_dict(prefix="3.")} for shard in shards])
    assert_matches(converted(tmp_path, tmp_path, model=uneven)[0], model)


@pytest.mark.parametrize(("weights", "other"), [("generator", "discriminator_optim"), ("best", "optimizer")])
def test_an_optimizer_with_another_name_is_not_paired(weights, other, tmp_path):
    model, optimizer, ranks = language_ranks()
    optimizers = save_all(tmp_path, [saved.pop("optimizer") for saved in ranks], other + "_rank{}.pt")
    paths = save_all(tmp_path, ranks, weights + "_rank{}.pt")
    assert optimizers[0].name in refusal(tmp_path, tmp_path)
    assert optimizers[0].name in converted(paths[0], tmp_path)[1].notices[0]
    assert_matches(converted([paths[0], optimizers[0]], tmp_path)[0], model, optimizer)


@pytest.mark.parametrize(
    "names", [("netG_{}.pth", "optimizerG_{}.pth"), ("generator_rank{}.pt", "gen_optim_rank{}.pt")]
)
def test_a_short_form_of_the_name_pairs(names, tmp_path):
    runs = [language_ranks(seed=seed) for seed in range(2)]
    for (_, _, ranks), patterns in zip(
        runs, (names, [n.replace("G", "D").replace("gen", "disc") for n in names]), strict=True
    ):
        save_all(tmp_path, [saved.pop("optimizer") for saved in ranks], patterns[1])
        save_all(tmp_path, ranks, patterns[0])
    assert_matches(converted(tmp_path / names[0].format(0), tmp_path)[0], *runs[0][:2])


def test_another_models_metadata_is_not_used(tmp_path):
    save_all(tmp_path, [{"G": s["model"], "D": dict(s["model"]), "D_meta": s["meta"]} for s in language_ranks()[2]])
    assert "no metadata" in refusal(tmp_path, tmp_path, key="G")


@pytest.mark.parametrize(
    "pattern", ["rank{0}/ckpt_{0}.pt", "ckpt_{0}/model_{0}.pt", "pid77{0}5_rank{0}.pt", "consolidated.{:02}.pth"]
)
def test_names_with_more_than_the_rank_in_them(pattern, tmp_path):
    model, optimizer, ranks = language_ranks()
    save_all(tmp_path, ranks, pattern)
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)


@pytest.mark.parametrize("folder", ["last_shard0", "run_tp2", "gpu8", "lora_r16"])
@pytest.mark.parametrize("pattern", ["model{}.pt", "model_mp2_w8_{}.pt"])
def test_a_setting_in_a_name_is_no_rank_and_no_part(pattern, folder, tmp_path):
    model, optimizer, ranks = language_ranks()
    assert_matches(converted(save_all(tmp_path / folder, ranks, pattern)[2], tmp_path)[0], model, optimizer)


def test_a_model_of_vectors_only_is_not_taken_for_a_shard(tmp_path):
    model = nn.Sequential(nn.LayerNorm(3), nn.LayerNorm(3))
    torch.save(support.whole_state(model, [""]), tmp_path / "model.pt")
    convert(tmp_path / "model.pt", tmp_path / "dcp")
    assert_matches(converted(tmp_path / "dcp", tmp_path)[0], model)


def test_bare_numbers_are_ranks_only_where_the_weights_are_the_same(tmp_path):
    model, optimizer, ranks = language_ranks()
    whole = support.whole_state(model, LAYERS)
    paths = save_all(tmp_path / "ranks", [{"model": whole, "opt": saved["optimizer"]} for saved in ranks], "ckpt_{}.pt")
    assert_matches(converted(paths[1], tmp_path, model=models.Language)[0], model, optimizer)
    runs = [support.language(steps=steps) for steps in (0, 2)]
    paths = save_all(
        tmp_path / "epochs", [{"model": m.state_dict(), "opt": o.state_dict()} for m, o in runs], "ckpt_{}.pt"
    )
    assert_matches(converted(paths[1], tmp_path)[0], *runs[1])


def test_another_runs_folder_is_left_alone(tmp_path):
    runs = [language_ranks(2, seed=seed) for seed in range(2)]
    for number, (_, optimizer, ranks) in enumerate(runs):
        save_all(tmp_path / f"shards_{number}", ranks, "ckpt_{}.pt")
        save_all(tmp_path / f"whole_{number}", [{"model": runs[0][0].state_dict(), "opt": optimizer.state_dict()}])
    assert_matches(converted(tmp_path / "shards_1/ckpt_1.pt", tmp_path)[0], *runs[1][:2])
    assert converted(tmp_path / "whole_1/shard0.pt", tmp_path)[1].files == [str(tmp_path / "whole_1/shard0.pt")]


def test_fairseqs_criterion_follows_the_model_in_the_optimizer(tmp_path):
    model, optimizer, ranks = language_ranks()
    for saved in ranks:
        saved["optimizer"]["param_groups"][0]["params"].append(4)
        saved["optimizer"]["state"][4] = {"step": 2, "exp_avg": torch.full([3], 7.0)}
    save_all(tmp_path, list(map(fairseq_envelope, ranks)))
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"]["last_optimizer_state"]["criterion_state"][0]["exp_avg"].tolist() == [7, 7, 7]
