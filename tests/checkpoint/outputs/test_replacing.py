"""An output replaces its own files and no others, whenever it is stopped."""

import errno
import json
import os
import random
import shutil
import signal
import stat
import sys

import pytest
import torch

from compat.checkpoint import CheckpointError, DestinationError, convert, inspect, save, verify
from compat.checkpoint.outputs import writer
from tests.checkpoint.live.harness import net
from tests.checkpoint.models import support as architectures
from tests.checkpoint.models.support import llama_weights, save_llama
from tests.checkpoint.outputs.test_interruptions import after, in_child
from tests.checkpoint.support import refusal, seeds, snapshot

FOLDERS = [
    {},
    {"max_shard_size": 30_000},
    {"keep_layout": True, "parts": 2},
    {"format": "transformers"},
    {"format": "transformers", "max_shard_size": 30_000},
    {"format": "meta", "parts": 2},
]
FILES = [{"format": "pt"}, {"format": "safetensors"}]
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """An older model and a newer one."""
    folder = tmp_path_factory.mktemp("llamas")
    return [save_llama(folder / name, llama_weights(seed=seed)) for seed, name in enumerate(["old", "new"])]


def add_other_files(folder, rng):
    """Files, links and folders of the user's, with what identifies each."""
    (folder / "logs/deep").mkdir(parents=True)
    for name in rng.sample(["README.md", "logs/deep/events", ".gitattributes", "model.txt", "__0_0.notes"], 3):
        (folder / name).write_text(name)
    torch.save({"position": 7}, folder / "sampler.pt")
    (folder / "link").symlink_to("logs")
    (folder / "dangling").symlink_to("nowhere")


def identities(paths):
    return {path: (os.lstat(path).st_ino, path.is_file() and path.read_bytes()) for path in paths}


def stopped_at(count, how, work):
    """Do the work in a child, which is stopped at its `count`-th change to a folder. False if it got through."""

    def hook(event, arguments):
        nonlocal count
        if event in _CHANGES and (count := count - 1) == 0:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt if how == "ctrl-c" else OSError(errno.EIO, "Input/output error")

    def child():
        sys.addaudithook(hook)
        try:
            work()
        except (CheckpointError, KeyboardInterrupt):
            return 1
        return int(count <= 0)

    status = in_child(child)
    assert status in (0, 1, -signal.SIGKILL)
    return status != 0


def state_of(destination, llamas):
    """Which model the destination holds, or None where readers refuse it. A mixture fails the test."""
    try:
        inspect(destination)
    except CheckpointError:
        return None
    format = "dcp" if (destination / ".metadata").exists() else None  # another format's files go after it has come
    verdicts = [verify(llama, destination, format=format) for llama in llamas]
    if not any(verdicts):  # whole weights, and so far without their config
        assert any(all(".json does not exist" in text for text in verdict.differences) for verdict in verdicts)
        return None
    return "old" if verdicts[0] else "new"


@pytest.mark.parametrize("seed", seeds(12, 150))
def test_a_stop_at_any_point_leaves_the_old_or_the_new_and_all_other_files(seed, llamas, tmp_path):
    rng, destination = random.Random(seed), tmp_path / "outputs/out"
    options, overwrite = rng.choice(FOLDERS + FILES), rng.random() < 0.8
    is_folder, exists = options in FOLDERS, rng.random() < 0.85
    destination.parent.mkdir()
    add_other_files(destination.parent, rng)
    others = list(tmp_path.rglob("*"))
    if exists:
        alike = [other for other in FOLDERS + FILES if other.get("format") == options.get("format")]
        convert(llamas[0], destination, **(older := rng.choice(alike)))
    if exists and is_folder:
        own = set(destination.iterdir())
        add_other_files(destination, rng)
        others += [destination, *(path for path in destination.rglob("*") if path not in own)]
    before = identities(others)

    def work():
        convert(llamas[1], destination, overwrite=overwrite, **options)

    how = rng.choice(["kill", "kill", "ctrl-c", "error"])
    is_stopped = stopped_at(rng.randrange(1, 24), how, work)
    state = state_of(destination, llamas) if destination.exists() else None
    assert identities(others) == before
    if exists and not overwrite:
        assert state == "old"
        return
    assert is_stopped or state == "new"
    if exists and (how != "kill" or not is_folder or options == older == {}):
        assert state is not None
    if overwrite or state is None:
        work()
        assert not list(tmp_path.rglob("*.partial"))
    assert state_of(destination, llamas) == "new" and identities(others) == before


