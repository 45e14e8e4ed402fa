"""Damage real checkpoints at random. Each result is the right tensors or a clean refusal."""

import argparse
import random
import shutil
from collections import OrderedDict

import pytest
import torch

from compat.checkpoint import CheckpointError, InternalError, convert
from tests.checkpoint.support import FIXTURES, assert_same_bits, converted

SOURCES = ["legacy/fairseq/input", "legacy/fsdp-0.4.6-frozen/input", "legacy/oss-0.1.4/input", "outputs/0.5.0/dcp"]
FOREIGN = sorted((FIXTURES / "legacy/fsdp-0.3.8-noflat/input").iterdir())


def flip_a_bit(rng, files):
    data = bytearray((file := rng.choice(files)).read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def zero_a_range(rng, files):
    data = bytearray((file := rng.choice(files)).read_bytes())
    start = rng.randrange(len(data))
    data[start : start + 256] = bytes(len(data[start : start + 256]))
    file.write_bytes(data)


def truncate(rng, files):
    data = (file := rng.choice(files)).read_bytes()
    file.write_bytes(data[: rng.randrange(len(data))])


def copy_over_another(rng, files):
    shutil.copyfile(*rng.sample(files, 2))


def take_from_another_run(rng, files):
    file = rng.choice(files)
    shutil.copyfile(next((other for other in FOREIGN if other.name == file.name), FOREIGN[0]), file)


def swap_the_last_shard(rng, files):
    """Only the last rank has padding, and nothing else in a file tells which rank wrote it."""
    shards = [file for file in files if file.name.startswith("local")]
    if shards:
        first, last = rng.choice(shards[:-1]), shards[-1]
        data = first.read_bytes()
        first.write_bytes(last.read_bytes())
        last.write_bytes(data)


MUTATIONS = [*[flip_a_bit] * 12, zero_a_range, truncate, copy_over_another, take_from_another_run, swap_the_last_shard]


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.slow
def test_mutations(name, tmp_path):
    expected, _ = converted(FIXTURES / name, tmp_path)
    refused = 0
    for seed in range(120):
        rng, source, output = random.Random(seed), tmp_path / str(seed), tmp_path / f"{seed}.pt"
        shutil.copytree(FIXTURES / name, source)
        # dcp's `.metadata` has no checksum, so a changed letter in it is another valid name.
        files = sorted(file for file in source.iterdir() if file.name != ".metadata")
        mutation = rng.choice(MUTATIONS if len(files) > 2 or "fairseq" in name else MUTATIONS[:-3])
        mutation(rng, files)
        try:
            convert(source, output)
        except CheckpointError as error:
            assert not isinstance(error, InternalError), seed
            assert error.file and error.advice and not output.exists(), seed
            refused += 1
            continue
        got = torch.load(output)
        assert_same_bits(got["model"], expected["model"])
        assert got["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"], seed
        torch.testing.assert_close(got["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)
    assert refused > 30


ODD_VALUES = [
    None,
    -1,
    0,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    b"x",
    [],
    [None],
    [[1]],
    (),
    {},
    {0: 0},
    {"x": []},
    {1, 2},
]
ODD_VALUES += [torch.zeros(0), torch.ones(()), torch.ones(2, 3), torch.ones(3, dtype=torch.int64), argparse.Namespace()]
STRUCTURES = [
    "fairseq",
    "fsdp-0.3.7-nested",
    "fsdp-0.4.6-frozen",
    "gathered-0.4.5-torch1.12.1",
    "lightning",
    "oss-0.0.1",
    "oss-0.1.4",
]


def with_odd_value(rng, value):
    """A copy in which one member, at any depth, is gone, is renamed, or has an odd value."""
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    members = dict(value if isinstance(value, dict) else enumerate(value))
    key = rng.choice(list(members))
    if rng.random() < 0.1:
        member = members.pop(key)
        members |= {rng.choice([None, -1, "x", (0,)]): member} if rng.random() < 0.5 else {}
    else:
        members[key] = with_odd_value(rng, members[key])
    if not isinstance(value, dict):
        return (list if isinstance(value, list) else tuple)(members.values())
    changed = OrderedDict(members)
    if hasattr(value, "_metadata"):
        changed._metadata = with_odd_value(rng, value._metadata) if rng.random() < 0.2 else value._metadata
    return changed


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=len)
def test_odd_structures_are_converted_or_refused_and_never_crash(name, seeds, tmp_path):
    source = FIXTURES / "legacy" / name / "input"
    trees = {file.name: torch.load(file, weights_only=False) for file in sorted(source.iterdir())}
    shutil.copytree(source, tmp_path / "source")
    crashes = []
    for seed in seeds:
        changed = random.Random(seed).choice(list(trees))
        is_on_every_rank = seed % 2
        files = [file for file in trees if file == changed or (is_on_every_rank and file[:4] == changed[:4])]
        for file in files:
            torch.save(with_odd_value(random.Random(seed), trees[file]), tmp_path / "source" / file)
        options = [{"format": "pt"}, {"format": "dcp"}, {"keep_layout": True}][seed % 3]
        try:
            convert(tmp_path / "source", tmp_path / "output", overwrite=True, **options)
        except CheckpointError as error:
            if isinstance(error, InternalError) or "read back" in error.cause:
                crashes.append((seed, error.__cause__ or error))
        for file in files:
            shutil.copyfile(source / file, tmp_path / "source" / file)
    assert crashes == []
