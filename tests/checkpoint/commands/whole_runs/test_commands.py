"""`inspect --all` and `convert --all`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from compat.checkpoint import convert, verify
from compat.checkpoint.commands import whole_runs
from tests.checkpoint.commands.whole_runs import layouts
from tests.checkpoint.commands.whole_runs.layouts import saved_at, shards, whole
from tests.checkpoint.support import assert_matches, assert_same_bits, snapshot

STEPS = (1, 2, 20)
CONVERT = "convert run -o out/{name}.safetensors"


@pytest.fixture
def three(run):
    shards(run, "step_STEP/shard{}.pt", STEPS)


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


def flip(file, at):
    data = bytearray(Path(file).read_bytes())
    data[at if isinstance(at, int) else data.index(at)] ^= 1
    Path(file).write_bytes(data)


def test_inspect_lists_step_size_and_state(run, listed, command):
    layouts.fairseq(run)
    layouts.dcp_folders(run)
    whole(run, 1, "final.pt", "final_optim.pt")
    os.truncate(run / "checkpoint_2_300-shard1.pt", 100)
    (run / "checkpoint1-shard1.pt").unlink()
    entries = listed("inspect run")
    assert [(name, entry["step"], entry["state"]) for name, entry in entries.items()] == [
        ("checkpoint1", None, "incomplete"),
        ("checkpoint2", 2, "readable"),
        ("checkpoint_2_300", 300, "damaged"),
        ("checkpoint_best", 1, "readable"),
        ("checkpoint_last", 300, "readable"),
        ("final", 2, "readable"),
        ("step-20", 20, "readable"),
        ("step-100", 100, "readable"),
    ]
    for name, files in (("checkpoint2", "checkpoint2-*"), ("step-20", "step-20/*"), ("final", "final*")):
        assert entries[name]["size"] == sum(file.stat().st_size for file in run.glob(files))
    assert entries["checkpoint2"]["ranks"] == 2 and entries["checkpoint_2_300"]["file"].endswith("shard1.pt")
    status, out, err = command("inspect run --all")
    assert status == 1 and "8 checkpoints: 1 incomplete, 6 readable, 1 damaged" in out and err.count("error:") == 2
    assert out.splitlines()[7].split()[:2] == ["step-20", "20"]
    command(out.split("python -m compat.migrate ")[1])
    assert len(os.listdir("converted")) == 6


def cut_short(folder):
    os.truncate(folder / "shard0.pt", 1000)


def emptied(folder):
    for file in folder.iterdir():
        file.write_bytes(b"")


def with_a_flipped_bit(folder):
    flip(folder / "shard1.pt", saved_at(int(folder.name[5:]))[2][1]["model"]["flat_param_0"].numpy().tobytes())


def without_a_rank(folder):
    (folder / "shard0.pt").unlink()


def with_another_steps_rank(folder):
    shutil.copy(folder.with_name("step_2") / "shard1.pt", folder)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 20])
@pytest.mark.parametrize("damage", [cut_short, emptied, with_a_flipped_bit, without_a_rank, with_another_steps_rank])
def test_one_damaged_checkpoint_stops_no_other(damage, step, run, three, command, states):
    damage(run / f"step_{step}")
    status, _, err = command(f"{CONVERT} --all")
    assert status == 1 and f"error: run/step_{step}" in err and "[2/3] step_2: converted" in err
    before = stamps("out")
    assert {path.stem for path in before} == {f"step_{own}" for own in STEPS if own != step}
    shards(run, "step_STEP/shard{}.pt", [step])
    assert states(CONVERT) == {f"step_{own}": "converted" if own == step else "kept" for own in STEPS}
    assert before.items() < stamps("out").items()
    for own in STEPS:
        assert_same_bits(load_file(f"out/step_{own}.safetensors"), saved_at(own)[0].state_dict())


def test_damaged_checkpoints_with_names_of_their_own(run, states):
    layouts.dcp_folders(run)
    (run / "step-100/.metadata").unlink()
    (run / "final.pt").write_bytes(b"")
    whole(run, 1, "a/model.pt", "a/optimizer.pt")
    os.truncate(run / "a/optimizer.pt", 100)
    expected = {"a": "damaged", "final": "damaged", "step-20": "readable", "step-100": "incomplete"}
    assert states("inspect run") == expected
    assert states(CONVERT)["a"] == "converted"


def test_a_damaged_output_is_replaced_only_with_overwrite(three, states):
    line = "convert run -o out/{name}.pt"
    states(line)
    sound = snapshot(Path("out"))
    os.truncate("out/step_1.pt", 0)
    os.truncate("out/step_2.pt", 500)
    flip("out/step_20.pt", saved_at(20)[0].embed.weight.detach().numpy().tobytes())
    damaged = snapshot(Path("out"))
    assert set(states(line).values()) == {"refused"} and snapshot(Path("out")) == damaged
    assert set(states(f"{line} --overwrite").values()) == {"converted"}
    assert snapshot(Path("out")) == sound


def test_any_other_output_needs_overwrite(three, listed, states):
    states(CONVERT)
    sound = snapshot(Path("out"))
    flip("out/step_1.safetensors", -1)
    Path("out/step_2.safetensors").write_text("my own notes")
    before = stamps("out")
    entries = listed(CONVERT)
    assert [entry["state"] for entry in entries.values()] == ["refused", "refused", "kept"]
    assert "differs" in entries["step_1"]["details"][0] and "--overwrite" in entries["step_2"]["next_step"]
    assert stamps("out") == before
    assert list(states(f"{CONVERT} --overwrite").values()) == ["converted", "converted", "kept"]
    assert snapshot(Path("out")) == sound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--format pt --bare", "--format pt"),
        ("--format pt", "--format pt --keep-layout"),
        ("--format pt", "--format pt --dtype bf16"),
        ("--format pt", "--format safetensors"),
        ("--bare", ""),
        ("", "--weights-only"),
        ("--max-shard-size 1000", "--max-shard-size 2000"),
    ],
)
def test_an_output_of_other_options_is_not_taken_for_done(first, second, run, states):
    shards(run, "step_STEP/shard{}.pt", [1])
    for options, state in ((first, "converted"), (first, "kept"), (second, "refused")):
        assert states(f"convert run -o out/{{name}} {options}") == {"step_1": state}


@pytest.mark.parametrize(
    "dest",
    [
        "run/{name}.safetensors",
        "run/{name}.pt",
        "run/{name}.pt --keep-layout",
        "run/{name}-dcp",
        "run/{name}/model.safetensors",
        "run/out/{name} --max-shard-size 1000",
        "link/out/{name}/{name}.pt",
    ],
)
def test_outputs_inside_the_run_are_no_sources(dest, run, states):
    shards(run, "step_STEP/shard{}.pt", (1, 2))
    Path("link").symlink_to(run)
    assert states(f"convert run -o {dest}") == {"step_1": "converted", "step_2": "converted"}
    for file in run.glob("step_1/shard*"):
        file.unlink()
    assert states(f"convert run -o {dest}") == {"step_2": "kept"}


def test_no_checkpoint_replaces_another(run, listed):
    whole(run, 1, "a.pt")
    whole(run, 2, "a-new.pt")
    before = (run / "a-new.pt").read_bytes()
    entries = listed("convert run -o run/{name}-new.pt --overwrite")
    assert "would replace the source" in entries["a"]["cause"] and entries["a-new"]["ok"]
    assert (run / "a-new.pt").read_bytes() == before


def test_a_name_does_not_choose_the_format(run, listed):
    shards(run, "old.pt/shard{}.pt", [1])
    assert listed("convert run -o out/{name}")["old.pt"]["format"] == "dcp"
    assert verify("run/old.pt", "out/old.pt")


def test_the_model_is_built_once(three, command):
    Path("net.py").write_text("print('built')\nfrom tests.checkpoint.fixture_models import Language")
    status, _, err = command(f"{CONVERT} --all --model net.py:Language")
    assert status == 0 and err.count("built") == 1


def test_an_interrupt_keeps_what_is_done(three, command, states, monkeypatch):
    def interrupted(team, found, *arguments, **options):
        if found.name == "step_2":
            raise KeyboardInterrupt
        return convert_on(team, found, *arguments, **options)

    convert_on = whole_runs.convert_on
    with monkeypatch.context() as patch:
        patch.setattr(whole_runs, "convert_on", interrupted)
        assert command(f"{CONVERT} --all")[0] == 130
    assert list(states(CONVERT).values()) == ["kept", "converted", "converted"]


def test_the_destination_needs_a_name(command):
    with pytest.raises(SystemExit, match="2"):
        command("convert run --all -o out.pt")


@pytest.mark.slow
def test_under_torchrun(run, three):
    convert(run / "step_1", "out/step_1.pt")
    cut_short(run / "step_2")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    line = ["-m", "compat.migrate", "convert", "run", "--all", "-o", "out/{name}.pt"]
    done = subprocess.run([*torchrun, *line], capture_output=True, text=True, timeout=200)
    assert done.returncode == 1 and done.stdout.count("3 checkpoints: 1 kept, 1 damaged, 1 converted") == 1
    assert_matches(torch.load("out/step_20.pt"), *saved_at(20)[:2])


def test_an_output_with_an_optimizer_is_not_what_weights_only_asks_for(run, states):
    shards(run, "step_STEP/shard{}.pt", (1,))
    states("convert run -o {name}.pt")
    assert states("convert run -o {name}.pt --weights-only --overwrite") == {"step_1": "converted"}