@pytest.mark.parametrize("options", FOLDERS[1:], ids=str)
def test_the_next_run_brings_back_what_a_killed_one_had_set_aside(options, llamas, tmp_path):
    def kill_at_the_first_new_file():
        after(os, "replace", lambda: (tmp_path / "out/.compat.partial").exists() and is_committing() and die())
        convert(llamas[1], tmp_path / "out", overwrite=True, **options)

    def is_committing():
        return any((tmp_path / "out").rglob("changes.json"))

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    convert(llamas[0], tmp_path / "out", **options)
    before = snapshot(tmp_path)
    assert in_child(kill_at_the_first_new_file) == -signal.SIGKILL
    assert state_of(tmp_path / "out", llamas) is None
    with pytest.raises(DestinationError, match="already exists"):
        convert(llamas[1], tmp_path / "out", **options)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("options", FOLDERS + FILES, ids=str)
def test_a_private_output_stays_private(options, llamas, tmp_path):
    def paths():
        return [tmp_path / "out", *(tmp_path / "out").rglob("*")]

    convert(llamas[0], tmp_path / "out", **options)
    for path in paths():
        path.chmod(0o700 if path.is_dir() else 0o600)
    convert(llamas[1], tmp_path / "out", overwrite=True, **options)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths()} == {0}


def test_a_folder_that_another_program_makes_meanwhile_is_shared(llamas, tmp_path, monkeypatch):
    def start_a_log():
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/log.txt").write_text("started")

    after(writer, "sync_files", start_a_log, monkeypatch.setattr)
    convert(llamas[1], tmp_path / "out", overwrite=True)
    assert verify(llamas[1], tmp_path / "out") and (tmp_path / "out/log.txt").read_text() == "started"
    assert os.listdir(tmp_path) == ["out"]


def test_an_empty_folder_is_free_and_stays_the_same_folder(llamas, tmp_path):
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    convert(llamas[0], tmp_path / "out", format="transformers")
    assert verify(llamas[0], tmp_path / "out") and (tmp_path / "out").stat().st_ino == inode


def test_save_goes_on_beside_the_users_own_checkpoint_files(tmp_path):
    save(tmp_path / "last", net(0))
    torch.save(net(5).state_dict(), tmp_path / "last/ema.pt")
    save(tmp_path / "last", net(1))
    assert inspect(tmp_path / "last").ignored_files == [str(tmp_path / "last/ema.pt")]
    shutil.copy(tmp_path / "last/ema.pt", tmp_path / "epoch1.pt")
    with pytest.raises(DestinationError, match="another checkpoint in it, epoch1"):
        save(tmp_path, net(1))


@pytest.mark.parametrize(
    ("options", "name", "words"),
    [
        ({"format": "meta"}, "ema.pth", "would take for the weights"),
        ({"max_shard_size": 30_000}, "model.safetensors", "would take for the weights"),
        ({"format": "transformers"}, "tokenizer.json", "not a tokenizer's file"),
        ({"format": "transformers"}, "vocab.txt", "has 999 tokens, and the model 264"),
    ],
)
def test_what_would_stay_and_mislead_is_refused(options, name, words, llamas, tmp_path):
    convert(llamas[0], tmp_path / "out", **options)
    (tmp_path / "out" / name).write_text("word\n" * 999)
    assert words in refusal(llamas[1], tmp_path, "out", overwrite=True, **options)


def test_plain_weights_do_not_go_under_another_models_config(llamas, tmp_path):
    convert(llamas[0], tmp_path / "out", format="transformers", max_shard_size=30_000)
    assert "config.json would stay" in refusal(llamas[1], tmp_path, "out", overwrite=True, max_shard_size=30_000)


