"""One command on the folder of each of today's trainers. The trainers wrote the fixtures themselves."""

import json
import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from compat.checkpoint import convert, find, inspect, verify
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import model_of
from tests.checkpoint.support import FIXTURES, assert_same_bits, converted, refusal, save_all

TRAINER = "transformers' Trainer"
# The trainer, the ranks that wrote the weights, and what must reach `extra`.
CASES = {
    "verl_fsdp1": ("verl", 2, "extra_state"),
    "verl_fsdp2": ("verl", 2, "extra_state"),
    "torchtitan_nested": ("torchtitan", 2, "train_state lr_scheduler"),
    "torchtitan_flat": ("torchtitan", 2, "train_state lr_scheduler"),
    "torchtitan_040": ("torchtitan", 2, "train_state lr_scheduler"),
    "torchtitan_last": (None, 2, ""),
    "torchtitan_last_hf": (None, 1, ""),
    "torchtune_flat_hf": ("torchtune", 1, "epochs_run"),
    "torchtune_flat_meta": ("torchtune", 1, "epochs_run"),
    "torchtune_epoch": ("torchtune", 1, "epochs_run dataloader"),
    "torchtune_dist": ("torchtune", 2, "epochs_run dataloader"),
    "fairseq2_fsdp1": ("fairseq2", 2, "trainer"),
    "fairseq2_fsdp2": ("fairseq2", 2, "trainer"),
    "fairseq2_old": ("fairseq2", 1, "_step_nr _lr_scheduler"),
    "lightning_fsdp_sharded": ("Lightning", 2, "global_step lr_schedulers hyper_parameters"),
    "lightning_model_parallel": ("Lightning", 2, "global_step lr_schedulers"),
    "lightning_fsdp_full": ("Lightning", 1, "global_step lr_schedulers"),
    "fabric_fsdp_sharded": ("Lightning", 2, "step scheduler"),
    "accelerate_fsdp1_sharded": ("accelerate", 2, "scheduler random_states"),
    "accelerate_fsdp2_full": ("accelerate", 1, "scheduler random_states"),
    "hf_trainer_plain": (TRAINER, 1, "scheduler trainer_state"),
    "hf_trainer_fsdp1_full": (TRAINER, 1, "scheduler trainer_state"),
    "hf_trainer_fsdp2_sharded": (TRAINER, 2, "scheduler trainer_state"),
}
WITHOUT_NAMES = ("hf_trainer_plain", "lightning_fsdp_full")
# Each is a variant of a case that the default suite has.
SLOW = ("fairseq2_old", "torchtitan_040", "torchtune_flat_meta", "lightning_model_parallel", "hf_trainer_fsdp1_full")
TRANSLATED = ("torchtune_flat_hf", "torchtune_flat_meta", "torchtune_epoch")


