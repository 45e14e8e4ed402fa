"""Files that torch's first FSDP wrote, most in 2.13. These tests do not need it, and outlive its removal."""

import io
import pickletools
import random
import shutil
import zipfile

import pytest
import torch
from torch import nn

from compat.checkpoint import CheckpointError, InternalError, convert, inspect, load, verify
from tests.checkpoint.containers.test_random_damage import with_odd_value
from tests.checkpoint.sources.torch_fsdp import nets
from tests.checkpoint.sources.torch_fsdp.expectations import assert_as_gathered
from tests.checkpoint.support import FIXTURES, assert_same_bits, converted, refusal

CASES = FIXTURES / "torch_fsdp"
MODELS = {"dinov2": nets.net_with_two_groups, "local": nets.net, "named": None, "verl-hybrid": nets.net}
ON_THREE_RANKS = ["dinov2", "local", "named"]


def copied(name, folder):
    return shutil.copytree(CASES / name / "input", folder / "input")


def swap(first, second):
    """As if each rank had saved under the other's name, which its zip then records."""
    names = [f"{path.stem}/".encode() for path in (first, second)]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes().replace(names[1], names[0]))
    second.write_bytes(data.replace(names[0], names[1]))


@pytest.mark.parametrize("name", MODELS)
def test_converts_from_the_folder_or_any_file(name, tmp_path):
    source = CASES / name / "input"
    for named in (source, sorted(source.glob("model*"))[1]):
        output, _ = converted(named, tmp_path, model=MODELS[name])
        assert_as_gathered(output, CASES / name, nets.net())
    for destination in ("out.safetensors", "dcp"):
        options = {"format": "dcp"} if destination == "dcp" else {"weights_only": True}
        convert(source, tmp_path / destination, model=MODELS[name], **options)
        assert verify(source, tmp_path / destination, model=MODELS[name], weights_only=destination != "dcp")


@pytest.mark.parametrize("name", MODELS)
def test_loads_into_a_plain_model(name):
    model = nets.net()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    optimizer = (nets.two_groups if name == "dinov2" else nets.adamw)(model)
    load(CASES / name / "input", model, optimizer)
    expected = torch.load(CASES / name / "expected.pt")
    assert_same_bits(model.state_dict(), expected["model"])
    for key, parameter in model.named_parameters():
        assert_same_bits(optimizer.state[parameter], expected["optimizer"]["state"][key])


@pytest.mark.parametrize("name", ["torch-2.0-local-orig", "torch-2.4-dtensor-hybrid"])
def test_files_of_older_releases(name, tmp_path):
    """Written on CPU ranks, with stand-ins for CUDA's streams. A plain model took the same step, at a rate of 0."""
    output, _ = converted(CASES / name / "input", tmp_path, model=nets.net)
    expected = torch.load(CASES / name / "expected.pt")
    assert_same_bits(output["model"], expected["model"])
    torch.testing.assert_close(output["optimizer"]["state"], expected["state"])


def test_what_is_assumed_and_what_else_is_kept(tmp_path):
    output, report = converted(CASES / "named/input", tmp_path)
    assert (report.assumed, report.not_kept, report.ranks, output["extra"]) == ([], [], 3, {"iteration": 2})
    assert "order and the shapes" in inspect(CASES / "local/input", model=nets.net).assumed[0]
    assert "names and lengths" in inspect(CASES / "dinov2/input", model=nets.net_with_two_groups).assumed[0]
    output, report = converted(CASES / "verl-hybrid/input", tmp_path, model=nets.net)
    assert "record no rank" in report.assumed[0]
    assert output["extra"]["extra_state"]["lr_scheduler"] == {"last_epoch": 2}


def test_keep_layout_gives_whole_tensors_in_the_same_envelope(tmp_path):
    output, _ = converted(CASES / "local/input", tmp_path, model=nets.net, keep_layout=True)
    assert list(output) == ["model", "optimizer", "iteration"]
    assert_same_bits(output["model"], torch.load(CASES / "local/expected.pt")["model"])


def test_what_needs_the_model(tmp_path):
    for name in ("local", "dinov2"):
        assert "does not record the parameters' shapes" in refusal(CASES / name / "input", tmp_path)
    assert "state by position" in refusal(CASES / "verl-hybrid/input", tmp_path)
    assert "more than one way" in refusal(CASES / "dinov2/input", tmp_path, model=nets.net)


def wider(model):
    model.blocks[1].up = nn.Linear(5, 8)


def untied(model):
    model.head.weight = nn.Parameter(model.head.weight.clone())


def without_a_norm(model):
    del model.blocks[0].norm


def reordered(model):
    up = model.blocks[0].up
    del model.blocks[0].up
    model.blocks[0].up = up


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("local", change) for change in (wider, untied, without_a_norm, reordered)),
        *(("dinov2", change) for change in (wider, without_a_norm)),
        ("named", wider),
    ],
)
def test_another_model(name, change, tmp_path):
    model = nets.net()
    change(model)
    assert "as the saving run built it" in refusal(CASES / name / "input", tmp_path, model=model, weights_only=True)


