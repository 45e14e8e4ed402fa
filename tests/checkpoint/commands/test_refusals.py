"""Every refusal names the file, the cause and the next step, and leaves all files as they were."""

import os
import shutil
import zipfile

import pytest
import torch
from torch import nn

from compat.checkpoint import convert
from compat.checkpoint.policy import limits
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, language_ranks, refusal, save_all

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture(params=["out.pt", "out.safetensors", "out"])
def refuse(request, tmp_path):
    return lambda **options: refusal(tmp_path, tmp_path, request.param, **options)


@pytest.fixture(params=[True, False], ids=["zip", "old container"])
def paths(request, tmp_path):
    return save_all(tmp_path, language_ranks()[2], _use_new_zipfile_serialization=request.param)


@pytest.mark.parametrize(
    ("gone", "words"), [([0], "rank 0 is"), ([2], "rank 2 is"), ([3], "rank 3 is"), ([1, 2, 3], "ranks 1, 2, 3 are")]
)
def test_a_missing_shard(gone, words, paths, refuse):
    for rank in gone:
        paths[rank].unlink()
    assert f"{words} missing" in refuse()


@pytest.mark.parametrize("name", ["shard2.pt", "shard01.pt", "shard4.pt", "shard1 (1).pt"])
def test_a_doubled_shard(name, paths, refuse):
    shutil.copy(paths[1], paths[1].with_name(name))
    assert name in refuse()


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.99])
def test_a_truncated_shard(fraction, paths, refuse):
    os.truncate(paths[1], int(paths[1].stat().st_size * fraction))
    assert refuse().startswith(f"{paths[1]}: ")


def test_swapped_shards(paths, refuse):
    first, last = paths[0].read_bytes(), paths[3].read_bytes()
    paths[0].write_bytes(last)
    paths[3].write_bytes(first)
    assert "is not rank 0" in refuse()


def test_swapped_shards_without_metadata(tmp_path):
    save_all(tmp_path, [saved["model"] for saved in language_ranks()[2][::-1]])
    assert "has values where that rank has padding" in refusal(tmp_path, tmp_path, model=models.Language)


def flip_a_bit(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + tensor.nbytes - 1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("where", ["weights", "padding", "buffer", "moment"])
def test_a_flipped_bit(where, tmp_path, refuse):
    ranks = language_ranks()[2]
    paths, rank = save_all(tmp_path, ranks), 3 if where == "padding" else 2
    tensors = {"buffer": ranks[rank]["model"]["position"], "moment": ranks[rank]["optimizer"]["state"][1]["exp_avg"]}
    flip_a_bit(paths[rank], tensors.get(where, ranks[rank]["model"]["flat_param_0"]))
    assert refuse().startswith(f"{paths[rank]}: is corrupt")


def test_weights_are_rescued_from_a_file_with_corrupt_optimizer_state(tmp_path):
    model, _, ranks = language_ranks()
    flip_a_bit(save_all(tmp_path, ranks)[2], ranks[2]["optimizer"]["state"][1]["exp_avg"])
    assert_matches(converted(tmp_path, tmp_path, weights_only=True)[0], model)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_of_another_step(rank, paths, refuse):
    torch.save(language_ranks(steps=1)[2][rank], paths[rank])
    message = refuse()
    assert message.startswith(f"{paths[rank]}: ") and "step" in message


@pytest.mark.parametrize("mark", [{"global_step": 9}, {"run_id": "b"}, {"scheduler": {"last_epoch": 9}}])
def test_a_shard_of_another_run_without_an_optimizer(mark, tmp_path, refuse):
    usual = {"global_step": 1, "run_id": "a", "scheduler": {"last_epoch": 1}}
    ranks = [{"model": saved["model"], "meta": saved["meta"], **usual} for saved in language_ranks()[2]]
    ranks[2] |= mark
    paths = save_all(tmp_path, ranks)
    assert refuse().startswith(f"{paths[2]}: does not belong")


def test_a_shard_with_another_learning_rate(paths, refuse):
    saved = language_ranks(seed=5)[2][1]
    saved["optimizer"]["param_groups"][0]["lr"] = 0.5
    torch.save(saved, paths[1])
    assert refuse().startswith(f"{paths[1]}: does not belong")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_shard_of_another_world_size(rank, paths, refuse):
    torch.save(language_ranks(3)[2][rank], paths[rank])
    message = refuse()
    assert message.startswith(f"{paths[rank]}: ") and "world size" in message


@pytest.mark.parametrize("ranks", [[0], [2], [0, 1, 2, 3]])
def test_a_git_lfs_pointer(ranks, paths, refuse):
    for rank in ranks:
        paths[rank].write_text(LFS_POINTER)
    assert f"{paths[ranks[0]]}: is a Git LFS pointer" in refuse()


def test_a_damaged_optimizer_file_is_not_taken_for_a_stray_one(tmp_path):
    model, _ = support.language()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    (tmp_path / "optimizer.pt").write_bytes(b"")
    assert "optimizer.pt" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path, tmp_path, weights_only=True)[0], model)


