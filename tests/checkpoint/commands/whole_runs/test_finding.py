"""Which checkpoints a run has, which files are in each, and what each is called."""

import os
import pickle
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from compat.checkpoint import MissingError, convert, find, inspect, load, verify
from compat.checkpoint.sources.survey.naming import step_in
from compat.checkpoint.stores.local import LocalStore
from tests.checkpoint import fixture_models as models
from tests.checkpoint.commands.whole_runs import layouts
from tests.checkpoint.commands.whole_runs.layouts import copy_renamed, saved_at, shards, whole
from tests.checkpoint.sources.torch_fsdp import nets
from tests.checkpoint.sources.torch_fsdp.expectations import assert_as_gathered
from tests.checkpoint.support import FIXTURES, assert_matches, assert_same_bits, converted, save_all

TORCH_FSDP = FIXTURES / "torch_fsdp"


def names(source, **options):
    return [found.name for found in find(source, **options)]


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_each_checkpoint_converts_once(layout, run, states):
    expected = layout(run)
    assert states("convert run -o out/{name}.pt") == dict.fromkeys(expected, "converted")
    for name, content in expected.items():
        assert_matches(torch.load(f"out/{name}.pt"), *content)
    assert sorted(os.listdir("out")) == sorted(f"{name}.pt" for name in expected)


def test_dinov2(run, listed):
    for name in ("0000001", "0000002", "final"):
        copy_renamed(TORCH_FSDP / "dinov2/input", run, "0000001", name)
    (run / "last_checkpoint.rank_0").write_text("model_final.rank_0.pth")
    save_all(run / "eval/training_1", [{"teacher": nets.net().state_dict()}], "teacher_checkpoint.pth")
    saves = ["model_0000001", "model_0000002", "model_final"]
    assert names(run) == ["eval-training_1-teacher_checkpoint", *saves]
    assert "--model" in listed("inspect run")["model_final"]["next_step"]
    entries = listed(f"convert run -o {{name}}.pt --key model --model {nets.__name__}:net_with_two_groups")
    assert list(entries) == saves
    assert_as_gathered(torch.load("model_final.pt"), TORCH_FSDP / "dinov2", nets.net())


def test_verl(run, tmp_path):
    for step in (5, 10):
        for role in ("actor", "critic"):
            copy_renamed(TORCH_FSDP / "verl-hybrid/input", run / f"global_step_{step}" / role)
        torch.save({"_snapshot": {"seed": torch.tensor(1)}}, run / f"global_step_{step}/data.pt")
    save_all(run / "global_step_10/actor/huggingface", [nets.net().state_dict()], "pytorch_model.bin")
    found = {source.name: source for source in find(run)}
    assert list(found) == [
        *("global_step_5-actor", "global_step_5-critic"),
        *("global_step_10-actor", "global_step_10-actor-huggingface", "global_step_10-critic"),
    ]
    output, report = converted(found["global_step_10-actor"], tmp_path, model=nets.net)
    assert_as_gathered(output, TORCH_FSDP / "verl-hybrid", nets.net())
    assert "extra_state" in output["extra"]
    assert {Path(file).parent for file in report.files} == {run / "global_step_10/actor"}


def test_vissl(run, listed):
    for phase in (1, 2, 3):
        for rank, saved in enumerate(saved_at(phase)[2]):
            base = {"model": {"trunk": saved["model"], "heads": {}}, "meta": {"trunk": saved["meta"]}}
            shard = {"type": "shard", "iteration": 7 * phase, "classy_state_dict": {"base_model": base}}
            torch.save(shard, run / f"model_phase{phase}_shard{rank}.torch")
        files = [f"/elsewhere/model_phase{phase}_shard{rank}.torch" for rank in range(2)]
        torch.save({"type": "shard_list", "shards": files}, run / f"model_phase{phase}.torch")
    (run / "checkpoint.torch").symlink_to("model_phase2.torch")
    for file in run.glob("model_phase3_shard*"):
        file.unlink()
    found = {name: (entry["state"], entry["step"]) for name, entry in listed("inspect run").items()}
    assert found == {
        "model_phase1": ("readable", 7),
        "model_phase2": ("readable", 14),
        "model_phase3": ("incomplete", None),
    }
    convert(find(run)[1], "out.pt")
    assert_same_bits(torch.load("out.pt")["model"], {f"trunk.{k}": t for k, t in saved_at(2)[0].state_dict().items()})


