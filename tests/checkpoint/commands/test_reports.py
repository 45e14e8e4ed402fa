"""A report accounts for everything, a refusal blames the right thing, and advice works when it is followed."""

import argparse
import ast
import errno
import io
import json
import os
import re
import shlex
import sys

import numpy as np
import pytest
import torch
from torch import nn

from compat.checkpoint import (
    DamagedError,
    FairscaleReader,
    InternalError,
    convert,
    inspect,
    load,
    save,
    verify,
)
from compat.checkpoint.commands import conversion
from compat.checkpoint.sources import assembly
from compat.migrate.cli import main
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in the test's folder, and return what it printed: as text, or as an object with --json."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        main(list(map(str, words)))
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return command


PER_RANK = {
    "number": lambda rank: rank,
    "tensor": lambda rank: torch.full([5], rank, dtype=torch.uint8),
    "view": lambda rank: torch.arange(9.0)[rank : rank + 2],
    "array": lambda rank: ("MT19937", np.arange(3) + rank),
    "object": lambda rank: argparse.Namespace(seed=rank),
    "deep": lambda rank: {"a": {"b": {"c": [{"d": {rank}}]}}},
    "length": lambda rank: [0] * (rank + 1),
    "other keys": lambda rank: {f"file{rank}": 1},
}


