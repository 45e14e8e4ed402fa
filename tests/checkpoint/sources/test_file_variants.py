"""Files as people keep them."""

import argparse
import collections
import json
import pathlib
import pickle
import shutil

import numpy as np
import pytest
import torch

from compat.checkpoint import convert
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, converted, language_ranks, refusal, save_all


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.pt",
        "ckpt_{:03}.pth",
        "ckpt_100_{}.pt",
        "ckpt_{}_100.pt",
        "rank{}_epoch2.ckpt",
        "Modèle v2 RANK_{:05}-of-00012.PT",
        "run 7/[best]/gpu-{}/checkpoint.pt",
        "{}/state",
        "model.pt.{}",
        "node{}.pt",
        "rank_{0}/shard{0}.bin",
    ],
)
def test_names(pattern, tmp_path):
    model, optimizer, ranks = language_ranks(12)
    paths = save_all(tmp_path / "source", ranks, pattern)
    assert_matches(converted(tmp_path / "source", tmp_path)[0], model, optimizer)
    assert_matches(converted(paths[::-1], tmp_path)[0], model, optimizer)
    if "{0}" not in pattern:
        assert_matches(converted(paths[10], tmp_path)[0], model, optimizer)


@pytest.mark.parametrize("numbers", [[1, 2, 3, 4], [4, 5, 6, 7], [0, 2, 4, 6]])
def test_numbers_that_do_not_start_at_zero_count_when_the_sizes_agree(numbers, tmp_path):
    model, optimizer, ranks = language_ranks()
    for number, saved in zip(numbers, ranks, strict=True):
        torch.save(saved, tmp_path / f"rank{number}.pt")
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert any("taken as ranks 0 to 3" in notice for notice in report.notices)


def test_names_without_numbers_are_taken_in_the_order_given(tmp_path):
    model, optimizer, ranks = language_ranks(3)
    paths = [tmp_path / f"{name}.pt" for name in ("west", "east", "north")]
    for path, saved in zip(paths, ranks, strict=True):
        torch.save(saved, path)
    assert_matches(converted(paths, tmp_path)[0], model, optimizer)
    assert "is not rank" in refusal(paths[::-1], tmp_path)


def test_stray_files_are_passed_over(tmp_path):
    model, optimizer, ranks = language_ranks()
    source = tmp_path / "source"
    paths = save_all(source, ranks)
    for name in ("notes.txt", "._shard0.pt", "data.bin", "events.out.tfevents.1", "logs/todo.pt", "logs/rank0.log"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("not a checkpoint")
    shutil.copy(paths[0], source / "shard0.pt.bak")
    save_all(source, [{"cpu": torch.get_rng_state(), "numpy": np.random.get_state()}] * 4, "rng_state_{}.pth")
    torch.save({"mean": torch.zeros(3), "std": torch.ones(3)}, source / "stats.pt")
    torch.save(torch.zeros(3), source / "samples.pt")
    torch.save(argparse.Namespace(lr=1), source / "training_args.bin")
    (source / "loop").symlink_to(source)
    for named in (source, sorted(source.glob("[!.l]*")), source / "*.pt"):
        output, report = converted(named, tmp_path)
        assert_matches(output, model, optimizer)
        assert str(source / "stats.pt") in report.ignored_files


def test_weights_metadata_optimizer_and_scheduler_in_files_of_their_own(tmp_path):
    model, optimizer, ranks = language_ranks()
    source = tmp_path / "source"
    paths = save_all(source, [saved["model"] for saved in ranks], "model_500_{}.pt")
    save_all(source, [{"opt": saved["optimizer"], "epoch": 2} for saved in ranks], "optim_500_{}.pt")
    save_all(source, [ranks[0]["meta"]], "metadata_500.pt")
    save_all(source, [{"last_epoch": 7}], "scheduler_500.pt")
    for named in (source, paths[2]):
        output, _ = converted(named, tmp_path)
        assert_matches(output, model, optimizer)
        assert output["extra"] == {"epoch": 2, "scheduler": {"last_epoch": 7}}


@pytest.mark.parametrize("separate", [False, True])
def test_a_generator_and_a_discriminator_in_one_folder(separate, tmp_path):
    runs = {"generator": language_ranks(seed=1), "discriminator": language_ranks(seed=2)}
    for name, (_, _, ranks) in runs.items():
        if separate:
            save_all(tmp_path, [saved.pop("optimizer") for saved in ranks], f"{name}_optimizer.rank{{}}.pt")
        save_all(tmp_path, ranks, f"{name}.rank{{}}.pt")
    message = refusal(tmp_path, tmp_path)
    assert "2 checkpoints" in message and "generator.rank0.pt" in message and "discriminator.rank0.pt" in message
    for name, (model, optimizer, _) in runs.items():
        assert_matches(converted(tmp_path / f"{name}.rank1.pt", tmp_path)[0], model, optimizer)
        assert_matches(converted(tmp_path / f"{name}*", tmp_path)[0], model, optimizer)


def test_several_steps_in_one_folder(tmp_path):
    runs = {step: language_ranks(steps=step) for step in (1, 2)}
    for step, (_, _, ranks) in runs.items():
        save_all(tmp_path, ranks, f"checkpoint{step}_{{}}.pt")
    assert "2 checkpoints" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path / "checkpoint2_0.pt", tmp_path)[0], *runs[2][:2])


