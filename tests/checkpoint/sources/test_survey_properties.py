"""Draw a run, and damage one of its saves. Each save then gives its own model or a refusal, with or without --all."""

import random
import shutil
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from compat.checkpoint import CheckpointError, InternalError, convert, find
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of, opt, save_opt
from tests.checkpoint.support import assert_matches, save_all, seeds
from tests.checkpoint.trainers.test_envelopes import fairseq_envelope


class Saved(NamedTuple):
    model: object
    optimizer: object = None


def fsdp_script(folder, rng, ranks, step):
    model, optimizer, saved = support.language_ranks(ranks, seed=step)
    pattern = rng.choice(["shard{}.pt", "rank_{}/last.pt", "ckpt_{}.pt", f"ckpt-{{}}-of-{ranks}.pt"])
    if rng.random() < 0.5:
        save_all(folder, [rank.pop("optimizer") for rank in saved], pattern.replace(".pt", ".optim.pt"))
    save_all(folder, saved, pattern)
    return Saved(model, optimizer)


def fairseq(folder, rng, ranks, step):
    model, optimizer, saved = support.language_ranks(ranks, seed=step)
    save_all(folder, list(map(fairseq_envelope, saved)), "checkpoint_last-shard{}.pt")
    return Saved(model, optimizer)


def oss(folder, rng, ranks, step):
    model, optimizer = support.language(seed=step)
    save_all(folder, [model.state_dict()], "model.pt")
    save_all(folder, support.oss_ranks(optimizer, ranks), "optimizer_rank{}.pt")
    return Saved(model, optimizer)


def metaseq(folder, rng, ranks, step):
    model, optimizer = support.trained(opt(), seed=step)
    save_opt(folder, model, optimizer, ranks)
    return Saved(model, optimizer)


def meta(folder, rng, ranks, step):
    model, parts = llama(3, rng.choice([1, 2, 4]))
    save_all(folder, parts, "consolidated.{:02}.pth")
    return Saved(model)


def transformers(folder, rng, ranks, step):
    model, optimizer = support.language(seed=step)
    items = [(name, tensor.clone()) for name, tensor in model.state_dict().items()]
    save_all(folder, [optimizer.state_dict()], "optimizer.pt")
    (folder / "trainer_state.json").write_text("{}")
    for number in range(ranks):
        save_file(dict(items[number::ranks]), folder / f"model-{number + 1:05}-of-{ranks:05}.safetensors")
    return Saved(model, optimizer)


def lightning(folder, rng, ranks, step):
    model = support.language(seed=step)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # there is no process group
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
    torch.save({"global_step": step}, folder / "meta.pt")
    return Saved(model)


def fairseq2(folder, rng, ranks, step):
    model = model_of({"proj.weight": (12, 12), "proj.bias": (12,), "layer_norm.weight": (12,)})
    slices = [{name: t.chunk(ranks)[rank].clone() for name, t in model.state_dict().items()} for rank in range(ranks)]
    save_all(folder, slices, "model/pp_00/tp_00/sdp_{:02}.pt")
    save_all(folder, [{"_step_nr": step}] * ranks, "trainer/rank_{:02}.pt")
    return Saved(model)


def remove(rng, files):
    files[0].unlink()


def hide(rng, files):
    files[0].rename(files[0].with_name(rng.choice([".{}", "{}.bak", "{}.tmp"]).format(files[0].name)))


def rename(rng, files):
    files[0].rename(files[0].with_name(rng.choice(["copy of {}", "old_{}", "9{}"]).format(files[0].name)))


def exchange(rng, files):
    """Only among torch's zips of different names. Nothing else records where it belongs."""
    zips = {file.name: file for file in files if file.suffix in (".pt", ".pth")}
    if len(zips) > 1:
        first, second = list(zips.values())[:2]
        data = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(data)


def duplicate(rng, files):
    shutil.copy(files[0], files[0].with_name(f"{files[0].stem} (1){files[0].suffix}"))


def overwrite(rng, files):
    shutil.copy(files[0], files[-1]) if len(files) > 1 else None


def nothing(rng, files):
    pass


TRAINERS = [fsdp_script, fsdp_script, fairseq, oss, metaseq, meta, transformers, lightning, fairseq2]
DAMAGES = [remove, hide, rename, exchange, duplicate, overwrite, nothing]


def outcome(source, path, saved):
    """The bytes of the output, which must be right, or None for a refusal."""
    try:
        report = convert(source, path, overwrite=True)
    except CheckpointError as error:
        assert not isinstance(error, InternalError), error
        return None
    output = torch.load(path)
    assert_matches(output, saved.model, saved.optimizer if report.optimizer else None)
    return path.read_bytes()


@pytest.mark.parametrize("seed", seeds(9, 600))
def test_the_right_model_or_a_refusal(seed, tmp_path):
    rng, run = random.Random(seed), tmp_path / "run"
    trainer, damage, ranks = rng.choice(TRAINERS), rng.choice(DAMAGES), rng.choice([2, 3, 4])
    folders = {run / rng.choice(["step_{}", "checkpoint-{}", "{}"]).format(step): step for step in (10, 20)}
    torch.manual_seed(seed)
    saved = {folder: trainer(folder, random.Random(seed), ranks, step) for folder, step in folders.items()}
    damaged, sound = folders
    files = sorted(path for path in damaged.rglob("*") if path.is_file())
    rng.shuffle(files)
    damage(rng, files)

    in_run = find(run)
    for folder in (damaged, sound):
        alone = outcome(folder, tmp_path / "out.pt", saved[folder])
        assert alone is not None or (folder == damaged and damage is not nothing)
        sources = [source for source in in_run if f"{source}/".startswith(f"{folder}/")]
        among_others = [outcome(source, tmp_path / "out.pt", saved[folder]) for source in sources]
        if alone is not None:
            assert alone in among_others
        elif len(sources) == 1:
            assert among_others == [None]
