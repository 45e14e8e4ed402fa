"""Other checkpoints beside a source change no result, and those in or beside a destination are never lost."""

import random

import pytest
import safetensors.torch
import torch
from torch import nn

from compat.checkpoint import DestinationError, convert, load, save
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all, seeds, snapshot

# Each number could be a rank or a part, and is a setting here.
SETTINGS = ["sft_r{}", "lora-w{}", "model_gpu{}", "run_dp{}/last", "run_tp{}/last", "net_mp{}", "proc{}/net", "net{}"]


def net(seed):
    torch.manual_seed(seed)
    return support.trained(models.Net(), seed=seed)


def unusual_names(seed):
    torch.manual_seed(seed)
    return support.trained(model_of({"query.A": (4, 2), "query.B": (2, 4), "prompt": (3, 4)}), seed=seed)


def adapter(seed):
    """Every run has the same frozen weights, and its optimizer covers only the rest."""
    torch.manual_seed(0)
    model = model_of({"a.weight": (4, 4), "a.bias": (4,), "b.weight": (4, 4), "a.down": (2, 4), "a.up": (4, 2)})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(("down", "up")))
    return support.trained(model, torch.optim.Adam([model.a.down, model.a.up]), seed=seed)


def whole_llama(seed):
    torch.manual_seed(seed)
    return support.trained(llama(3)[0].float(), seed=seed)


