"""Merge the parts of Llama, OPT and models with a plan of their own."""

import copy
import json

import pytest
import torch
from torch import nn

from compat.checkpoint import convert, inspect, verify
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all

WIDTH = 8


def model_of(shapes):
    model = nn.Module()
    for name, shape in shapes.items():
        module = model
        for part in name.split(".")[:-1]:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(name.rpartition(".")[2], nn.Parameter(torch.randn(shape)))
    return model


def cut(tensor, name, dims, part, count):
    dim = next((dim for word, dim in dims.items() if word in name), None)
    if dim is None or not tensor.dim():
        return tensor.detach().clone()
    blocks = tensor.detach().chunk(3) if "qkv" in name else [tensor.detach()]
    return torch.cat([block.chunk(count, dim)[part] for block in blocks], dim)


def llama(version, count=2):
    layer = {"attention.wq": (8, 8), "attention.wk": (4, 8), "attention.wv": (4, 8), "attention.wo": (8, 8)}
    layer |= {"feed_forward.w1": (12, 8), "feed_forward.w2": (8, 12), "feed_forward.w3": (12, 8)}
    layer |= {"attention_norm": (8,), "ffn_norm": (8,)}
    shapes = {
        "tok_embeddings": (16, 8),
        **{f"layers.0.{k}": s for k, s in layer.items()},
        "norm": (8,),
        "output": (16, 8),
    }
    model = model_of({f"{name}.weight": shape for name, shape in shapes.items()}).bfloat16()
    dims = {"norm": None, "tok_": int(version < 3), "wo": 1, "w2": 1, "": 0}
    return model, [{n: cut(t, n, dims, part, count) for n, t in model.state_dict().items()} for part in range(count)]


OPT_DIMS = {"norm": None, "out_proj.weight": 1, "fc2.weight": 1, "qkv": 0, "fc1": 0, "embed_tokens": 0, "output_": 0}


def opt():
    layer = {"self_attn.qkv_proj": (24, 8), "self_attn.out_proj": (8, 8), "final_layer_norm": (8,)}
    layer |= {"fc1": (12, 8), "fc2": (8, 12)}
    shapes = {"decoder.embed_tokens.weight": (10, 8), "decoder.embed_positions.weight": (5, 8)}
    for name, shape in ((f"decoder.layers.{n}.{key}", shape) for n in range(2) for key, shape in layer.items()):
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    model = model_of(shapes | {"decoder.output_projection.weight": (10, 8)})
    model.decoder.output_projection.weight = model.decoder.embed_tokens.weight
    return model


def save_opt(folder, model, optimizer, ranks, keys=("model", "meta", "optimizer")):
    spelled = {"model": "model", "meta": "shard_metadata", "optimizer": "last_optimizer_state"}
    for part in range(2):
        own, state = copy.deepcopy((model, optimizer))
        for name, parameter in own.named_parameters():
            parameter.data = cut(parameter, name, OPT_DIMS, part, 2)
            state.state[parameter] = {key: cut(t, name, OPT_DIMS, part, 2) for key, t in state.state[parameter].items()}
        saved = [
            support.fsdp_rank(own, state, ["", "decoder.layers.0", "decoder.layers.1"], r, ranks) for r in range(ranks)
        ]
        pattern = f"checkpoint_1_4000.pt-model_part-{part}" + "-shard{}" * (ranks > 1) + ".pt"
        save_all(
            folder, [{spelled[key]: rank[key] for key in keys} | {"optimizer_history": []} for rank in saved], pattern
        )


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("version", [2, 3])
def test_llama(version, count, tmp_path):
    model, parts = llama(version, count)
    paths = save_all(tmp_path, parts, "consolidated.{:02}.pth")
    for options in ({}, {"model": model}, {"tensor_parallel": "llama"}):
        output, report = converted(paths[1], tmp_path, **options)
        assert_matches(output, model)
        assert "format='transformers'" in report.notices[-1]
    convert(tmp_path, tmp_path / "merged/consolidated.00.pth", keep_layout=True)
    assert_same_bits(torch.load(tmp_path / "merged/consolidated.00.pth"), model.state_dict())
    assert verify(paths, tmp_path / "merged") and not inspect(tmp_path / "merged").needs_conversion