def unpacked(name, folder):
    """The checkpoint, and what was saved into it."""
    with tarfile.open(FIXTURES / "trainers" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    expected = torch.load(folder / "expected.pt")
    return folder / "input" / expected["source"], expected


def weights_of(expected):
    return expected.get("model_as_saved") or expected["model"]


def state_by_name(optimizer):
    groups = optimizer["param_groups"]
    pairs = (
        pair
        for group in groups
        for pair in zip(group.get("param_names", group["params"]), group["params"], strict=True)
    )
    return {name: optimizer["state"][key] for name, key in pairs}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_one_command_gives_everything(name, tmp_path):
    source, expected = unpacked(name, tmp_path)
    output, report = converted(source, tmp_path)
    trainer, ranks, keys = CASES[name]
    assert (report.framework, report.ranks) == (trainer, ranks)
    assert_same_bits(output["model"], weights_of(expected))
    assert set(keys.split()) <= output["extra"].keys()
    if name in WITHOUT_NAMES:
        assert any("model=" in notice for notice in report.notices)
    elif expected["optimizer"] is not None and name not in TRANSLATED:
        state = state_by_name(output["optimizer"])
        assert state.keys() == expected["optimizer"]["state"].keys()
        for parameter, entry in expected["optimizer"]["state"].items():
            assert torch.equal(state[parameter]["exp_avg_sq"], entry["exp_avg_sq"]), parameter
    in_run = next(found for found in find(tmp_path / "input") if inspect(found).files[0] == report.files[0])
    convert(source, tmp_path / "out.pt")
    assert verify(in_run, tmp_path / "out.pt")


@pytest.mark.parametrize("name", TRANSLATED)
def test_torchtunes_moments_follow_its_converted_weights(name, tmp_path):
    """Each value of a weight is distinct, so it shows where torchtune has moved that element."""
    source, expected = unpacked(name, tmp_path)
    output, _ = converted(source, tmp_path)
    trained = expected["model"]
    values = torch.cat([tensor.flatten() for tensor in trained.values()]).tolist()
    moments = torch.cat([expected["optimizer"]["state"][key]["exp_avg"].flatten() for key in trained]).tolist()
    moment_of = dict(zip(values, moments, strict=True))
    matrices = {key: entry for key, entry in state_by_name(output["optimizer"]).items() if entry["exp_avg"].dim() == 2}
    assert len(matrices) == 9
    for key, entry in matrices.items():
        assert entry["exp_avg"].flatten().tolist() == [moment_of[v] for v in output["model"][key].flatten().tolist()]


def test_torchtunes_one_recipe_state_belongs_to_one_epoch(tmp_path):
    source, _ = unpacked("torchtune_flat_hf", tmp_path)
    shutil.copy(source / "hf_model_0001_0.pt", source / "hf_model_0001_1.pt")
    first, last = (inspect(found) for found in find(source))
    assert first.optimizer is not None and last.optimizer is None
    assert any("another save" in notice for notice in last.notices)


@pytest.mark.parametrize("gone", [0, 1, 2])
def test_torchtunes_files_with_one_missing(gone, tmp_path):
    source, expected = unpacked("torchtune_flat_hf", tmp_path)
    weights = weights_of(expected)
    pieces = [
        {key: weights[key] for key in keys} for keys in (list(weights)[:5], list(weights)[5:-1], ["lm_head.weight"])
    ]
    paths = save_all(source, [{}, *pieces], "hf_model_{:04}_0.pt")
    paths.pop(0).unlink()
    assert_same_bits(converted(source, tmp_path)[0]["model"], weights)
    paths[gone].unlink()
    assert "missing" in refusal(source, tmp_path, weights_only=True)


@pytest.mark.parametrize("name", ["verl_fsdp2", "hf_trainer_fsdp1_full", "torchtune_epoch"])
def test_the_config_and_the_tokenizer_are_found(name, tmp_path):
    source, expected = unpacked(name, tmp_path)
    convert(source, tmp_path / "model", format="transformers")
    assert json.loads((tmp_path / "model/config.json").read_text())["hidden_size"] == 8
    assert (tmp_path / "model/tokenizer.json").read_bytes() == next(source.rglob("tokenizer.json")).read_bytes()
    assert_same_bits(load_file(tmp_path / "model/model.safetensors"), weights_of(expected))


def test_a_checkpoint_without_a_config_asks_for_one(tmp_path):
    source, _ = unpacked("hf_trainer_fsdp2_sharded", tmp_path)
    assert "config=" in refusal(source, tmp_path, "model", format="transformers")


def test_two_models_of_accelerate_each_get_their_optimizer(tmp_path):
    source, expected = unpacked("accelerate_two_models", tmp_path)
    assert "2 checkpoints" in refusal(source, tmp_path)
    for found, index in zip(find(source), ("", "_1"), strict=True):
        names = {file.rpartition("/")[2] for file in inspect(found).files}
        assert {f"model{index}.safetensors", f"optimizer{index}.bin", f"scheduler{index}.bin"} <= names
    assert_same_bits(converted(source / "model.safetensors", tmp_path)[0]["model"], expected["model"])


def test_one_ranks_slices_for_hugging_face_are_no_model(tmp_path):
    source, _ = unpacked("torchtitan_last_hf", tmp_path)
    assert "one rank's slices" in refusal(next(source.glob("sharded/*")), tmp_path)


@pytest.mark.parametrize("gone", ["model/pp_00/tp_00/sdp_01.pt", "model/pp_00/tp_00/sdp_00.pt"])
@pytest.mark.parametrize("also_gone", [[], ["optimizer", "trainer"]])
def test_a_missing_slice_of_fairseq2(gone, also_gone, tmp_path):
    source, _ = unpacked("fairseq2_fsdp2", tmp_path)
    (source / gone).unlink()
    for folder in also_gone:
        shutil.rmtree(source / folder)
    assert "missing" in refusal(source, tmp_path, weights_only=True)


def test_slices_of_fairseq2_with_buffers_and_tensor_parallelism(tmp_path):
    model = model_of({"up.weight": (10, 4), "down.weight": (4, 10), "mask_embed": (4,)})
    whole = model.state_dict() | {"positions": torch.arange(5.0)}
    dims = {"up.weight": 0, "down.weight": 1}
    for part in range(2):
        own = {name: t.chunk(2, dims[name])[part] if name in dims else t for name, t in whole.items()}
        ranks = [
            {name: t if name == "positions" else t.chunk(2)[rank].clone() for name, t in own.items()}
            for rank in range(2)
        ]
        save_all(tmp_path / f"step_1/model/pp_00/tp_0{part}", ranks, "sdp_{:02}.pt")
    plan = dims | {"*": "replicated"}
    assert_same_bits(converted(tmp_path / "step_1", tmp_path, tensor_parallel=plan)[0]["model"], whole)
    assert "missing" in refusal(tmp_path / "step_1/model/pp_00/tp_00", tmp_path)


def test_a_flattened_optimizer_of_replicas_keeps_its_groups_and_their_order(tmp_path):
    model = model_of({f"block{number}.{leaf}": (4, 4) for number in range(4) for leaf in ("weight", "bias")})
    parameters = list(model.parameters())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0.0}]
    model, optimizer = support.trained(model, torch.optim.AdamW(groups))

    def save(rank):
        flat = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
        dcp.save({"model": model.state_dict(), "optimizer": flat}, checkpoint_id=tmp_path / "step")

    run_ranks(save, 2)
    output, _ = converted(tmp_path / "step", tmp_path)
    assert list(output["model"]) == list(model.state_dict())
    support.assert_matches(output, model, optimizer)


