"""`verify` passes what `convert` wrote and any copy, and fails when any of it has changed."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from compat.checkpoint import CheckpointError, InternalError, convert, inspect, verify
from tests.checkpoint import support
from tests.checkpoint.models import support as architectures
from tests.checkpoint.support import FIXTURES, language_ranks, save_all, seeds

LEGACY = ["fairseq", "fsdp-0.4.0-torch1.12.1-nested"]
MODELS = ["llama2", "llama3.1"]
PLAIN = [
    ("out.pt", {}),
    ("out.pt", {"bare": True}),
    ("out.ckpt", {"keep_layout": True}),
    ("out.safetensors", {}),
    ("out.safetensors", {"bare": True}),
    ("out", {"max_shard_size": 300}),
    ("out", {}),
    ("out", {"bare": True}),
]
FOR_A_MODEL = [
    ("out", {"format": "transformers"}),
    ("out", {"format": "transformers", "max_shard_size": 20_000}),
    ("out", {"format": "meta"}),
    ("out", {"format": "meta", "parts": 1}),
    ("out", {"keep_layout": True, "parts": 2}),
]
RENAMING = [{"rename": {"": "module."}}, {"rename": {"": "_orig_mod.net."}}, {"exclude": ["*.1.*"]}]


def drawn_source(rng, folder):
    kind = rng.choice(["shards", "oss", "legacy", "model", "model"])
    model, optimizer, ranks = support.language_ranks(rng.choice([1, 2, 3]))
    if kind == "shards":
        support.save_all(folder / "source", [{**saved, "step": 2, "seen": {3, 4}} for saved in ranks])
    elif kind == "oss":
        support.save_all(folder / "source", [model.state_dict()], "model.pt")
        support.save_all(folder / "source", support.oss_ranks(optimizer, 2), "optimizer_rank{}.pt")
    elif kind == "legacy":
        shutil.copytree(FIXTURES / "legacy" / rng.choice(LEGACY) / "input", folder / "source")
    else:
        architectures.case(rng.choice(MODELS), folder).rename(folder / "source")
    return folder / "source", kind == "model"


def passes(source, output, **options):
    try:
        return verify(source, output, **options).ok
    except InternalError:
        raise
    except CheckpointError:
        return False


def change(file, rng):
    """Change what a file says: a setting, or the last byte of a tensor. Or delete it."""
    data = bytearray(file.read_bytes())
    if rng.random() < 0.25:
        file.unlink()
    elif file.name.endswith("index.json"):
        file.write_text(file.read_text().replace('"total_size": ', '"total_size": 1'))
    elif file.suffix == ".json":
        file.write_text(json.dumps(json.loads(data) | {"changed": True}))
    elif file.name == ".metadata":
        file.write_bytes(data.replace(b"weight", b"wright"))
    else:
        name = data.find(b"converted/data/0")
        data[name + 20 + int.from_bytes(data[name + 18 : name + 20], "little") if name > 0 else -1] ^= 1
        file.write_bytes(data)


@pytest.mark.parametrize("seed", seeds(25, 300))
def test_an_output_verifies_until_any_file_of_it_changes(seed, tmp_path):
    rng = random.Random(seed)
    source, is_model = drawn_source(rng, tmp_path)
    for _ in range(20):
        name, writing = rng.choice(PLAIN + FOR_A_MODEL * 2 * is_model)
        reading = rng.choice([{}, {}, {"weights_only": True}, {"dtype": "float64"}, *RENAMING])
        if passes_conversion(source, tmp_path / name, writing | reading):
            break
    output = tmp_path / name
    assert verify(source, output, **reading).differences == []
    copy = (shutil.copytree if output.is_dir() else shutil.copy)(output, tmp_path / f"copy-{name}")
    assert verify(source, copy, **reading).differences == []
    if "format" in writing or not reading:
        assert verify(output, copy).differences == []
    change(rng.choice(sorted(output.iterdir())) if output.is_dir() else output, rng)
    assert not passes(source, output, **reading)


def passes_conversion(source, output, options):
    """Not every drawn option fits every source."""
    try:
        convert(source, output, **options)
    except InternalError:
        raise
    except CheckpointError:
        return False
    return True


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_a_copy_of_a_source_verifies_until_it_changes(seed, tmp_path):
    rng = random.Random(seed)
    source, _ = drawn_source(rng, tmp_path)
    copy = shutil.copytree(source, tmp_path / "copy")
    assert verify(source, copy).differences == []
    (copy / Path(inspect(source).files[0]).name).unlink()
    assert not passes(source, copy)


@pytest.mark.parametrize(
    "edit",
    [
        lambda saved: saved["extra"].update(step=3),
        lambda saved: saved["optimizer"]["param_groups"][0].update(lr=1.0),
        lambda saved: saved.pop("optimizer"),
        lambda saved: saved["model"].pop("embed.weight"),
    ],
)
def test_an_output_that_was_edited_in_torch_differs(edit, tmp_path):
    support.save_all(tmp_path / "source", [{**saved, "step": 2} for saved in support.language_ranks()[2]])
    convert(tmp_path / "source", tmp_path / "out.pt")
    architectures.edit(tmp_path / "out.pt", lambda saved: None)
    assert verify(tmp_path / "source", tmp_path / "out.pt")
    architectures.edit(tmp_path / "out.pt", edit)
    assert not passes(tmp_path / "source", tmp_path / "out.pt")


def test_a_header_that_would_mislead_torch_is_a_difference(tmp_path):
    torch.save({"weight": torch.randn(64)}, tmp_path / "source.pt")
    convert(tmp_path / "source.pt", tmp_path / "out.pt")
    data = bytearray((tmp_path / "out.pt").read_bytes())
    data[data.find(b"converted/data/0") - 2] ^= 4  # the length of what lies between the name and the data
    (tmp_path / "out.pt").write_bytes(data)
    assert "does not lead to its data" in verify(tmp_path / "source.pt", tmp_path / "out.pt").differences[0]


def test_a_folder_with_several_outputs_passes_only_if_all_do(tmp_path):
    one, other = (
        architectures.save_llama(tmp_path / name, architectures.llama_weights(seed=len(name))) for name in ("a", "bc")
    )
    convert(one, tmp_path / "out", format="meta")
    convert(one, tmp_path / "out", format="transformers", overwrite=True)
    assert verify(one, tmp_path / "out")
    convert(other, tmp_path / "out", format="transformers", overwrite=True)
    assert all(text.startswith("transformers") for text in verify(one, tmp_path / "out").differences or [""])
    assert verify(one, tmp_path / "out", format="meta") and verify(other, tmp_path / "out", format="transformers")
    with pytest.raises(CheckpointError, match="holds no output in the format dcp"):
        verify(one, tmp_path / "out", format="dcp")

    convert(one, tmp_path / "files/model.pt")
    convert(other, tmp_path / "files/model.safetensors")
    assert not verify(one, tmp_path / "files") and verify(one, tmp_path / "files", format="pt")


def test_a_config_from_elsewhere_is_still_known_to_have_changed(tmp_path):
    source = architectures.save_llama(tmp_path / "llama", architectures.llama_weights())
    convert(source, tmp_path / "first", format="transformers")
    convert(tmp_path / "first", tmp_path / "weights/model.pt")
    convert(tmp_path / "weights", tmp_path / "out", format="transformers", config=tmp_path / "first/config.json")
    assert verify(tmp_path / "weights", tmp_path / "out")
    config = architectures.read_json(tmp_path / "out/config.json")
    (tmp_path / "out/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert verify(tmp_path / "weights", tmp_path / "out").differences == [
        "config.json has changed since it was written"
    ]


@pytest.mark.parametrize(
    ("name", "file", "text"), [("out", ".metadata", b"TensorProperties"), ("out.pt", "", b"version")]
)
def test_a_flipped_bit_that_only_torch_would_meet(name, file, text, tmp_path):
    source = save_all(tmp_path / "source", language_ranks(2)[2])
    convert(source, tmp_path / name)
    data = bytearray((tmp_path / name / file).read_bytes())
    data[data.rindex(text)] ^= 1
    (tmp_path / name / file).write_bytes(data)
    assert not passes(source, tmp_path / name)


def test_a_copy_of_the_source_vouches_for_no_output_beside_it(tmp_path):
    paths = save_all(tmp_path / "source", language_ranks(2)[2])
    shutil.copytree(tmp_path / "source", tmp_path / "out")
    convert(save_all(tmp_path / "other", language_ranks(2, seed=1)[2]), tmp_path / "out/model.safetensors")
    assert not verify(paths, tmp_path / "out")
