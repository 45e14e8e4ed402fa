"""`include`, `exclude`, `rename` and `bare`."""

import json
import re
import shlex

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from compat.checkpoint import FairscaleReader, MissingError, convert, inspect, load, verify
from compat.migrate.cli import main
from compat.nn import Pipe
from compat.testing import assert_same_checkpoint
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def run(tmp_path):
    model, optimizer, ranks = support.language_ranks(3)
    save_all(tmp_path / "run", ranks)
    return model, optimizer, tmp_path / "run"


def inside(name, model):
    return nn.ModuleDict({name: model})


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors", "dcp"])
def test_names_carry_through_ties_and_optimizer_state(name, run, tmp_path):
    model, optimizer, source = run
    report = convert(source, tmp_path / name, rename={"": "net."})
    assert report.ties == {"net.head.weight": "net.embed.weight"}
    output = converted(tmp_path / name, tmp_path)[0]
    assert_same_bits(output["model"], inside("net", model).state_dict())
    if name == "out.pt":
        assert_matches(output, inside("net", model), optimizer)
    assert verify(source, tmp_path / name, rename={"": "net."}) and not verify(source, tmp_path / name)


def test_choosing_comes_before_renaming(run, tmp_path):
    model, optimizer, source = run
    options = {"include": ["layers.*"], "exclude": ["*.gate", "layers.0.*"], "rename": {r"layers\.(\d)\.": r"h\1."}}
    output, report = converted(source, tmp_path, **options)
    want = {f"h1.{name}": p for name, p in model.layers[1].named_parameters() if name != "gate"}
    assert_same_bits({n: t for n, t in output["model"].items() if n in want}, want)
    assert all(name.startswith("h") and not name.startswith("h0") for name in output["model"])
    for name, parameter in want.items():
        assert_same_bits(output["optimizer"]["state"][name], optimizer.state[parameter])
    assert output["optimizer"]["param_groups"][0]["params"] == list(output["optimizer"]["state"])
    assert "embed.weight" in " ".join(report.not_kept)
    assert inspect(source, **options).weights.keys() == output["model"].keys()


def test_a_tie_outlives_its_first_name(run, tmp_path):
    model, optimizer, source = run
    output, report = converted(source, tmp_path, exclude=["embed.*"])
    assert not report.ties and torch.equal(output["model"]["head.weight"], model.embed.weight)
    assert_same_bits(output["optimizer"]["state"]["head.weight"], optimizer.state[model.embed.weight])


def test_the_first_pattern_that_matches_counts(run, tmp_path):
    output, _ = converted(run[2], tmp_path, rename={"layers.0.": "layers.1.", "layers.1.": "layers.0."})
    assert torch.equal(output["model"]["layers.0.up.weight"], run[0].layers[1].up.weight)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"include": ["layers.*", "decoder.*"]}, "matches 'decoder.*'"),
        ({"exclude": ["up.weight"]}, "matches 'up.weight'"),
        ({"exclude": ["*"]}, "no tensor"),
        ({"rename": {"up": "x"}}, "matches 'up'"),
        ({"rename": {r"layers\.\d\.": ""}}, "would both be called"),
        ({"rename": {"head": "embed"}}, "would both be called embed.weight"),
        ({"rename": {"head.weight": ""}}, "no name left"),
    ],
)
def test_refusals(options, words, run, tmp_path):
    assert words in refusal(run[2], tmp_path, **options)


@pytest.mark.parametrize(
    "options", [{"include": "a*"}, {"rename": ["a=b"]}, {"rename": {"(": ""}}, {"rename": {"a": r"\2"}}]
)
def test_wrong_arguments_come_before_files(options, tmp_path):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        convert(tmp_path / "absent", tmp_path / "out.pt", **options)


@pytest.mark.parametrize("form", ["shards", "by position"])
def test_load_takes_them(form, run, tmp_path):
    model, optimizer, source = run
    if form == "by position":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source := tmp_path / "whole.pt")
    new = inside("net", models.Language())
    new_optimizer = torch.optim.AdamW(new.parameters())
    load(source, new, new_optimizer, rename={"": "net."})
    assert_same_bits(new["net"].state_dict(), model.state_dict())
    for ours, theirs in zip(new.parameters(), model.parameters(), strict=True):
        assert_same_bits(new_optimizer.state[ours], optimizer.state[theirs])
    layer = models.Language().layers[0]
    load(source, layer, include=["layers.1.*"], rename={"layers.1.": ""})
    assert_same_bits(layer.state_dict(), model.layers[1].state_dict())
    with pytest.raises(MissingError, match="nothing"):
        load(source, layer, include=["nothing"])


