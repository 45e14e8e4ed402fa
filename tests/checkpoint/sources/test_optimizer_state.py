"""Optimizer state in its less usual forms."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import LAYERS, assert_matches, converted, language_ranks, refusal, save_all, trained


def with_state(ranks, key, value_of_rank):
    for rank, saved in enumerate(ranks):
        for entry in saved["optimizer"]["state"].values():
            entry[key] = value_of_rank(rank)
    return ranks


@pytest.mark.parametrize(
    "value",
    [
        7,
        0.25,
        True,
        "text",
        torch.tensor(2**40 + 1),
        torch.tensor(0.1, dtype=torch.float64),
        torch.ones((), dtype=torch.bfloat16),
        torch.ones(1, dtype=torch.int8),
    ],
    ids=repr,
)
def test_scalar_state_keeps_its_type(value, tmp_path):
    save_all(tmp_path, with_state(language_ranks()[2], "note", lambda rank: value))
    notes = [entry["note"] for entry in converted(tmp_path, tmp_path)[0]["optimizer"]["state"].values()]
    assert len(notes) == 24
    assert all(repr(note) == repr(value) and note == value for note in notes)


@pytest.mark.parametrize(
    "step", [2, 2.0, torch.tensor(2), torch.tensor([2.0]), torch.tensor(2.0).double(), np.int64(2)]
)
def test_step_becomes_a_float32_tensor_of_each_parameters_own(step, tmp_path):
    model, optimizer, ranks = language_ranks()
    save_all(tmp_path, with_state(ranks, "step", lambda rank: step))
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert len({entry["step"].data_ptr() for entry in output["optimizer"]["state"].values()}) == 24


@pytest.mark.parametrize("make", [float, torch.tensor], ids=["number", "tensor"])
def test_scalar_state_that_disagrees_is_refused(make, tmp_path):
    model, _, ranks = language_ranks()
    paths = save_all(tmp_path, with_state(ranks, "trust", lambda rank: make(float(rank == 2))))
    message = refusal(tmp_path, tmp_path)
    assert message.startswith(f"{paths[2]}: ") and "trust" in message and "weights_only=True" in message
    assert_matches(converted(tmp_path, tmp_path, weights_only=True)[0], model)


def test_numpy_learning_rates_become_numbers(tmp_path):
    model, optimizer, ranks = language_ranks()
    for saved in ranks:
        saved["optimizer"]["param_groups"][0]["lr"] = np.float64(0.01)
    save_all(tmp_path, ranks)
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)


def test_state_that_is_an_object_is_refused(tmp_path):
    save_all(tmp_path, with_state(language_ranks()[2], "window", lambda rank: range(3)))
    assert "not plain data" in refusal(tmp_path, tmp_path)


def test_state_that_is_not_elementwise_is_refused(tmp_path):
    save_all(tmp_path, with_state(language_ranks()[2], "absmax", lambda rank: torch.ones(3)))
    assert "not elementwise" in refusal(tmp_path, tmp_path)


def test_what_torch_has_no_place_for_goes_to_extra(tmp_path):
    model, optimizer, ranks = language_ranks()
    for saved in ranks:
        saved["optimizer"]["loss_scale"] = 128.0
        saved["optimizer"]["state"]["adascale"] = {"grad_sqr_avg": np.array([0.5])}
    save_all(tmp_path, ranks)
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"] == {"optimizer": {"loss_scale": 128.0, "adascale": {"grad_sqr_avg": torch.tensor([0.5])}}}


@pytest.mark.parametrize("scaler", ["fairseq", "fairscale"])
def test_scaled_fp16_moments(scaler, tmp_path):
    ranks, expected = language_ranks()[2], []
    for rank, saved in enumerate(ranks):
        entry, scale = saved["optimizer"]["state"][0], 0.3 * (rank + 1) if scaler == "fairseq" else 1 / 1024
        entry["exp_avg"] = (entry["exp_avg"] / scale).half()
        expected.append(entry["exp_avg"].float() * scale)
        (entry if scaler == "fairseq" else saved["optimizer"]).update(
            {"exp_avg_scale": scale} if scaler == "fairseq" else {"optim_scale": 1024.0}
        )
    save_all(tmp_path, ranks)
    state = converted(tmp_path, tmp_path)[0]["optimizer"]["state"]["embed.weight"]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert torch.equal(state["exp_avg"], torch.cat(expected)[:138].view(23, 6))


def test_a_copied_dict_has_lost_the_order_and_the_model_restores_it(tmp_path):
    model, optimizer, ranks = language_ranks()
    save_all(tmp_path, [{**saved, "model": dict(sorted(saved["model"].items()))} for saved in ranks])
    output, report = converted(tmp_path, tmp_path)
    assert any("order" in notice for notice in report.notices)
    assert torch.equal(
        output["optimizer"]["state"]["layers.1.gate"]["exp_avg"], optimizer.state[model.layers[1].gate]["exp_avg"]
    )
    output, report = converted(tmp_path, tmp_path, model=models.Language)
    assert_matches(output, model, optimizer)
    assert report.notices == []


def regrouped(saved, ids_by_group):
    """The optimizer as a script that filters or groups `parameters()` would have built it."""
    state, group = saved["optimizer"]["state"], saved["optimizer"]["param_groups"][0]
    order = [index for ids in ids_by_group for index in ids]
    groups = [{**group, "params": [order.index(index) for index in ids]} for ids in ids_by_group]
    return {**saved, "optimizer": {"state": {new: state[old] for new, old in enumerate(order)}, "param_groups": groups}}


def test_a_frozen_wrapper_that_the_script_left_out(tmp_path):
    model = models.Language()
    model.layers[1].requires_grad_(False)
    model, optimizer = trained(model, torch.optim.Adam(p for p in model.parameters() if p.requires_grad))
    save_all(tmp_path, [regrouped(support.fsdp_rank(model, optimizer, LAYERS, r, 3), [[0, 1, 3]]) for r in range(3)])
    assert "model=" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model, optimizer)


def test_groups_need_the_model_unless_the_sizes_decide(tmp_path):
    def grouped(model, first):
        own = [p for name, p in model.named_parameters() if name.startswith(first)]
        return trained(
            model, torch.optim.Adam([{"params": own}, {"params": [p for p in model.parameters() if p not in set(own)]}])
        )

    for first, ids in (("layers", [[1, 2, 3], [0]]), ("layers.1", [[2], [0, 1, 3]])):
        model, optimizer = grouped(models.Language(), first)
        save_all(tmp_path, [regrouped(support.fsdp_rank(model, optimizer, LAYERS, r, 3), ids) for r in range(3)])
        assert_matches(converted(tmp_path, tmp_path, model=(model, optimizer))[0], model, optimizer)
        if first == "layers":
            assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)
        else:
            assert "more than one way" in refusal(tmp_path, tmp_path)


@pytest.mark.parametrize("weights", ["shards", "whole", "whole, copied", "whole, with metadata"])
def test_only_rank_zeros_shard_is_left_out_with_a_notice(weights, tmp_path):
    model, _, ranks = language_ranks()
    if weights == "shards":
        save_all(tmp_path, [ranks[0], *({**saved, "optimizer": None} for saved in ranks[1:])])
    else:
        whole = support.whole_state(model, LAYERS)
        meta = {"meta": ranks[0]["meta"]} if "metadata" in weights else {}
        torch.save(
            {"model": whole if weights == "whole" else dict(whole), "optimizer": ranks[0]["optimizer"], **meta},
            tmp_path / "last.pt",
        )
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model)
    assert "flat_param" not in str(output["extra"]) and "exp_avg" not in str(output["extra"])
    assert any("only one rank's shard" in notice for notice in report.notices)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("record", ["_metadata", "shard metadata", "model"])
def test_optimizer_shards_beside_whole_weights(record, world_size, tmp_path):
    model, optimizer, ranks = language_ranks(world_size)
    whole = support.whole_state(model, LAYERS)
    saved = {"model": whole if record == "_metadata" or world_size == 1 else dict(whole)}
    save_all(tmp_path, [saved | ({"meta": ranks[0]["meta"]} if record == "shard metadata" else {})], "model.pt")
    paths = save_all(tmp_path, [rank["optimizer"] for rank in ranks], "optimizer.rank{}.pt")
    options = {"model": models.Language} if record == "model" else {}
    if record == "_metadata" and world_size > 1:  # the padding hides whether `gate` is a parameter
        assert "model=" in refusal(tmp_path, tmp_path)
        options = {"model": models.Language}
    assert_matches(converted(tmp_path, tmp_path, **options)[0], model, optimizer)
    if world_size > 1:
        paths[-1].unlink()
        assert "missing" in refusal(tmp_path, tmp_path, **options)


def test_gathered_state_without_a_record_of_the_wrappers(tmp_path):
    model, optimizer = support.language()
    saved = {"model": dict(support.whole_state(model, LAYERS)), "opt": support.gathered_state(model, optimizer, LAYERS)}
    torch.save(saved, tmp_path / "whole.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)
    model, optimizer = trained(models.Net())
    saved = {"model": dict(model.state_dict()), "opt": support.gathered_state(model, optimizer, ["", "blk", "mid"])}
    torch.save(saved, tmp_path / "whole.pt")
    assert "more than one way" in refusal(tmp_path, tmp_path, model=models.Net)


def test_gathered_state_that_lost_its_id_map_is_not_taken_by_position(tmp_path):
    model, optimizer = support.language()
    gathered = support.gathered_state(model, optimizer, LAYERS)
    state = {key: gathered[key] for key in ("state", "param_groups")}
    torch.save({"model": support.whole_state(model, LAYERS), "optimizer": state}, tmp_path / "whole.pt")
    assert "param_id_map" in refusal(tmp_path, tmp_path)


def test_gathered_state_that_fairscale_filed_under_a_frozen_wrapper(tmp_path):
    model = models.Language()
    model.layers[0].requires_grad_(False)
    model, optimizer = trained(model)
    shifted = nn.ModuleDict(
        {"embed": model.embed, "layers": nn.ModuleList([*model.layers[1:], model.layers[0]]), "norm": model.norm}
    )
    saved = {"model": support.whole_state(model, LAYERS), "opt": support.gathered_state(shifted, optimizer, LAYERS)}
    torch.save(saved, tmp_path / "whole.pt")
    assert "wrong wrappers" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model, optimizer)


def test_moments_that_a_gather_on_cpu_overwrote(tmp_path):
    model, optimizer = support.language()
    gathered = support.gathered_state(model, optimizer, LAYERS)
    for entry in gathered["state"].values():
        entry["exp_avg"] = entry["exp_avg_sq"]
    torch.save({"model": support.whole_state(model, LAYERS), "optimizer": gathered}, tmp_path / "whole.pt")
    assert "exp_avg holds the values of exp_avg_sq" in refusal(tmp_path, tmp_path)


@pytest.fixture
def oss_files(tmp_path):
    model, optimizer = trained(*models.net_with_groups())
    torch.save(model.state_dict(), tmp_path / "model.pt")
    return model, optimizer, save_all(tmp_path, support.oss_ranks(optimizer, 3), "optimizer.rank{}.pt")


@pytest.mark.parametrize("options", [{}, {"model": models.net_with_groups}])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_rank_of_oss(rank, options, oss_files, tmp_path):
    oss_files[2][rank].unlink()
    assert f"rank {rank} " in refusal(tmp_path, tmp_path, **options)


def test_a_doubled_or_stale_rank_of_oss(oss_files, tmp_path):
    paths = oss_files[2]
    paths[1].write_bytes(paths[0].read_bytes())
    assert "copy" in refusal(tmp_path, tmp_path)
    torch.save(support.oss_ranks(trained(*models.net_with_groups(), steps=1)[1], 3)[1], paths[1])
    assert refusal(tmp_path, tmp_path).startswith(f"{paths[1]}: does not belong")


@pytest.mark.parametrize(
    ("name", "flag"), [("optimizer.rank0.pt", {}), ("optimizer.pt", {"local_state_dict": True}), ("optimizer.pt", {})]
)
def test_one_rank_of_oss_is_never_passed_on_as_whole(name, flag, tmp_path):
    model, optimizer = support.language()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(support.oss_ranks(optimizer, 3)[0] | flag, tmp_path / name)
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model)
    assert any("only one rank's shard" in notice for notice in report.notices)


@pytest.mark.parametrize("has_empty_group", [False, True])
def test_fine_tuning_with_an_empty_group_or_an_unused_parameter_is_no_share(has_empty_group, tmp_path):
    model = models.Language()
    tuned = [parameter for parameter in model.layers[2].parameters() if parameter.ndim > 1]
    groups = [{"params": tuned}, {"params": []}] if has_empty_group else model.layers[2].parameters()
    model, optimizer = trained(model, torch.optim.Adam(groups))
    if not has_empty_group:
        optimizer.state.popitem()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "tuned.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)


def test_an_optimizer_over_part_of_the_model_stays_as_it_is(tmp_path):
    model = models.Language()
    model, optimizer = trained(model, torch.optim.Adam(model.layers[2].parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "tuned.pt")
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert any("fewer than the model" in notice for notice in report.notices)


def test_factored_state_passes_through(tmp_path):
    model = models.Net()
    model, optimizer = trained(model, torch.optim.Adafactor(model.parameters()))
    torch.save(
        {"model": model.state_dict(), "optimizer": {"state": support.oss_ranks(optimizer, 2)}}, tmp_path / "a.pt"
    )
    assert_matches(converted(tmp_path, tmp_path, model=models.Net)[0], model, optimizer)


def test_another_models_optimizer_is_refused(tmp_path):
    torch.save(models.Net().state_dict(), tmp_path / "model.pt")
    torch.save(support.language()[1].state_dict(), tmp_path / "optimizer.pt")
    assert "optimizer.pt" in refusal(tmp_path, tmp_path)


def test_a_named_file_of_oss_state_converts_by_itself(tmp_path):
    _, optimizer = trained(*models.net_with_groups())
    torch.save({"state": support.oss_ranks(optimizer, 3)}, tmp_path / "optimizer.pt")
    output, _ = converted(tmp_path / "optimizer.pt", tmp_path)
    torch.testing.assert_close(output["optimizer"]["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert "no weights" in refusal(tmp_path, tmp_path)


def test_the_whole_state_on_every_rank(tmp_path):
    model, optimizer = support.language()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    paths = save_all(tmp_path, [saved] * 3, "rank{}.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)
    torch.save({**saved, "optimizer": support.language(seed=1)[1].state_dict()}, paths[1])
    assert refusal(tmp_path, tmp_path).startswith(f"{paths[1]}: ")
