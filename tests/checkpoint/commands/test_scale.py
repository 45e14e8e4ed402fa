"""The short cuts for many tensors, chunks and files give the right values, and the work grows linearly."""

import io
import itertools
import random
import sys
import threading
import zipfile

import numpy as np
import pytest
import torch

from compat.checkpoint import load
from compat.checkpoint.tensors import boxes
from compat.checkpoint.tensors.lazy import InMemory, Mosaic
from tests.benchmarks.scale import growth
from tests.checkpoint.support import assert_same_bits, converted, refusal


def random_tiling(rng, corner, shape, cuts):
    dim = rng.randrange(len(shape))
    if not cuts or shape[dim] == 1:
        return [(corner, shape)]
    at = rng.randrange(1, shape[dim])

    def at_dim(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    halves = [(corner, at_dim(shape, at)), (at_dim(corner, corner[dim] + at), at_dim(shape, shape[dim] - at))]
    return [box for half in halves for box in random_tiling(rng, *half, cuts - 1)]


@pytest.mark.parametrize("seed", range(10))
def test_any_box_and_run_of_a_mosaic_of_many_tiles(seed):
    rng, whole = random.Random(seed), np.arange(9 * 8 * 7, dtype=np.uint32).reshape(9, 8, 7)
    tiling = random_tiling(rng, (0, 0, 0), whole.shape, 5)
    rng.shuffle(tiling)
    assert boxes.tile_exactly(tiling, whole.shape)
    assert not boxes.tile_exactly([*tiling[1:], (tiling[1][0], tiling[0][1])], whole.shape)
    tiles = [(box[0], InMemory.of_array(whole[boxes.index(*box)])) for box in tiling]
    mosaic = Mosaic(tiles[0][1].dtype, whole.shape, tiles)
    for box in random_tiling(rng, (0, 0, 0), whole.shape, 4):
        mosaic.fill_box(box[0], out := np.zeros(box[1], np.uint32))
        assert np.array_equal(out, whole[boxes.index(*box)])
        start, stop = sorted(rng.sample(range(whole.size + 1), 2))
        assert mosaic.run(start, stop - start).tolist() == list(range(start, stop))


WEIGHTS = {"0.weight": torch.arange(6.0).view(2, 3), "0.bias": torch.ones(2)}


def zipped_again(path, comment=b"", pickle_method=zipfile.ZIP_STORED):
    torch.save(WEIGHTS, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        new.comment = comment
        for name in old.namelist():
            new.writestr(name, old.read(name), pickle_method if name.endswith("data.pkl") else zipfile.ZIP_STORED)
    return path


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("options", [{}, {"comment": b"x" * 65535}, {"pickle_method": zipfile.ZIP_DEFLATED}])
def test_zips_of_another_writer(options, is_wide, tmp_path, monkeypatch):
    if is_wide:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5)
    source = zipped_again(tmp_path / "model.pt", **options)
    monkeypatch.undo()
    assert_same_bits(converted(source, tmp_path)[0]["model"], WEIGHTS)


def test_an_unknown_compression_is_named(tmp_path):
    assert "zipped again" in refusal(zipped_again(tmp_path / "model.pt", pickle_method=zipfile.ZIP_BZIP2), tmp_path)


def test_a_tensor_that_load_has_filled_is_as_after_a_copy(tmp_path):
    """FSDP frees storages, and autograd has to notice that a weight has changed."""
    torch.save(WEIGHTS, tmp_path / "model.pt")
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    output = model[0].weight.square().sum()
    load(tmp_path / "model.pt", model)
    assert_same_bits(model.state_dict(), WEIGHTS)
    assert model[0].weight.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def calls_of(run):
    calls = itertools.count()
    for module in (threading, sys):
        module.setprofile(lambda *event: next(calls))
    try:
        run()
    finally:
        for module in (threading, sys):
            module.setprofile(None)
    return next(calls)


@pytest.mark.slow
@pytest.mark.parametrize("case", growth.CASES)
def test_each_further_tensor_wrapper_file_or_rank_takes_as_many_calls(case, tmp_path):
    runs = [growth.runs_of(growth.CASES[case], count, tmp_path / str(count))["to pt"] for count in (16, 48, 240)]
    for run in runs:
        run()  # for the imports, and so that each counted run replaces an output
    least, middle, most = map(calls_of, runs)
    assert (most - middle) / (240 - 48) < 1.25 * (middle - least) / (48 - 16)