def test_state_by_position_follows_swapped_names(run, tmp_path):
    model, optimizer, _ = run
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "whole.pt")
    new = models.Language()
    new_optimizer = torch.optim.AdamW(new.parameters())
    load(tmp_path / "whole.pt", new, new_optimizer, rename={"layers.0.": "layers.1.", "layers.1.": "layers.0."})
    ours, theirs = new.layers[0].up.weight, model.layers[1].up.weight
    assert torch.equal(ours, theirs)
    assert_same_bits(new_optimizer.state[ours], optimizer.state[theirs])


def test_the_reader_takes_them(run):
    state = {"model": {"first.up.weight": torch.empty_like(run[0].layers[0].up.weight)}}
    dcp.load(state, storage_reader=FairscaleReader(run[2], rename={"layers.0": "first"}))
    assert torch.equal(state["model"]["first.up.weight"], run[0].layers[0].up.weight)


def test_the_kit_takes_them(run, tmp_path):
    convert(run[2], tmp_path / "out.pt", rename={"layers.": "h."})
    assert_same_checkpoint(run[2], tmp_path / "out.pt", rename={"layers.": "h."})


def test_the_notice_for_pipe_works_when_followed(tmp_path, capsys):
    plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    torch.save(Pipe(plain, balance=[1, 2], devices=["cpu", "cpu"]).state_dict(), tmp_path / "pipe.pt")
    assert main(["inspect", str(tmp_path / "pipe.pt"), "--json"]) == 0
    flags = shlex.split(re.search(r"--rename '.*'", " ".join(json.loads(capsys.readouterr().out)["notices"]))[0])
    assert main(["inspect", str(tmp_path / "pipe.pt"), *flags, "--exclude", "*.bias", "--json"]) == 0
    assert shlex.join(["--exclude", "*.bias", *flags]) in json.loads(capsys.readouterr().out)["next_step"]
    assert main(["convert", str(tmp_path / "pipe.pt"), "-o", str(tmp_path / "plain.pt"), "--bare", *flags]) == 0
    assert "partitions" not in capsys.readouterr().out
    assert_same_bits(torch.load(tmp_path / "plain.pt"), plain.state_dict())


def load_with_dcp(model, path):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=path)


STOCK_LOADERS = {
    "pytorch_model.bin": lambda model, path: model.load_state_dict(torch.load(path)),
    "model.safetensors": safetensors.torch.load_model,
    "dcp": load_with_dcp,
}


@pytest.mark.parametrize("name", STOCK_LOADERS)
def test_bare_is_what_stock_loaders_take(name, run, tmp_path):
    report = convert(run[2], tmp_path / name, bare=True)
    model = models.Language()
    STOCK_LOADERS[name](model, tmp_path / name)
    assert_same_bits(model.state_dict(), run[0].state_dict())
    assert report.bare and not any("bare" in notice for notice in report.notices)
    assert verify(run[2], tmp_path / name).differences == []
    load(tmp_path / name, model := models.Language())
    assert_same_bits(model.state_dict(), run[0].state_dict())


def test_bare_safetensors_of_a_whole_state_dict_need_the_model_for_its_ties(run, tmp_path):
    torch.save(support.whole_state(run[0], support.LAYERS), tmp_path / "whole.pt")
    assert "model=" in convert(tmp_path / "whole.pt", tmp_path / "twice.safetensors", bare=True).notices[-1]
    convert(tmp_path / "whole.pt", tmp_path / "once.safetensors", bare=True, model=models.Language)
    safetensors.torch.load_model(model := models.Language(), tmp_path / "once.safetensors")
    assert_same_bits(model.state_dict(), run[0].state_dict())


def test_another_tools_state_dict_is_not_taken_for_bare(run, tmp_path):
    torch.save(run[0].state_dict(), tmp_path / "weights.pt")
    assert "optimizer is 'absent', not 'there'" in verify(run[2], tmp_path / "weights.pt").differences