@pytest.mark.parametrize("kind", PER_RANK)
@pytest.mark.parametrize("is_zip", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_values_that_differ_between_ranks_are_named(is_zip, kind, tmp_path):
    make, ranks = PER_RANK[kind], support.language_ranks(3)[2]
    ranks = [saved | {"cursor": make(rank // 2), "common": make(0)} for rank, saved in enumerate(ranks)]
    save_all(tmp_path / "source", ranks, _use_new_zipfile_serialization=is_zip)
    for options in ({}, {"keep_layout": True}):
        report = convert(tmp_path / "source", tmp_path / "out.pt", overwrite=True, **options)
        (line,) = (line for line in report.not_kept if "other ranks" in line)
        assert "cursor" in line and "common" not in line


def test_values_that_differ_in_other_places_are_named(tmp_path):
    ranks = support.language_ranks(2)[2]
    ranks[1]["only_on_rank_1"] = 1
    for rank, saved in enumerate(ranks):
        saved["model"]["norm._extra_state"] = {"seen": rank}
    own = [{"optimizer": saved.pop("optimizer") | {"loss_scale": 2.0**n}, "cursor": n} for n, saved in enumerate(ranks)]
    save_all(tmp_path / "shards", ranks, "model-rank{}.pt")
    save_all(tmp_path / "shards", own, "optimizer-rank{}.pt")
    said = " ".join(converted(tmp_path / "shards", tmp_path)[1].not_kept)
    assert all(name in said for name in ("only_on_rank_1", "norm._extra_state", "loss_scale", "cursor"))

    parts = [{"model": part, "rng": number} for number, part in enumerate(llama(3)[1])]
    assert "rng" in converted(save_all(tmp_path, parts, "mp_rank_{}.pt"), tmp_path)[1].not_kept[0]


@pytest.mark.parametrize("prefix", ["module.", "_module.", "module.module.", "_orig_mod.module."])
def test_a_prefix_that_may_be_a_real_child_is_an_assumption(prefix, run):
    state = nn.Linear(2, 2).state_dict()
    torch.save({prefix + name: tensor for name, tensor in state.items()}, "last.pt")
    (line,) = run("inspect", "last.pt", "--json")["assumed"]
    assert prefix in line and "--model" in line
    assert len(re.findall(rf"(?m)^assumed +{re.escape(line)}$", run("convert", "last.pt", "-o", "out.pt"))) == 1
    assert run("verify", "last.pt", "out.pt", "--json")["assumed"] == [line]
    assert inspect("last.pt", model=nn.Linear(2, 2)).assumed == inspect("out.pt").assumed == []


def test_the_order_that_only_the_model_gives_is_an_assumption(tmp_path, caplog):
    model, optimizer = support.trained(models.Net())
    ranks = [support.fsdp_rank(model, None, [""], rank, 2) for rank in range(2)]
    assert inspect(save_all(tmp_path / "recorded", ranks), model=models.Net).assumed == []
    flat = save_all(tmp_path / "flat", [saved["model"] for saved in ranks])
    assert "equal size" in inspect(flat, model=models.Net).assumed[0]
    load(flat, models.Net())
    assert "Assumed" in caplog.text
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "whole.pt")
    assert "equal shape" in inspect(tmp_path / "whole.pt", model=models.Net).assumed[0]


WRONG_OPTIONS = [
    *({"key": 0}, {"key": ["a"]}, {"optimizer_key": 0}, {"dtype": "int9"}, {"dtype": 16}, {"tensor_parallel": 2}),
    *({"weight_only": True}, {"include": [1]}, {"rename": "a=b"}),
]


@pytest.mark.parametrize("options", WRONG_OPTIONS, ids=str)
def test_a_wrong_argument_is_found_before_any_file_gets_the_blame(options, tmp_path):
    (source := tmp_path / "damaged.pt").write_bytes(b"PK\x03\x04")
    for call in (
        lambda: inspect(source, **options),
        lambda: convert(source, tmp_path / "out.pt", **options),
        lambda: verify(source, source, **options),
        lambda: load(source, nn.Linear(2, 2), **options),
        lambda: FairscaleReader(source, **options),
    ):
        with pytest.raises((TypeError, ValueError)) as raised:
            call()
        assert " --" not in f" {raised.value}"


@pytest.mark.parametrize("options", [{"model": 3}, {"format": "npz"}, {"max_shard_size": "large"}], ids=str)
def test_a_wrong_argument_of_convert(options, tmp_path):
    with pytest.raises((TypeError, ValueError)):
        convert(tmp_path / "absent.pt", tmp_path / "out", **options)


@pytest.mark.parametrize("crash", [TypeError, KeyError, AssertionError, RuntimeError, StopIteration, UnboundLocalError])
@pytest.mark.parametrize("place", [(assembly, "read_extra"), (conversion, "write_plan")], ids=lambda place: place[1])
def test_our_own_crash_is_called_that(place, crash, run, monkeypatch):
    def fail(*_):
        raise crash("a slip")

    torch.save(nn.Linear(2, 2).state_dict(), "last.pt")
    monkeypatch.setattr(*place, fail)
    with pytest.raises(InternalError, match="fault in compat") as raised:
        convert("last.pt", "out.pt")
    assert not isinstance(raised.value, DamagedError) and raised.value.__cause__ is not None
    assert run("convert", "last.pt", "-o", "out.pt", "--json")["type"] == "InternalError"
    assert "in fail" not in str(raised.value) and "COMPAT_TRACEBACK=1" in str(raised.value)
    monkeypatch.setenv("COMPAT_TRACEBACK", "1")
    assert "in fail" in run("convert", "last.pt", "-o", "out.pt", "--json")["error"]
    assert os.listdir() == ["last.pt"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


PAST_A_LIMIT = {
    "dimensions": lambda: torch.zeros([1] * 33),
    "expansion": lambda: torch.zeros(1).expand(2**33),
    "nesting": lambda: nested(120),
    "key": lambda: {tuple(range(2000)): 0},
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_limit_is_called_a_limit(is_zip, kind, tmp_path):
    saved = {"model": nn.Linear(2, 2).state_dict(), "value": PAST_A_LIMIT[kind]()}
    torch.save(saved, tmp_path / "last.pt", _use_new_zipfile_serialization=is_zip)
    message = refusal(tmp_path, tmp_path)
    assert "past the limit" in message and "corrupt" not in message and "download" not in message


KEYS = ["ema", "ema $(echo x)", "it's", 'a "b"', "a,b", "a;b", "a. b", "a/b[0]", "*", "größe", "-ema", "a --model b"]


@pytest.mark.parametrize("key", KEYS)
def test_the_advised_key_works_in_a_shell_and_in_python(key, run, tmp_path):
    (average, _, others), ranks = support.language_ranks(2, seed=1), support.language_ranks(2)[2]
    ranks = [{"model": own["model"], key: others[n]["model"], "meta": own["meta"]} for n, own in enumerate(ranks)]
    save_all(tmp_path / "my run", ranks)

    (line,) = run("inspect", "my run", "--key", "model", "--json")["not_kept"]
    words = shlex.split(line.partition("convert it with ")[2])
    next_step = run("inspect", "my run", *words, "--json")["next_step"]
    run(*shlex.split(next_step)[3:])
    assert_matches(converted("converted.safetensors", tmp_path)[0], average)

    (line,) = inspect("my run", key="model").not_kept
    advised = ast.literal_eval(line.partition("convert it with key=")[2])
    assert_matches(converted("my run", tmp_path, key=advised)[0], average)


def test_json_lists_are_whole(run, tmp_path):
    many = [f"item{chr(97 + number // 26)}{chr(97 + number % 26)}" for number in range(60)]

    def assert_all_in(values):
        assert all(name in json.dumps(values) for name in many)

    for name in many:
        save(f"runs/{name}.pt", nn.Linear(1, 1))
    assert_all_in(run("inspect", "runs", "--json")["details"])
    torch.save({name: nn.Linear(1, 1).state_dict() for name in many}, "models.pt")
    assert_all_in(run("inspect", "models.pt", "--json")["details"])
    assert_all_in(run("inspect", "models.pt", "--key", "absent", "--json")["details"])

    def state(value):
        return {"weight": torch.ones(2, 2), **{f"{name}.running_mean": torch.full([2], value) for name in many}}

    save_all(tmp_path / "ranks", [{"model": state(n), **dict.fromkeys(many, n)} for n in (0.0, 1.0)], "rank{}.pt")
    report = run("convert", "ranks", "-o", "out.pt", "--json")
    for key in ("extra", "notices", "not_kept"):
        assert_all_in(report[key])
    assert_all_in(run("verify", "ranks/rank1.pt", "out.pt", "--json")["differences"])


@pytest.mark.parametrize("words", [["inspect"], ["inspect", "--json"], ["convert", "-o", "out.pt"]], ids=" ".join)
@pytest.mark.parametrize("fault", ["full", "unread pipe", "closed"])
def test_a_stdout_that_takes_nothing(fault, words, tmp_path, monkeypatch, capsys):
    class Full(io.FileIO):
        def write(self, data):
            if os.path.samestat(os.fstat(self.fileno()), os.stat(os.devnull)):
                return len(data)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    torch.save(weights := nn.Linear(2, 2).state_dict(), "last.pt")
    unread, pipe = os.pipe()
    os.close(unread)
    with (
        io.TextIOWrapper((Full if fault == "full" else io.FileIO)(pipe, "w")) as stream,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", None if fault == "closed" else stream)
        status = main([words[0], "last.pt", *words[1:]])
    assert (status, "No space" in capsys.readouterr().err) == ((1, True) if fault == "full" else (0, False))
    if "convert" in words:
        assert_same_bits(torch.load("out.pt")["model"], weights)