def test_whole_files_with_numbers_are_checkpoints_and_not_ranks(tmp_path):
    runs = [support.language(steps=steps) for steps in (1, 2, 3)]
    models = save_all(tmp_path, [model.state_dict() for model, _ in runs], "model_{}.pt")
    optimizers = save_all(tmp_path, [optimizer.state_dict() for _, optimizer in runs], "optimizer_{}.pt")
    assert "3 checkpoints" in refusal(tmp_path, tmp_path)
    assert "3 checkpoints" in refusal(models, tmp_path)
    assert_matches(converted(models[1], tmp_path)[0], runs[1][0])
    assert_matches(converted([models[1], optimizers[1]], tmp_path)[0], *runs[1])


def test_saves_of_a_run_on_one_rank_are_not_taken_for_ranks(tmp_path):
    runs = [language_ranks(1, steps=steps) for steps in (1, 2)]
    paths = save_all(tmp_path, [ranks[0] for _, _, ranks in runs], "checkpoint_{}.pt")
    assert "2 checkpoints" in refusal(tmp_path, tmp_path)
    assert_matches(converted(paths[1], tmp_path)[0], *runs[1][:2])


def test_an_optimizer_of_another_step_is_not_paired(tmp_path):
    model, optimizer = support.language()
    torch.save(model.state_dict(), tmp_path / "model_200.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer_100.pt")
    assert "optimizer_100.pt" in refusal(tmp_path, tmp_path)