def test_a_tokenizer_is_replaced_only_as_it_was_written(tmp_path):
    source, model = architectures.case("llama2", tmp_path), tmp_path / "model"
    options = {"format": "transformers", "overwrite": True}
    convert(source, model, **options)
    (model / "tokenizer_config.json").write_text("junk")
    convert(source, model, **options)
    settings = json.dumps(architectures.read_json(model / "tokenizer_config.json") | {"pad_token": "<unk>"})
    (model / "tokenizer_config.json").write_text(settings)
    assert "the source brings its own" in refusal(source, tmp_path, "model", **options)

    (source / "tokenizer.model").rename(tmp_path / "aside")
    convert(source, model, dtype="float64", **options)
    assert (model / "tokenizer_config.json").read_text() == settings and (model / "tokenizer.model").exists()
    assert verify(source, model, dtype="float64")


def test_our_own_tokenizer_goes_with_its_model(llamas, tmp_path):
    convert(architectures.case("llama2", tmp_path), tmp_path / "model", format="transformers")
    report = convert(llamas[0], tmp_path / "model", format="transformers", overwrite=True)
    assert sorted(os.listdir(tmp_path / "model")) == ["config.json", "model.safetensors"]
    assert any("went with it" in notice and "tokenizer.model" in notice for notice in report.notices)


def killed_before_the_config_appears(llamas, destination):
    def die(event, arguments):
        if event == "os.rename" and arguments[1] == str(destination / "config.json"):
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        sys.addaudithook(die)
        convert(llamas[1], destination, format="transformers", overwrite=True)

    in_child(work)


def test_a_kill_while_a_killed_run_is_undone(llamas, tmp_path):
    convert(llamas[0], destination := tmp_path / "out", format="transformers")
    for _ in range(2):
        killed_before_the_config_appears(llamas, destination)
    with pytest.raises(DestinationError, match="already exists"):
        convert(llamas[1], destination, format="transformers")
    assert verify(llamas[0], destination)


def test_what_was_written_after_a_kill_is_never_undone(llamas, tmp_path):
    convert(llamas[0], destination := tmp_path / "out", format="transformers")
    old = (destination / "model.safetensors").read_bytes()
    killed_before_the_config_appears(llamas, destination)
    (destination / "model.safetensors").write_bytes(b"a later fine-tune")
    with pytest.raises(DestinationError, match="written into it since"):
        convert(llamas[1], destination, format="transformers", overwrite=True)
    assert {b"a later fine-tune", old} <= set(snapshot(destination).values())


@pytest.mark.parametrize(("old", "new"), [({}, {}), (FILES[0], {}), (FOLDERS[3], FOLDERS[4])])
def test_private_weights_stay_private_under_other_names(old, new, llamas, tmp_path):
    convert(llamas[0], destination := tmp_path / "out", **old)

    def weights():
        files = [destination] if destination.is_file() else destination.iterdir()
        return [file for file in files if file.suffix in (".distcp", ".safetensors") or file == destination]

    for file in weights():
        file.chmod(0o600)
    convert(llamas[1], destination, overwrite=True, **new)
    assert {stat.S_IMODE(file.stat().st_mode) for file in weights()} == {0o600}


def test_files_that_are_no_checkpoints_are_not_replaced(llamas, tmp_path):
    (tmp_path / "notes").write_text("to do")
    with pytest.raises(DestinationError, match="holds no checkpoint"):
        save(tmp_path / "notes", net())
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text('{"lr": 0.1}')
    assert "describes no model" in refusal(llamas[0], tmp_path, "project", format="transformers", overwrite=True)


def test_another_models_generation_settings_do_not_stay(llamas, tmp_path):
    convert(llamas[0], tmp_path / "out", format="transformers")
    (tmp_path / "out/generation_config.json").write_text('{"eos_token_id": [2, 128009]}')
    assert "128009" in refusal(llamas[1], tmp_path, "out", format="transformers", overwrite=True)


def test_weights_of_other_shapes_do_not_go_into_a_models_folder(llamas, tmp_path):
    convert(llamas[0], tmp_path / "out", format="transformers")
    assert "config.json would stay" in refusal(llamas[1], tmp_path, "out/model.safetensors", overwrite=True)
    shutil.copytree(llamas[0], tmp_path / "download")
    (tmp_path / "download/consolidated.01.pth").unlink()
    options = {"keep_layout": True, "parts": 2, "overwrite": True}
    assert "params.json would stay" in refusal(llamas[1], tmp_path, "download", **options)


def test_the_data_file_of_a_killed_run_does_not_take_the_folder(llamas, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/__0_123456789012.distcp").write_bytes(b"half")
    convert(llamas[0], tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.distcp"))) == 1