@pytest.mark.parametrize(
    ("gone", "words"), [([1], "part 1 is"), ([3], "part 3 is"), ([1, 2, 3], "parts 1, 2, 3 are"), ([0], "part 0 is")]
)
def test_a_missing_part(gone, words, tmp_path):
    paths = save_all(tmp_path, llama(3, 4)[1], "consolidated.{:02}.pth")
    for part in gone:
        paths[part].unlink()
    assert f"{words} missing" in refusal(tmp_path, tmp_path)


def test_a_copied_part_or_one_of_another_model(tmp_path):
    parts = llama(3)[1]
    assert "copy of the other" in refusal(save_all(tmp_path, parts[:1] * 2, "consolidated.{:02}.pth"), tmp_path)
    assert "should be replicated" in refusal(
        save_all(tmp_path, [parts[0], llama(3)[1][1]], "consolidated.{:02}.pth"), tmp_path
    )


def test_norms_that_drifted_take_part_zeros_value(tmp_path):
    model, parts = llama(3)
    parts[1]["norm.weight"] += 0.01
    output, report = converted(save_all(tmp_path, parts, "consolidated.{:02}.pth"), tmp_path)
    assert_matches(output, model)
    assert "norm.weight" in report.notices[0]


@pytest.mark.parametrize("ranks", [1, 3])
def test_opt_in_fsdp_shards_with_its_optimizer(ranks, tmp_path):
    model, optimizer = support.trained(opt())
    save_opt(tmp_path / "source", model, optimizer, ranks)
    assert_matches(converted(tmp_path / "source", tmp_path)[0], model, optimizer)
    convert(tmp_path / "source", tmp_path / "own.pt", keep_layout=True)
    assert_matches(converted(tmp_path / "own.pt", tmp_path)[0], model, optimizer)


@pytest.mark.parametrize("ranks", [1, 3])
def test_flat_parts_without_metadata_need_the_whole_model(ranks, tmp_path):
    model, optimizer = support.trained(opt())
    save_opt(tmp_path, model, optimizer, ranks, keys=("model", "optimizer"))
    assert "model= for the whole model" in refusal(tmp_path, tmp_path)
    assert_matches(converted(tmp_path, tmp_path, model=opt)[0], model, optimizer)


@pytest.mark.parametrize("pattern", ["mp_rank_{:02}/model.pt", "model-tp{}.pt", "model_{}.pt", "rank{}.pt"])
def test_another_model_needs_a_plan(pattern, tmp_path):
    model = model_of(
        {
            f"blocks.{n}.{key}": shape
            for n in range(2)
            for key, shape in (("qkv", (12, 4)), ("down.weight", (4, 6)), ("gain", (4,)))
        }
    )
    dims, source, plan = {"qkv": 0, "down": 1}, tmp_path / "source", tmp_path / "plan.json"
    save_all(
        source, [{n: cut(t, n, dims, part, 2) for n, t in model.state_dict().items()} for part in range(2)], pattern
    )
    message = refusal(source, tmp_path)
    assert "tensor_parallel=" in message or pattern == "model_{}.pt"
    plan.write_text(json.dumps({"*.qkv": {"dim": 0, "blocks": 3}}))
    message = refusal(source, tmp_path, tensor_parallel=plan)
    start = json.loads(message[message.index("{") : message.rindex("}") + 1])
    assert start == {**json.loads(plan.read_text()), "blocks.*.gain": "? of [4]", "blocks.*.down.weight": "? of [4, 3]"}
    for rules, words in (
        (start, "is no rule"),
        ({"*": 1}, "does not fit its rule"),
        ({"*": "replicated"}, "should be replicated"),
    ):
        plan.write_text(json.dumps(rules))
        assert words in refusal(source, tmp_path, tensor_parallel=plan)
    plan.write_text(json.dumps({"*.qkv": {"dim": 0, "blocks": 3}, "*.down.weight": -1, "*": "replicated"}))
    assert_matches(converted(source, tmp_path, tensor_parallel=plan)[0], model)
