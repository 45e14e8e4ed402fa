"""Runs as frameworks and scripts leave them. Each returns, by name, the model and the optimizer that were saved."""

import functools
import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from compat.checkpoint import convert
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama as llama_parts
from tests.checkpoint.sources.test_tensor_parallel import opt, save_opt
from tests.checkpoint.support import save_all
from tests.checkpoint.trainers.test_envelopes import fairseq_envelope


@functools.cache
def saved_at(step, world_size=2):
    """Every step has other weights."""
    return support.language_ranks(world_size, seed=step)


def shards(folder, pattern, steps, world_size=2):
    for step in steps:
        ranks = [{**rank, "step": step} for rank in saved_at(step, world_size)[2]]
        save_all(folder, ranks, pattern.replace("STEP", str(step)))


def named(pattern, steps, with_optimizer=True):
    return {pattern.format(step): saved_at(step)[: 1 + with_optimizer] for step in steps}


def whole(folder, step, weights, optimizer=None):
    model, trained, _ = saved_at(step)
    for name, content in ((weights, model), (optimizer, trained)):
        if name:
            save_all(folder, [content.state_dict()], name)


def folders(run):
    """The run went on with more ranks."""
    shards(run, "step_STEP/shard{}.pt", (20, 100))
    shards(run, "step_STEP/shard{}.pt", (300,), world_size=3)
    (run / "latest").symlink_to("step_300")
    (run / "train.log").write_text("loss 1")
    return named("step_{}", (20, 100, 300))


def folder_for_each_rank(run):
    shards(run, "iter_STEP/rank_{}/checkpoint.pt", (1, 2))
    return named("iter_{}", (1, 2))


def bare_numbers(run):
    shards(run, "STEP/{}.pt", (0, 1))
    shards(run, "flat/ckpt_STEP_{}.pt", (20, 100))
    shards(run, "v/ckptSTEP/consolidated.{:02}.pth", (1, 2))
    return named("{}", (0, 1)) | named("flat-ckpt_{}", (20, 100)) | named("v-ckpt{}", (1, 2))


def fairseq(run):
    names = {"checkpoint1": 1, "checkpoint2": 2, "checkpoint_2_300": 300, "checkpoint_best": 1, "checkpoint_last": 300}
    for name, step in names.items():
        ranks = [fairseq_envelope(rank) | {"optimizer_history": [{"num_updates": step}]} for rank in saved_at(step)[2]]
        save_all(run, ranks, name + "-shard{}.pt")
    return {name: saved_at(step)[:2] for name, step in names.items()}


def metaseq(run):
    expected = {}
    for updates in (4000, 8000):
        expected[f"checkpoint_1_{updates}"] = support.trained(opt(), seed=updates)
        save_opt(run / "new", *expected[f"checkpoint_1_{updates}"], 3)
        for file in list((run / "new").iterdir()):
            file.rename(run / file.name.replace("4000", str(updates)))
    return expected


def allennlp(run):
    for epoch in (1, 2):
        ranks = saved_at(epoch)[2]
        weights = [{"weights": rank["model"], "metadata": rank["meta"]} for rank in ranks]
        save_all(run, weights, f"model_state_e{epoch}_b0_w{{}}.th")
        save_all(run, [{"optimizer": rank["optimizer"]} for rank in ranks], f"training_state_e{epoch}_b0_w{{}}.th")
    save_all(run, weights, "best_w{}.th")
    return named("best", (2,), with_optimizer=False) | named("model_state_e{}_b0", (1, 2))


def files_for_each_role(run):
    """The metadata was written once."""
    for step in (20, 100):
        for role in ("model", "optimizer"):
            save_all(run, [rank[role] for rank in saved_at(step)[2]], f"{role}_{step}_{{}}.pt")
    save_all(run, [rank["meta"] for rank in saved_at(20)[2]], "metadata_rank{}.pt")
    return named("model_{}", (20, 100))


def whole_models(run):
    for step in (1, 2):
        whole(run, step, f"a/model_{step}.pt", f"a/optim_{step}.pt")
        whole(run, step, f"b/weights/{step}.pt", f"b/optimizer/{step}.pt")
        whole(run, step, f"lora_r{step}/model.pt", f"lora_r{step}/optimizer.pt")
    (run / "a/last.pt").symlink_to("model_2.pt")
    return named("a-model_{}", (1, 2)) | named("b-weights-{}", (1, 2)) | named("lora_r{}", (1, 2))


def transformers(run):
    for step in (20, 100):
        folder = run / f"checkpoint-{step}"
        whole(folder, step, "pytorch_model.bin", "optimizer.pt")
        torch.save({"last_epoch": step}, folder / "scheduler.pt")
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state_0.pth")
        (folder / "trainer_state.json").write_text("{}")
    convert(folder, run / "final", max_shard_size=1000)
    weights = {name: tensor.clone() for name, tensor in saved_at(300)[0].state_dict().items()}
    save_file(weights, run / "model.safetensors")
    only_weights = {"final": saved_at(100)[:1], "model": saved_at(300)[:1]}
    return named("checkpoint-{}", (20, 100)) | only_weights


def dcp_folders(run):
    for step in (20, 100):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # there is no process group
            dcp.save({"model": saved_at(step)[0].state_dict()}, checkpoint_id=run / f"step-{step}")
    return named("step-{}", (20, 100), with_optimizer=False)


def llama(run):
    expected = {}
    for name, count in (("Llama-2-7b", 1), ("Llama-2-13b", 2), ("Llama-2-70b", 4)):
        model, parts = llama_parts(2, count)
        save_all(run / name, parts, "consolidated.{:02}.pth")
        (run / name / "checklist.chk").write_text("")
        expected[name] = (model,)
    return expected


def copy_renamed(source, folder, old="", new=""):
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        shutil.copyfile(file, folder / file.name.replace(old, new))


LAYOUTS = [
    folders,
    folder_for_each_rank,
    bare_numbers,
    fairseq,
    metaseq,
    allennlp,
    files_for_each_role,
    whole_models,
    transformers,
    dcp_folders,
    llama,
]
