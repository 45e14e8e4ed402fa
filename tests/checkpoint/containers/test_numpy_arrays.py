"""NumPy keeps an array's data inside the pickle. However large, it must not block the weights beside it."""

import numpy as np
import pytest
import torch

from compat.checkpoint import convert, verify
from compat.checkpoint.containers import array_bytes, torch_file
from compat.checkpoint.policy import limits
from tests.checkpoint.support import converted, language_ranks, refusal, save_all

WEIGHTS = {"weight": torch.ones(2)}
VALUES = np.random.default_rng(0).standard_normal((150, 100))
ARRAYS = {"rows": VALUES, "columns": np.asfortranarray(VALUES), "big endian": VALUES.astype(">f8")}


@pytest.fixture(autouse=True)
def at_a_small_scale(monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 100_000)
    monkeypatch.setattr(torch_file, "_LONGEST_PICKLE_IN_MEMORY", 50_000)
    monkeypatch.setattr(array_bytes, "_TEXT_BLOCK_BYTES", 1001)
    monkeypatch.setattr(array_bytes, "BLOCK_BYTES", 7000)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_past_the_limit_on_a_pickle_are_kept(protocol, is_zip, tmp_path):
    source = tmp_path / "model.pt"
    torch.save({"model": WEIGHTS, **ARRAYS}, source, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    extra = converted(source, tmp_path)[0]["extra"]
    assert [name for name in ARRAYS if not np.array_equal(extra[name].numpy(), VALUES)] == []
    convert(source, tmp_path / "kept.pt", keep_layout=True)
    kept = torch.load(tmp_path / "kept.pt", weights_only=False)
    assert all(np.array_equal(kept[name], VALUES) and kept[name].flags.writeable for name in ARRAYS)
    convert(source, tmp_path / "dcp")
    assert verify(source, tmp_path / "dcp").differences == []


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_ranks_arrays_are_compared(protocol, tmp_path):
    other = VALUES.copy()
    other[-1, -1] = 0
    ranks = [
        own | {"same": VALUES, "order": other if rank else VALUES} for rank, own in enumerate(language_ranks(2)[2])
    ]
    save_all(tmp_path / "source", ranks, pickle_protocol=protocol)
    assert [line.partition(":")[0] for line in converted(tmp_path / "source", tmp_path)[1].not_kept] == ["order"]


def test_a_flipped_bit_in_an_array_is_found(tmp_path):
    torch.save({"model": WEIGHTS, "rows": VALUES}, tmp_path / "model.pt", pickle_protocol=4)
    data = bytearray((tmp_path / "model.pt").read_bytes())
    data[60_000] ^= 1
    (tmp_path / "model.pt").write_bytes(data)
    assert "checksum" in refusal(tmp_path / "model.pt", tmp_path)


@pytest.mark.parametrize("value", [bytes(200_000), np.array([bytes(200_000)], object)], ids=["bytes", "objects"])
def test_other_data_still_counts_towards_the_limit(value, tmp_path):
    torch.save({"model": WEIGHTS, "blob": value}, tmp_path / "model.pt", pickle_protocol=4)
    assert "past the limit" in refusal(tmp_path / "model.pt", tmp_path)