def test_a_link_to_the_newest_save_is_no_second_checkpoint(tmp_path):
    model, _ = support.language()
    torch.save(model.state_dict(), tmp_path / "epoch3.pt")
    (tmp_path / "last.pt").symlink_to("epoch3.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model)


def test_two_models_side_by_side_in_one_file_need_both_keys(tmp_path):
    runs = {"G": language_ranks(seed=1), "D": language_ranks(seed=2)}
    save_all(tmp_path, [{f"{n}_{key}": v for n, run in runs.items() for key, v in run[2][r].items()} for r in range(4)])
    assert "G_model, D_model" in refusal(tmp_path, tmp_path)
    assert "optimizer_key=" in refusal(tmp_path, tmp_path, key="D_model")
    assert "G_model\n  D_model" in refusal(tmp_path, tmp_path, key="E_model")
    output, report = converted(tmp_path, tmp_path, key="D_model", optimizer_key="D_optimizer")
    assert_matches(output, *runs["D"][:2])
    assert output["extra"] == {}
    assert [item.partition(":")[0] for item in report.not_kept] == ["G_model", "G_optimizer"]
    convert(tmp_path, tmp_path / "out.safetensors", key="G_model")


@pytest.mark.parametrize("key", ["nets.1", "nets[1]", "nets/1/model"])
def test_a_model_in_a_branch_of_its_own_has_that_branchs_optimizer(key, tmp_path):
    first, second = language_ranks(seed=1), language_ranks(seed=2)
    save_all(tmp_path, [{"nets": list(pair)} for pair in zip(first[2], second[2], strict=True)])
    assert_matches(converted(tmp_path, tmp_path, key=key)[0], *second[:2])


class Settings(dict):
    pass


class Recipe:
    def __init__(self):
        self.width, self.itself = 3, self


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("protocol", [2, 5])
def test_extra_is_the_rest_of_the_envelope_as_plain_data(protocol, tmp_path):
    model, optimizer, ranks = language_ranks()
    plain = {"n": -(2**70), "x": float("inf"), 3: (b"", b"\xff", None), "set": {1}, "size": torch.Size([2]), "z": 1j}
    plain |= {"milestones": collections.Counter([3, 3]), "dtype": torch.float16, "text": "é\n", "empty": {}}
    foreign = {
        "args": argparse.Namespace(lr=np.float32(0.5), out=pathlib.Path("a/b"), device=torch.device("cuda:1")),
        "settings": Settings(a=collections.defaultdict(list, b=[1])),
        "pair": Pair(1, collections.deque([2])),
        "recipe": Recipe(),
        "range": range(3),
        "array": np.arange(6, dtype=">i4").reshape(2, 3).T,
    }
    envelopes = [
        Settings(state=(saved, "more"), master=saved["model"]["flat_param_0"] * 2, **foreign, plain=plain)
        for saved in ranks
    ]
    save_all(tmp_path, envelopes, pickle_protocol=protocol)
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"].pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert output["extra"] == {
        "state": (None, "more"),
        "args": {"lr": 0.5, "out": "a/b", "device": "cuda:1"},
        "settings": {"a": {"b": [1]}},
        "pair": (1, [2]),
        "recipe": {"width": 3},
        "plain": plain,
    }
    assert type(output["extra"]["plain"]["milestones"]) is collections.Counter
    assert {item.partition(":")[0] for item in report.not_kept} == {"master", "recipe", "recipe.itself", "range"}


def test_counters_beside_bare_weights_go_to_extra(tmp_path):
    model, optimizer = support.language()
    torch.save({**model.state_dict(), "epoch": 3, "optimizer": optimizer.state_dict()}, tmp_path / "mixed.pt")
    output, _ = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert output["extra"] == {"epoch": 3}