@pytest.mark.parametrize("name", ON_THREE_RANKS)
@pytest.mark.parametrize("rank", range(3))
def test_missing_swapped_and_copied_ranks(name, rank, tmp_path):
    source = copied(name, tmp_path)
    files = sorted(source.iterdir())
    swap(files[rank], files[rank - 1])
    assert "its tensors record that rank" in refusal(source, tmp_path, model=MODELS[name])
    shutil.copyfile(files[rank], files[rank - 1])
    assert "one of the two is a copy" in refusal(source, tmp_path, model=MODELS[name])
    shutil.copyfile(CASES / name / "input" / files[rank - 1].name, files[rank - 1])
    files[rank].unlink()
    assert f"rank {rank} is missing: the checkpoint has 3" in refusal(source, tmp_path, model=MODELS[name])


def test_a_file_of_another_run(tmp_path):
    source = copied("named", tmp_path)
    for other in (CASES / "local/input", CASES / "dinov2/input"):
        shutil.copy(other / "model_0000001.rank_1.pth", source)
        assert "does not belong with" in refusal(source, tmp_path, model=nets.net)


def test_one_replica_is_enough(tmp_path):
    source = copied("verl-hybrid", tmp_path)
    for file in source.glob("*_rank_[23].pt"):
        file.unlink()
    output, report = converted(source, tmp_path, model=nets.net)
    assert_as_gathered(output, CASES / "verl-hybrid", nets.net())
    assert any("only replicas" in notice for notice in report.notices)
    (source / "model_world_size_4_rank_1.pt").unlink()
    assert "missing: the checkpoint has 4" in refusal(source, tmp_path, weights_only=True)


def test_optimizer_files_that_are_mixed_up(tmp_path):
    source = copied("verl-hybrid", tmp_path)
    files = sorted(source.glob("optim*"))
    swap(files[2], files[3])
    assert "differs from that of its replica" in refusal(source, tmp_path, model=nets.net)
    swap(files[0], files[1])
    assert "has values where that rank has padding" in refusal(source, tmp_path, model=nets.net)
    for file in files[1:]:
        shutil.copyfile(files[0], file)
    assert "is a copy of the other" in refusal(source, tmp_path, model=nets.net)
    files[3].unlink()
    assert "rank 3 is missing" in refusal(source, tmp_path, model=nets.net)


def rewrite(file, change):
    """Change the records of a zip, and give them right checksums."""
    with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_replicas_that_differ(tmp_path):
    source = copied("verl-hybrid", tmp_path)
    rewrite(source / "model_world_size_4_rank_3.pt", lambda name, data: data[::-1] if name[-7:] == "/data/1" else data)
    assert "are not replicas" in refusal(source, tmp_path, weights_only=True)


def with_another_operand(rng, data):
    """A pickle in which a small number, a reference or a name is another."""
    kind = rng.choice(["BININT1", "BININT1", "BINGET", "BINUNICODE"])
    place = rng.choice([at for op, value, at in pickletools.genops(data) if op.name == kind and value != ""])
    changed = bytearray(data)
    if kind == "BINUNICODE":
        changed[place + 5] = ord("x")
    else:
        changed[place + 1] = rng.choice([0, 1, 2, 3, rng.randrange(256)])
    return bytes(changed)


def assert_no_crash(source, folder, seed, **options):
    try:
        convert(source, folder / "output.pt", overwrite=True, **options)
    except CheckpointError as error:
        assert not isinstance(error, InternalError), (seed, error.__cause__)
        assert error.file and error.advice and "read back" not in error.cause, (seed, error)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 100), marks=pytest.mark.slow)], ids=len)
def test_malformed_pickles_never_crash(name, seeds, tmp_path):
    source, model = copied(name, tmp_path), MODELS[name] and MODELS[name]()
    for seed in seeds:
        rng = random.Random(seed)
        file = rng.choice(sorted(source.glob("model*")))
        rewrite(file, lambda name, data, rng=rng: with_another_operand(rng, data) if name.endswith(".pkl") else data)
        assert_no_crash(source, tmp_path, seed, model=model)
        shutil.copyfile(CASES / name / "input" / file.name, file)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 80), marks=pytest.mark.slow)], ids=len)
def test_odd_optimizer_state_never_crashes(seeds, tmp_path):
    source, model = copied("verl-hybrid", tmp_path), nets.net()
    trees = {file: torch.load(file) for file in sorted(source.glob("optim*"))}
    for seed in seeds:
        for rank, (file, tree) in enumerate(trees.items()):
            torch.save(with_odd_value(random.Random(seed), tree) if seed % 2 or seed % 3 == rank else tree, file)
        assert_no_crash(source, tmp_path, seed, model=model)