def test_expert_files_join_the_shared_one(run, tmp_path):
    for name, value in (("checkpoint_1_10", 1.0), ("checkpoint_1_20", 2.0)):
        envelope = {"optimizer_history": [{"num_updates": int(value)}]}
        shared = {"layers.0.moe_layer.gate.wg.weight": torch.full((2, 3), value)}
        save_all(run, [{"model": shared, **envelope}], f"{name}-shared.pt")
        experts = [{"layers.0.moe_layer.experts.0.fc1.weight": torch.full((4, 3), value + r)} for r in (10, 20)]
        save_all(run, [{"model": own, **envelope} for own in experts], name + "-rank-{}.pt")
    assert names(run) == ["checkpoint_1_10", "checkpoint_1_20"]
    weights = converted(find(run)[1], tmp_path)[0]["model"]
    assert sorted(tensor[0, 0].item() for tensor in weights.values()) == [2, 12, 22]


def test_parts_in_folders_are_one_checkpoint(run):
    for step in (1, 2):
        parts = [{"a.weight": torch.full((2, 2), step + part / 2)} for part in range(2)]
        save_all(run, parts, f"iter_000000{step}/mp_rank_{{:02}}/model_optim_rng.pt")
    assert len(find(run)) == 2
    convert(find(run)[1], "out.pt", tensor_parallel={"*": 0})
    assert torch.load("out.pt")["model"]["a.weight"][:, 0].tolist() == [2, 2, 2.5, 2.5]


def test_a_found_source_goes_to_every_function(run):
    whole(run, 1, "model_1.pt", "optim_1.pt")
    shards(run, "step_STEP/shard{}.pt", (2,))
    first, second = pickle.loads(pickle.dumps(find("run")))
    assert [first, second] == ["run/model_1.pt", "run/step_2"]
    assert inspect(first).files == ["run/model_1.pt", "run/optim_1.pt"]
    convert(first, "out.pt")
    assert verify(first, "out.pt") and not verify(second, "out.pt")
    model = models.Language()
    load(second, model)
    assert_same_bits(model.state_dict(), saved_at(2)[0].state_dict())


def test_globs_files_and_several_folders(run):
    shards(run, "a/step_STEP/shard{}.pt", (1, 2))
    shards(run, "b/step_STEP/shard{}.pt", (1,))
    assert names("run/*/step_2") == ["a-step_2"]
    assert names(["run/a", "run/b", "run/a/step_1"]) == ["a-step_1", "a-step_2", "b-step_1"]
    assert names("run/a/step_1") == names("run/a/step_1/shard1.pt") == ["step_1"]
    assert [inspect(found).ranks for found in find("run/a/*/shard0.pt")] == [2, 2]


def test_nothing_to_find(run, command):
    (run / "train.log").write_text("loss 1")
    assert find(run) == []
    status, _, err = command("inspect run --all")
    assert status == 1 and "holds no checkpoint" in err
    with pytest.raises(MissingError):
        find("elsewhere")


def test_names_are_distinct_safe_and_stay(run):
    odd = [
        "a b",
        "a_b",
        "A_b",
        "a/b",
        "a-b",
        "-rf",
        "$(x);`y`",
        "\x1b[2J\n",
        "x" * 250,
        "é" * 100,
        "nul",
        "{name}",
        "...",
    ]
    for folder in odd:
        whole(run / folder.lstrip(".").rjust(1, "_"), 1, "model.pt")
    whole(run, 1, "step_1/model.pt")
    whole(run, 1, "step_1/pytorch_model.bin")
    whole(run, 1, "epoch=0-step=3.ckpt")
    before = {str(found): found.name for found in find(run)}
    assert len({name.casefold() for name in before.values()}) == len(odd) + 3
    assert all(re.fullmatch(r"\w[\w.-]*", name) and len(name.encode()) < 150 for name in before.values())
    assert "nul" not in before.values() and "epoch_0-step_3" in before.values()
    shards(run, "step_STEP/shard{}.pt", (2,))
    moved = shutil.move(run, run.with_name("moved"))
    after = {str(found).replace(str(moved), str(run)): found.name for found in find(moved)}
    assert before.items() < after.items()


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("global_step_10-actor", 10),
        ("epoch_0-step_3", 3),
        ("iter_0000100", 100),
        ("checkpoint-500", 500),
        ("checkpoint_2_300", 300),
        ("model_0012499", 12499),
        ("2000", 2000),
        ("checkpoint3", None),
        ("model_phase9", None),
        ("Llama-2-7b", None),
        ("model-7b", None),
    ],
)
def test_the_step_in_a_name(name, step):
    assert step_in(name) == step