@pytest.mark.parametrize("prefix", ["module.", "_module.", "_orig_mod.module."])
def test_prefixes_come_off_unless_the_model_has_them(prefix, tmp_path):
    model, _ = support.language()
    torch.save({prefix + name: tensor for name, tensor in model.state_dict().items()}, tmp_path / "model.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model)
    holder = torch.nn.ModuleDict({"module": model})
    torch.save(holder.state_dict(), tmp_path / "model.pt")
    assert_matches(converted(tmp_path, tmp_path, model=holder)[0], holder)


def test_the_model_shows_the_child_that_checkpoint_wrapper_inserted(tmp_path):
    model, _ = support.language()
    weights = {name.replace("layers.1.", "layers.1.module."): tensor for name, tensor in model.state_dict().items()}
    torch.save(weights, tmp_path / "model.pt")
    assert_matches(converted(tmp_path, tmp_path, model=model)[0], model)


@pytest.mark.parametrize("order", [[0, 1, 2, 0, 1, 2], [0, 0, 1, 1, 2, 2]])
def test_the_replicas_of_hybrid_sharding(order, tmp_path):
    model, optimizer, ranks = language_ranks(3)
    paths = save_all(tmp_path, [ranks[rank] for rank in order])
    output, report = converted(tmp_path, tmp_path)
    assert_matches(output, model, optimizer)
    assert "2 replicas" in report.notices[0]
    torch.save(language_ranks(3, seed=1)[2][2], paths[5])
    assert "too many" in refusal(tmp_path, tmp_path)


def test_the_suffix_may_say_what_a_file_holds(tmp_path):
    model, optimizer, ranks = language_ranks()
    for key in ("optimizer", "meta", "model"):
        paths = save_all(tmp_path, [saved[key] for saved in ranks], "ckpt_100_rank{}." + key)
    assert_matches(converted(paths[0], tmp_path)[0], model, optimizer)


@pytest.mark.parametrize("suffix", ["json", "pkl"])
@pytest.mark.parametrize("form", ["one rank's", "each rank's", "a list"])
def test_metadata_that_torch_did_not_save(suffix, form, tmp_path):
    model, optimizer, ranks = language_ranks()
    metadata = [saved.pop("meta") for saved in ranks]
    paths = save_all(tmp_path, ranks)
    files = {"one rank's": {"": metadata[0]}, "each rank's": dict(enumerate(metadata)), "a list": {"": metadata}}
    for number, content in files[form].items():
        path = tmp_path / f"metadata{number}.{suffix}"
        path.write_bytes(json.dumps(content, indent=1).encode() if suffix == "json" else pickle.dumps(content))
    for named in (tmp_path, paths[1]):
        assert_matches(converted(named, tmp_path)[0], model, optimizer)
    path.write_bytes(path.read_bytes()[:-20])
    assert refusal(tmp_path, tmp_path).startswith(f"{path}: is ")


def test_a_plain_pickle_of_weights_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(support.language()[0].state_dict()))
    assert "pickle.load" in refusal(tmp_path / "model.pkl", tmp_path)


BUNDLES = {
    "a list of ranks": lambda ranks: ranks,
    "a dict of ranks": lambda ranks: {"ranks": dict(reversed(list(enumerate(ranks))))},
    "a list of each": lambda ranks: {f"shard_{key}": [saved[key] for saved in ranks] for key in ranks[0]},
    "one rank's metadata": lambda ranks: {"shards": [{**saved, "meta": None} for saved in ranks], **ranks[0]["meta"]},
}


@pytest.mark.parametrize("bundle", BUNDLES.values(), ids=BUNDLES)
def test_all_ranks_in_one_file(bundle, tmp_path):
    model, optimizer, ranks = language_ranks()
    torch.save(bundle(ranks), tmp_path / "all.pt")
    assert_matches(converted(tmp_path, tmp_path)[0], model, optimizer)
    torch.save(bundle(ranks[:-1]), tmp_path / "all.pt")
    assert "rank 3 is missing" in refusal(tmp_path, tmp_path)
    torch.save(bundle(ranks[::-1]), tmp_path / "all.pt")
    assert "is not rank" in refusal(tmp_path, tmp_path)


def test_a_list_of_models_is_not_taken_for_ranks(tmp_path):
    torch.save({"nets": [language_ranks(2, seed=seed)[2][0] for seed in (1, 2)]}, tmp_path / "all.pt")
    assert "2 models" in refusal(tmp_path, tmp_path)
    torch.save([support.language(seed=seed)[0].state_dict() for seed in (1, 2)], tmp_path / "all.pt")
    assert "2 models" in refusal(tmp_path, tmp_path)


def test_a_modules_extra_state_is_kept(tmp_path):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    torch.save(Counting(2, 2).state_dict(), tmp_path / "model.pt")
    assert converted(tmp_path, tmp_path)[0]["model"]["_extra_state"] == {"calls": 3}