def with_torch(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def as_a_bare_dict(path, model, optimizer):
    torch.save(dict(model.state_dict()), path)


def in_the_old_container(path, model, optimizer):
    saved = {"net": dict(model.state_dict()), "optimizer": optimizer.state_dict()}
    torch.save(saved, path, _use_new_zipfile_serialization=False)


def with_safetensors(path, model, optimizer):
    safetensors.torch.save_file(model.state_dict(), path)


WRITERS = [with_torch, as_a_bare_dict, in_the_old_container, with_safetensors, save]
BUILDERS = [net, unusual_names, adapter, whole_llama]


def write(writer, folder, name, model, optimizer):
    path = folder / f"{name}.{'safetensors' if writer is with_safetensors else 'pt'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    writer(path, model, optimizer)
    return path


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("names", ["sft_r{}", pytest.param("run_tp{}/last", marks=pytest.mark.slow)])
def test_a_named_file_gives_its_own_weights_and_state(names, build, writer, tmp_path):
    runs = [build(seed) for seed in range(2)]
    paths = [write(writer, tmp_path, names.format(number), *run) for number, run in enumerate(runs)]
    has_optimizer = writer not in (as_a_bare_dict, with_safetensors)
    model, optimizer = runs[1]
    assert_matches(converted(paths[1], tmp_path)[0], model, optimizer if has_optimizer else None)
    fresh, fresh_optimizer = build(2)
    load(paths[1], fresh, fresh_optimizer if has_optimizer else None)
    assert_same_bits(fresh.state_dict(), model.state_dict())
    if has_optimizer:
        torch.testing.assert_close(
            fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )


@pytest.mark.parametrize("names", [*SETTINGS, "rank{}", "worker_{}/model", "model-{}-of-2"])
def test_a_neighbour_that_is_nearly_the_same_is_no_replica_to_prefer(names, tmp_path):
    model, optimizer = net(0)
    write(as_a_bare_dict, tmp_path, names.format(0), model, optimizer)
    model.mid.weight.data *= 1.003
    assert_matches(converted(write(as_a_bare_dict, tmp_path, names.format(1), model, optimizer), tmp_path)[0], model)


def test_a_named_file_still_gets_the_other_ranks_optimizer_shares(tmp_path):
    model, optimizer = net(0)
    ranks = [{"model": model.state_dict(), "optimizer": own} for own in support.oss_ranks(optimizer, 3)]
    for number, names in enumerate(["rank{}.pt", "sft_r{}.pt", "gpu{}/last.pt", "last_{}.pt"]):
        paths = save_all(tmp_path / "abcd"[number], ranks, names)
        assert_matches(converted(paths[2], tmp_path)[0], model, optimizer)


def test_a_folder_of_whole_runs_is_listed_and_never_joined(tmp_path):
    for number in (1, 2):
        write(with_torch, tmp_path / "settings", f"sft_r{number}", *net(number))
        write(with_torch, tmp_path / "parts", f"run_tp{number - 1}/last", *whole_llama(number))
    assert "2 checkpoints" in refusal(tmp_path / "settings", tmp_path)
    assert "shapes of a whole model" in refusal(tmp_path / "parts", tmp_path)


@pytest.mark.parametrize("names", ["lora_r{}", "sft_w{}", "gpu{}"])
def test_another_runs_optimizer_files_are_not_taken(names, tmp_path):
    runs = {number: support.language_ranks(2, seed=number) for number in (8, 16)}

    def save_files(number, role, keys):
        ranks = [{key: saved[key] for key in keys} for saved in runs[number][2]]
        return save_all(tmp_path, ranks, f"{names.format(number)}-{role}-rank{{}}.pt")

    source = save_files(8, "model", ["model", "meta"])[0]
    save_files(16, "optim", ["optimizer"])
    assert_matches(converted(source, tmp_path)[0], runs[8][0])
    save_files(8, "optim", ["optimizer"])
    assert_matches(converted(source, tmp_path)[0], *runs[8][:2])


def add_another_checkpoint(rng, folder, name, may_be_damaged):
    kind = rng.choice(["whole", "whole", "whole", "shards", "damaged" if may_be_damaged else "whole"])
    if kind == "whole":
        write(rng.choice(WRITERS), folder, name, *rng.choice(BUILDERS)(rng.randrange(10, 20)))
    elif kind == "shards":
        save_all(folder, support.language_ranks(2, seed=rng.randrange(10, 20))[2], name + "-shard{}.pt")
    else:
        path = write(with_torch, folder, name, *net(9))
        path.write_bytes(path.read_bytes()[: rng.randrange(200)])


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_other_checkpoints_beside_a_source_change_nothing(seed, tmp_path):
    rng, folder = random.Random(seed), tmp_path / "runs"
    names, (own, *others) = rng.choice(SETTINGS), rng.sample(range(5), 4)
    build = rng.choice(
        [*BUILDERS, *[None] * 2 * ("p{}" not in names)]
    )  # shards under tp1/ may be a part, and need a plan
    if build is None:
        source = rng.choice(save_all(folder, support.language_ranks(3)[2], names.format(own) + "-shard{}.pt"))
    else:
        source = write(rng.choice(WRITERS), folder, names.format(own), *build(0))
    alone = convert(source, tmp_path / "alone.pt")

    for name in [*map(names.format, others), "best", f"epoch{own}"]:
        # A damaged file is refused where it may hold shards or optimizer state that the source lacks.
        add_another_checkpoint(rng, folder, name, may_be_damaged=build not in (None, adapter))
    before = snapshot(folder)
    among_others = convert(source, tmp_path / "among_others.pt")
    assert (tmp_path / "among_others.pt").read_bytes() == (tmp_path / "alone.pt").read_bytes()
    assert (among_others.files, among_others.notices) == (alone.files, alone.notices)
    assert snapshot(folder) == before


OUTPUTS = [{"format": "pt"}, {"format": "dcp"}, {"format": "safetensors"}, {"max_shard_size": 100}]


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_other_checkpoints_in_and_beside_a_destination_are_kept(seed, tmp_path):
    rng, folder, (model, optimizer) = random.Random(seed), tmp_path / "runs", net(0)
    source, destination = write(save, tmp_path, "source", model, optimizer), folder / "out"
    if rng.random() < 0.5:
        convert(write(save, tmp_path, "older", *net(1)), destination, **rng.choice(OUTPUTS[1::2]))
    earlier = snapshot(folder)
    inside = rng.sample(["model", "best", "model-00009-of-00009", "epoch1/model", "__0_0", ".hidden"], rng.randrange(3))
    for name in [*(f"out/{name}" for name in inside), "out1", "out.partial"]:
        write(rng.choice([with_safetensors, with_safetensors, save]), folder, name, *net(2))
    others = {path: content for path, content in snapshot(folder).items() if content and path not in earlier}

    options, before = rng.choice(OUTPUTS), snapshot(folder)
    try:
        if "format" in options and rng.random() < 0.5:
            save(destination, model, **options)
        else:
            convert(source, destination, overwrite=True, **options)
    except DestinationError:
        assert inside and snapshot(folder) == before
    else:
        assert others.items() <= snapshot(folder).items()
        load(destination, fresh := models.Net())
        assert_same_bits(fresh.state_dict(), model.state_dict())


def test_a_folder_with_one_file_of_weights_is_not_an_earlier_output(tmp_path):
    save(tmp_path / "checkpoints/model.safetensors", model := nn.Linear(2, 2))
    with pytest.raises(DestinationError, match=r"model\.safetensors"):
        save(tmp_path / "checkpoints", model)