@pytest.mark.parametrize(
    ("layout", "file", "is_gone", "name"),
    [
        (layouts.files_for_each_role, "optimizer_20_0.pt", True, "model_20"),
        (layouts.whole_models, "lora_r1/model.pt", True, "lora_r1"),
        (layouts.whole_models, "lora_r1/model.pt", False, "lora_r1"),
        (layouts.transformers, "final/model.safetensors.index.json", False, "final"),
    ],
)
def test_a_lost_file_changes_no_other_checkpoint(layout, file, is_gone, name, run, listed):
    layout(run)
    before = listed("inspect run")
    if is_gone:
        os.remove(run / file)
    else:
        os.truncate(run / file, 80)
    after = listed("inspect run")
    assert after.pop(name) != before.pop(name)
    assert after == before


def test_optimizer_state_is_not_taken_from_another_settings_folder(run, tmp_path):
    whole(run, 1, None, "run_ws8/optimizer.pt")
    whole(run, 2, "run_ws16/model.pt")
    assert_matches(converted(find(run)[0], tmp_path)[0], saved_at(2)[0])


def test_optimizer_state_without_its_weights(run, command, states):
    for step in (1, 2, 20):
        whole(run, step, f"step_{step}/model.pt", f"step_{step}/optimizer.pt")
    (run / "step_2/model.pt").unlink()
    assert states("convert run -o {name}.pt") == {"step_1": "converted", "step_2": "incomplete", "step_20": "converted"}
    shutil.rmtree(run)
    whole(run, 1, "model_1.pt")
    whole(run, 2, "model_2.pt", "optimizer.pt")
    status, out, _ = command("convert run --all -o {name}.pt")
    assert status == 0 and "run/optimizer.pt belongs to, so it is left out" in out
    assert_matches(torch.load("model_1.pt"), saved_at(1)[0])


def test_a_folder_that_cannot_be_listed(run, states, monkeypatch):
    shards(run, "step_STEP/shard{}.pt", (1, 2))
    (run / "lost+found").mkdir()

    def names_unless_denied(store, folder):
        if folder.name in ("step_1", "lost+found"):
            raise PermissionError(13, "Permission denied")
        return os.listdir(folder)

    monkeypatch.setattr(LocalStore, "names", names_unless_denied)
    assert states("inspect run") == {"step_1": "refused", "step_2": "readable"}


@pytest.mark.parametrize("folder", ["", pytest.param("step_STEP/", marks=pytest.mark.slow)])
def test_the_work_grows_with_the_number_of_checkpoints(folder, run, states, monkeypatch):
    """Every comparison of two paths, and every look at the disk, goes through the store."""
    calls = Counter()
    for method in ("status", "absolute", "resolved", "names", "open", "is_same"):

        def counting(*arguments, original=getattr(LocalStore, method)):  # noqa: B008
            calls[count] += 1
            return original(*arguments)

        monkeypatch.setattr(LocalStore, method, counting)
    for count in (4, 10, 16):
        for step in range(count):
            model = torch.nn.Linear(2, 2)
            for role, own in (("model", model), ("optim", torch.optim.SGD(model.parameters()))):
                save_all(run / str(count), [own.state_dict()], f"{folder}{role}_STEP.pt".replace("STEP", str(step)))
        for state in ("converted", "kept"):
            assert list(states(f"convert run/{count} -o run/{count}/out/{{name}}.pt").values()) == [state] * count
    assert calls[16] - calls[10] <= calls[10] - calls[4]