@pytest.mark.parametrize("name", ["model_fsdp_{}.pt", "hsdp_{:02}.pt", "model_sdp_{:02}.pt"])
def test_whole_models_that_are_named_a_little_like_slices(name, tmp_path):
    epochs = [{"fc.weight": torch.randn(3, 4)} for _ in range(3)]
    paths = save_all(tmp_path / "run", epochs, name)
    assert len(find(tmp_path / "run")) == 3
    assert_same_bits(converted(paths[2], tmp_path)[0]["model"], epochs[2])


def test_fairseq2s_readers_show_a_missing_last_part(tmp_path):
    save_all(
        tmp_path / "step_2/model/pp_00/tp_00", [{"up.weight": torch.randn(2, 4)} for _ in range(2)], "sdp_{:02}.pt"
    )
    save_all(tmp_path / "step_2/trainer", [{"_step_nr": 2}] * 4, "rank_{:02}.pt")
    assert "taken for replicas" in " ".join(inspect(tmp_path / "step_2").assumed)
    save_all(tmp_path / "step_2/data_reader", [{"position": 1}] * 2, "dp_{:02}.pt")
    assert "from 4 ranks" in refusal(tmp_path / "step_2", tmp_path)


def test_torchtunes_last_file_with_only_the_end_of_a_tied_model(tmp_path):
    source, expected = unpacked("torchtune_flat_hf", tmp_path)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    torch.save(
        {key: t for key, t in weights_of(expected).items() if "layers" in key or "embed" in key},
        source / "hf_model_0001_0.pt",
    )
    assert "last norm" in refusal(source, tmp_path, weights_only=True)


def test_torchtunes_state_is_translated_and_checked_when_it_is_named(tmp_path):
    source, _ = unpacked("torchtune_flat_hf", tmp_path)
    want = state_by_name(converted(source, tmp_path)[0]["optimizer"])
    shutil.copy(source / "hf_model_0001_0.pt", source / "hf_model_0001_1.pt")
    assert "another save" in refusal([source / "hf_model_0001_1.pt", source / "recipe_state.pt"], tmp_path)
    (source / "hf_model_0001_0.pt").rename(source / "final.pt")
    got = state_by_name(converted([source / "final.pt", source / "recipe_state.pt"], tmp_path)[0]["optimizer"])
    assert_same_bits(*({name: entry["exp_avg"] for name, entry in state.items()} for state in (got, want)))


@pytest.mark.parametrize("gone", ["optimizer_1.bin", "model_1.safetensors"])
def test_unequal_numbers_of_models_and_optimizers_are_not_paired(gone, tmp_path):
    source, _ = unpacked("accelerate_two_models", tmp_path)
    (source / gone).unlink()
    assert "nothing says which" in refusal(find(source)[0], tmp_path)
    assert converted([source / "model.safetensors", source / "optimizer.bin"], tmp_path)[0]["optimizer"]


def test_the_final_model_does_not_get_the_state_of_an_earlier_step(tmp_path):
    source, _ = unpacked("hf_trainer_plain", tmp_path)
    (earlier := source / "checkpoint-1").mkdir()
    for name in ("optimizer.pt", "scheduler.pt"):
        (source / name).rename(earlier / name)
    output, report = converted(source, tmp_path)
    assert not output.get("optimizer") and "scheduler" not in output["extra"]
    assert "checkpoint-1" in " ".join(report.notices)


def test_the_own_envelope_names_the_counters_that_it_lacks(tmp_path):
    source, _ = unpacked("lightning_fsdp_sharded", tmp_path)
    report = convert(source, tmp_path / "own.pt", keep_layout=True)
    assert "epoch" in report.extra and "epoch" not in torch.load(tmp_path / "own.pt", weights_only=False)
    assert any("epoch" in line and "another file" in line for line in report.not_kept)
