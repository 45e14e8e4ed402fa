"""transformers folders and tensor-parallel parts, from a URL and to one."""

import contextlib
import itertools
import shutil

import pytest

from compat.checkpoint import CheckpointError, convert, inspect, verify
from tests.checkpoint.models.support import llama_weights, save_llama
from tests.checkpoint.stores.drivers import InPlace
from tests.checkpoint.stores.test_drivers import contents

OUTPUTS = [
    {"format": "transformers"},
    {"format": "transformers", "max_shard_size": 30_000},
    {"format": "meta", "parts": 4},
    {"keep_layout": True, "parts": 2},
]


@pytest.mark.slow
@pytest.mark.parametrize("options", OUTPUTS, ids=str)
def test_a_folder_opens_only_when_it_is_whole(tmp_path, monkeypatch, options):
    source = f"inplace://{save_llama(tmp_path / 'llama', llama_weights())}"
    convert(tmp_path / "llama", tmp_path / "local", **options)
    live, copies, taken = tmp_path / "live", (tmp_path / f"copy-{'x' * n}" for n in itertools.count()), []
    live.mkdir()
    monkeypatch.setattr(InPlace, "before_change", lambda: taken.append(shutil.copytree(live, next(copies))))
    convert(source, url := f"renaming://{live}/out", **options)
    assert contents(live / "out") == contents(tmp_path / "local")
    assert verify(source, url).ok
    for copy in taken:
        with contextlib.suppress(CheckpointError):
            assert inspect(copy / "out").weights == inspect(live / "out").weights
        if any((copy / "out" / config).exists() for config in ("config.json", "params.json")):
            assert contents(copy / "out") == contents(live / "out")
    convert(source, url, overwrite=True, dtype="float64", **options)
    assert verify(source, url, dtype="float64").ok


def test_other_files_in_the_folder_stay(tmp_path):
    source = save_llama(tmp_path / "llama", llama_weights())
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    convert(source, f"onclose://{tmp_path}/out", format="transformers", overwrite=True)
    assert {"README.md", "config.json", "model.safetensors"} <= contents(tmp_path / "out").keys()
    assert verify(source, tmp_path / "out").ok


def test_a_config_at_a_url(tmp_path):
    source = save_llama(tmp_path / "llama", llama_weights())
    convert(source, tmp_path / "first", format="transformers", config={"max_position_embeddings": 77})
    convert(source, tmp_path / "second", format="transformers", config=f"inplace://{tmp_path}/first/config.json")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")
