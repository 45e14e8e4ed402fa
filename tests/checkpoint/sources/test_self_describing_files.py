"""Files that hold all that is needed convert and load without further help."""

import argparse

import pytest
import torch
from torch import nn

from compat.checkpoint import convert, load, save
from tests.checkpoint import fixture_models as models
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all


def translator(is_shared=True):
    def side():
        return nn.ModuleDict({"embed_tokens": nn.Embedding(7, 4), "layers": nn.ModuleList([nn.Linear(4, 4)])})

    model = nn.ModuleDict({"encoder": side(), "decoder": side()})
    model.decoder.output_projection = nn.Linear(4, 7, bias=False)
    if is_shared:
        model.decoder.embed_tokens = model.encoder.embed_tokens
    model.decoder.output_projection.weight = model.decoder.embed_tokens.weight
    return model


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        lambda **own: {"cfg": {"model": argparse.Namespace(**own)}},
        lambda **own: {"cfg": {"model": own}, "args": None},
        lambda **own: {"args": argparse.Namespace(**own)},
    ],
    ids=["namespace", "dict", "args"],
)
def test_fairseqs_share_all_embeddings(settings, is_shared, tmp_path):
    model, optimizer = support.trained(translator(is_shared))
    ranks = [support.fsdp_rank(model, optimizer, ["", "encoder.layers.0"], rank, 3) for rank in range(3)]
    for saved in ranks:
        ties = saved["meta"]["param_metadata"][0]["shared_param_info"]
        ties[:] = [pair for pair in ties if pair[1] != "decoder.embed_tokens.weight"]  # fairscale meets a module once
        saved |= {"optimizer_history": [], **settings(share_all_embeddings=is_shared)}
    save_all(tmp_path / "source", ranks)
    output, report = converted(tmp_path / "source", tmp_path)
    assert_matches(output, model, optimizer)
    assert ("decoder.embed_tokens.weight" in report.ties) == is_shared
    convert(tmp_path / "source", tmp_path / "own.pt", keep_layout=True)
    assert_same_bits(torch.load(tmp_path / "own.pt", weights_only=False)["model"], model.state_dict())


@pytest.mark.parametrize("is_sharded", [True, False])
def test_the_trunk_or_a_head_of_a_vissl_file(is_sharded, tmp_path):
    trunk, head, at = models.Net(), nn.Linear(3, 5), "classy_state_dict.base_model.model"
    bases = [{"model": {"trunk": trunk.state_dict(), "heads": nn.ModuleList([head]).state_dict()}}]
    if is_sharded:
        pairs = [[support.fsdp_rank(own, None, [""], rank, 2) for own in (trunk, head)] for rank in range(2)]
        bases = [{key: {"trunk": a[key], "heads": [b[key]]} for key in ("model", "meta")} for a, b in pairs]
    files = save_all(tmp_path, [{"classy_state_dict": {"base_model": base}} for base in bases], "last_shard{}.torch")
    for key, child in ((f"{at}.trunk", trunk), (f"{at}.heads[0]", head), (f"{at}/trunk", trunk)):
        output, report = converted(files, tmp_path, key=key)
        assert_matches(output, child)
        assert "was asked for" in report.not_kept[0]
    convert(files, tmp_path / "head.torch", format="pt", keep_layout=True, key=f"{at}.heads[0]")
    kept = torch.load(tmp_path / "head.torch")["classy_state_dict"]["base_model"]["model"]
    assert not kept["trunk"] and kept["heads"].keys() == {"0.weight", "0.bias"}
    load(files, fresh := models.Net(), key=f"{at}.trunk")
    assert_same_bits(fresh.state_dict(), trunk.state_dict())
    assert "has no model at" in refusal(files, tmp_path, key=f"{at}.neck")


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("world_size", [1, 3])
def test_whole_weights_beside_flat_moments(world_size, has_metadata, tmp_path):
    model, optimizer, ranks = support.language_ranks(world_size)
    for saved in ranks:
        saved |= {"model": support.whole_state(model, support.LAYERS), "meta": saved["meta"] if has_metadata else None}
    paths = save_all(tmp_path, ranks, "checkpoint_last-shard{}.pt")
    for source in (tmp_path, paths[-1]):
        options = {} if has_metadata else {"model": model}  # it tells a tie and a buffer from parameters
        assert_matches(converted(source, tmp_path, **options)[0], model, optimizer)


def with_views():
    model, table = nn.Linear(2, 2), torch.randn(2, 3, dtype=torch.cfloat)
    for name, view in {
        "table": table,
        "conjugate": table.conj(),
        "adjoint": table.mH,
        "negated": table.clone().conj().imag,
    }.items():
        model.register_buffer(name, view)
    return model


def values_of(model):
    return {name: tensor.resolve_conj().resolve_neg() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("name", ["out.pt", "out", "out.safetensors"])
@pytest.mark.parametrize("route", ["zip", "old container", "shards", "save"])
def test_buffers_that_are_conjugate_views(route, name, tmp_path):
    model, source = with_views(), tmp_path / "last.pt"
    if route == "shards":
        ranks = [support.fsdp_rank(model, None, [""], rank, 2) for rank in range(2)]
        for saved in ranks:
            saved["model"].update(model.named_buffers())
        source = save_all(tmp_path, ranks)
    elif route == "save":
        save(source, model)
    else:
        torch.save(model.state_dict(), source, _use_new_zipfile_serialization=route == "zip")
    assert convert(source, tmp_path / name).ties == {}
    load(tmp_path / name, fresh := with_views())
    assert_same_bits(values_of(fresh), values_of(model))
    assert_same_bits(converted(tmp_path / name, tmp_path)[0]["model"], values_of(model))


class Transposing(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("layer", [nn.Linear, Transposing], ids=["old", "new"])
@pytest.mark.parametrize("route", ["zip", "old container", "prefix", "converted", "own envelope", "no record"])
def test_a_versioned_hook_runs_as_under_torch(route, layer, tmp_path):
    model, source = nn.Sequential(layer(3, 3)), tmp_path / "last.pt"
    state = dict(model.state_dict()) if route == "no record" else model.state_dict()
    saved = nn.ModuleDict({"module": model}).state_dict() if route in ("prefix", "own envelope") else state
    torch.save({"model": saved}, source, _use_new_zipfile_serialization=route == "zip")
    if route in ("converted", "own envelope"):
        source = convert(source, tmp_path / "out.pt", keep_layout=route == "own envelope").destination
    stock, ours = nn.Sequential(Transposing(3, 3)), nn.Sequential(Transposing(3, 3))
    stock.load_state_dict(state)
    load(source, ours)
    assert_same_bits(ours.state_dict(), stock.state_dict())
