"""Which of the files in and around a trainer's folder are the checkpoint's: for reading, replacing and verifying."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from compat.checkpoint import convert, load, save, verify
from tests.checkpoint.support import assert_same_bits, converted, refusal, save_all, trained


def network(steps=2):
    torch.manual_seed(steps)
    return trained(torch.nn.Linear(3, 4), steps=steps)


def trainers_folder(folder, steps=2):
    """The files that transformers' Trainer saves."""
    model, optimizer = network(steps)
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save({"last_epoch": steps}, folder / "scheduler.pt")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": steps}))
    (folder / "generation_config.json").write_text(json.dumps({"max_length": steps}))
    return folder


@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "of another step"])
@pytest.mark.parametrize(
    ("file", "word"),
    [("optimizer.pt", "optimizer"), ("scheduler.pt", "scheduler"), ("generation_config.json", "generation_config")],
)
def test_a_copy_verifies_only_with_every_file(file, word, is_removed, tmp_path):
    source = trainers_folder(tmp_path / "source")
    copy = shutil.copytree(source, tmp_path / "copy")
    assert verify(source, copy).differences == []
    (copy / file).unlink()
    if not is_removed:
        shutil.copy(trainers_folder(tmp_path / "other", steps=3) / file, copy)
    assert word in verify(source, copy).differences[0]


def test_the_weights_alone_verify_under_the_sources_name(tmp_path):
    source = trainers_folder(tmp_path / "source")
    convert(source, tmp_path / "out/model.safetensors")
    assert verify(source, tmp_path / "out").differences == []


def test_our_output_verifies_beside_another_steps_training_state(tmp_path):
    source, other = trainers_folder(tmp_path / "source"), trainers_folder(tmp_path / "other", steps=3)
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    for folder in (source, other):
        (folder / "model.safetensors").unlink()
    convert(source, other / "pytorch_model.bin")
    assert verify(source, other).differences == []


def test_a_trainers_weights_are_not_replaced_by_the_file_beside_them(tmp_path):
    source = trainers_folder(tmp_path / "source")
    torch.save(network(3)[0].state_dict(), source / "ema.pt")
    assert "2 checkpoints" in refusal(source, source, "model.safetensors", overwrite=True)


@pytest.mark.parametrize("suffix", [".pt", ""])
def test_one_step_of_a_run_is_not_replaced_by_another(suffix, tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step_{step}{suffix}", *network(step))
    assert "2 checkpoints" in refusal(tmp_path, tmp_path, f"step_2{suffix}", overwrite=True)


def test_an_earlier_output_in_the_source_folder_is_replaced(tmp_path):
    source = trainers_folder(tmp_path / "source")
    convert(source, source / "half.safetensors")
    convert(source, source / "half.safetensors", dtype="float16", overwrite=True)
    assert load_file(source / "half.safetensors")["weight"].dtype == torch.float16


def test_the_last_weights_of_a_run_do_not_get_an_earlier_steps_optimizer(tmp_path):
    (trainers_folder(tmp_path / "run/checkpoint-2") / "model.safetensors").unlink()
    save_file(network(3)[0].state_dict(), tmp_path / "run/model.safetensors")
    output, report = converted(tmp_path / "run", tmp_path)
    assert "optimizer" not in output and any("checkpoint-2" in notice for notice in report.notices)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_save_over_lightnings_folder_loads_its_own_counters(tmp_path):
    dcp.save({"state_dict": network()[0].state_dict()}, checkpoint_id=tmp_path / "last")
    torch.save({"epoch": 7, "global_step": 700}, tmp_path / "last/meta.pt")
    save(tmp_path / "last", *network(3), extra={"epoch": 9})
    assert load(tmp_path / "last", *network()) == {"epoch": 9}


def test_a_file_beside_a_save_does_not_override_its_extra(tmp_path):
    save(tmp_path / "model.pt", *network(), extra={"scheduler": {"last_epoch": 9}})
    torch.save({"last_epoch": 2}, tmp_path / "scheduler.pt")
    assert load(tmp_path, *network())["scheduler"] == {"last_epoch": 9}


@pytest.mark.parametrize("pattern", ["sdp_0{}.pt", "meta_model_{}.pt"])
def test_a_scripts_checkpoint_under_a_trainers_name(pattern, tmp_path):
    saves = [{"model": model.state_dict(), "optimizer": adam.state_dict()} for model, adam in map(network, (1, 2))]
    output, report = converted(save_all(tmp_path / "run", saves, pattern)[1], tmp_path)
    assert_same_bits(output["model"], saves[1]["model"])
    assert report.framework is None and "param_names" not in output["optimizer"]["param_groups"][0]