def test_a_dangling_link(paths, refuse):
    paths[3].unlink()
    paths[3].symlink_to("gone")
    assert f"{paths[3]}: is a link" in refuse()


@pytest.mark.parametrize(
    ("saved", "system"),
    [
        ({"model": {"_flat_param": torch.ones(4), "layer._flat_param": torch.ones(2)}}, "torch's own FSDP"),
        ({"_fsdp_wrapped_module._flat_param": torch.ones(4)}, "torch's own FSDP"),
        ({"optimizer_state_dict": {"zero_stage": 2, "single_partition_of_fp32_groups": [torch.ones(4)]}}, "DeepSpeed"),
        ({"module": {"a.weight": torch.ones(0)}, "ds_version": "0.9"}, "DeepSpeed"),
        ({"model": {"a._fsdp_shard.weight": torch.ones(2)}, "shard_metadata": {"shard_info": {"": {}}}}, "torch_xla"),
    ],
)
def test_shards_of_another_system(saved, system, tmp_path):
    save_all(tmp_path, [saved, saved], "rank_{}.pt")
    assert system in refusal(tmp_path, tmp_path)


@pytest.mark.parametrize("weight", [torch.eye(2).to_sparse(), torch.empty(2, device="meta")])
def test_tensors_that_are_not_their_bytes(weight, tmp_path):
    torch.save({"weight": weight, "bias": torch.ones(2)}, tmp_path / "model.pt")
    assert "weight is not a dense tensor" in refusal(tmp_path, tmp_path)


def test_views_that_conjugate_or_negate(tmp_path):
    values = torch.randn(3, 2, dtype=torch.complex64)
    views = {"weight": values, "conjugate": values.conj().T, "negative": values.clone().conj().imag}
    torch.save(views, tmp_path / "model.pt")
    plain = {name: view.resolve_conj().resolve_neg() for name, view in views.items()}
    assert_same_bits(converted(tmp_path, tmp_path)[0]["model"], plain)


def test_a_pickled_module(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "model.pt")
    assert "state_dict()" in refusal(tmp_path, tmp_path)


def test_a_recompressed_zip(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.tmp")
    with zipfile.ZipFile(tmp_path / "model.tmp") as old, zipfile.ZipFile(tmp_path / "model.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "compression" in refusal(tmp_path, tmp_path)


def test_nothing_there(tmp_path):
    assert "does not exist" in refusal(tmp_path / "gone", tmp_path)
    assert "matches no file" in refusal(tmp_path / "*.pt", tmp_path)
    assert "holds no checkpoint" in refusal(tmp_path, tmp_path)
    os.mkfifo(tmp_path / "model.pt")
    assert "not a regular file" in refusal(tmp_path, tmp_path)


def test_too_many_files(paths, refuse, monkeypatch):
    monkeypatch.setattr(limits, "FILES", 3)
    assert "limit of 3 files" in refuse()


def test_a_wrong_model(tmp_path):
    def reordered():
        model = models.Net()
        model._modules["inp"] = model._modules.pop("inp")
        return model

    model = models.Net()
    save_all(tmp_path, [support.fsdp_rank(model, None, ["", "blk"], rank, 2)["model"] for rank in range(2)])
    assert "another model" in refusal(tmp_path, tmp_path, model=reordered)
    assert "another model" in refusal(tmp_path, tmp_path, model=models.Language)
    assert "has no callable named Gone" in refusal(tmp_path, tmp_path, model=f"{support.MODELS}:Gone")
    assert "ModuleNotFoundError" in refusal(tmp_path, tmp_path, model="no_such_module:build")
    assert_matches(converted(tmp_path, tmp_path, model="tests.checkpoint.fixture_models:Net")[0], model)


def test_the_model_is_built_on_the_meta_device_where_it_can_be(paths, tmp_path):
    devices = []

    def build(reads_values):
        devices.append(torch.zeros(2).device.type)
        return models.Language() if not reads_values or torch.ones(()).item() else None

    assert convert(paths, tmp_path / "a.safetensors", model=lambda: build(False)).notices == []
    assert "meta device" in convert(paths, tmp_path / "b.safetensors", model=lambda: build(True)).notices[0]
    assert devices == ["meta", "meta", "cpu"]
