"""`load` opens each file of a source once, and the read-back accounts for each file of an output."""

import collections
import json
from pathlib import Path

import pytest
import torch

from compat.checkpoint import DestinationError, convert, load
from compat.checkpoint.outputs import readback
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.sources.saved import opened_files
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama
from tests.checkpoint.support import assert_same_bits, save_all


@pytest.mark.parametrize("named", ["", "model-rank0.pt", "model-rank2.pt"])
def test_load_opens_its_files_once_however_often_it_interprets_them(named, tmp_path, monkeypatch):
    model, _, ranks = support.language_ranks(3)
    paths = save_all(tmp_path, [{key: saved[key] for key in ("model", "meta")} for saved in ranks], "model-rank{}.pt")
    paths += save_all(tmp_path, [saved["optimizer"] for saved in ranks], "optimizer-rank{}.pt")
    opened, readings, read_file, read = [], [], opened_files.read_file, OpenSource.read
    monkeypatch.setattr(opened_files, "read_file", lambda path, *rest: opened.append(path) or read_file(path, *rest))
    monkeypatch.setattr(OpenSource, "read", lambda *given, **more: readings.append(1) or read(*given, **more))

    fresh = models.Language()
    load(
        tmp_path / named, fresh, torch.optim.AdamW(list(fresh.parameters())[::-1])
    )  # this order needs a second reading
    assert_same_bits(fresh.state_dict(), model.state_dict())
    assert len(readings) > 1
    assert collections.Counter(map(str, opened)) == dict.fromkeys(map(str, paths), 1)


def remove(path):
    path.unlink()


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [remove, shorten, blank])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "dcp"},
        {"max_shard_size": 600},
        {"format": "meta", "parts": 2},
        {"format": "transformers", "max_shard_size": 600},
    ],
    ids=lambda options: options.get("format", "safetensors"),
)
def test_the_read_back_accounts_for_every_file(options, damage, tmp_path, monkeypatch):
    save_all(tmp_path / "source", llama(3)[1], "consolidated.{:02}.pth")
    params = {"dim": 8, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 16, "norm_eps": 1e-5}
    (tmp_path / "source/params.json").write_text(json.dumps(params | {"multiple_of": 12, "ffn_dim_multiplier": 0.5}))
    convert(tmp_path / "source", tmp_path / "sound", **options)
    names, real = [path.name for path in (tmp_path / "sound").iterdir()], readback.require_as_planned
    assert len(names) > 1
    for name in names:

        def damaged_first(plan, folder, *rest, name=name):
            damage(Path(folder.path, name))
            real(plan, folder, *rest)

        monkeypatch.setattr(readback, "require_as_planned", damaged_first)
        with pytest.raises(DestinationError):
            convert(tmp_path / "source", tmp_path / "output", **options)
            pytest.fail(f"nothing noticed {name}")
        assert not (tmp_path / "output").exists()
