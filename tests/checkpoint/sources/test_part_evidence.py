"""What tensor-parallel parts record about themselves decides, in both directions, whatever their names suggest."""

import json

import pytest
import torch
from torch import nn

from compat.checkpoint import MismatchError, convert, load, verify
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import cut, llama, model_of
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all

PARTS = "consolidated.{:02}.pth"
DIMS = {"norm": None, "wo.bias": None, "w2.bias": None, "wo": 1, "w2": 1, "": 0}


def parts_of(model, count=2):
    return [{n: cut(t, n, DIMS, part, count) for n, t in model.state_dict().items()} for part in range(count)]


def two_whole_llamas():
    first, second = (llama(3)[0].state_dict() for _ in range(2))
    return [first, second | {name: tensor for name, tensor in first.items() if "norm" in name}]


@pytest.mark.parametrize("names", [PARTS, "last-model_part-{}.pt", "mp_rank_{:02}/last.pt"])
def test_whole_models_that_are_named_as_parts(names, tmp_path):
    paths = save_all(tmp_path, two_whole_llamas(), names)
    for source in (tmp_path, paths[1]):
        assert "shapes of a whole model" in refusal(source, tmp_path)
    assert "does not fit" in refusal(tmp_path, tmp_path, model=llama(3)[0])


def test_parts_of_two_models_are_not_four_parts(tmp_path):
    save_all(tmp_path, [part for state in two_whole_llamas() for part in parts_of(holding(state))], PARTS)
    assert "one of 2 parts" in refusal(tmp_path, tmp_path)


def holding(state):
    model = model_of({name: tensor.shape for name, tensor in state.items()})
    model.load_state_dict(state)
    return model


def test_shards_of_two_whole_runs_are_not_joined(tmp_path):
    for number, state in enumerate(two_whole_llamas()):
        ranks = [support.fsdp_rank(holding(state), None, [""], rank, 2) for rank in range(2)]
        paths = save_all(tmp_path / f"run_tp{number}", ranks)
    assert "shapes of a whole model" in refusal(paths[0], tmp_path)
    assert_matches(converted(paths[0].parent, tmp_path)[0], holding(state))


def wide_llama():
    """Its heads are twice as wide as the model, so that one of two parts has a square `wo`."""
    shapes = {name: tensor.shape for name, tensor in llama(3)[0].state_dict().items()}
    return model_of(shapes | {"layers.0.attention.wq.weight": (16, 8), "layers.0.attention.wo.weight": (8, 16)})


PARAMS = {"dim": 8, "n_heads": 2, "head_dim": 8, "vocab_size": 16}


def test_three_things_confirm_more_parts_than_the_shapes_show(tmp_path):
    save_all(tmp_path, parts_of(model := wide_llama()), PARTS)
    assert "tensor_parallel=" in refusal(tmp_path, tmp_path)
    for options in ({"tensor_parallel": "llama"}, {"model": model}):
        assert_matches(converted(tmp_path, tmp_path, **options)[0], model)
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    assert_matches(converted(tmp_path, tmp_path)[0], model)


@pytest.mark.parametrize("count", [2, 4])
def test_params_json_shows_missing_parts_that_the_shapes_hide(count, tmp_path):
    save_all(tmp_path, parts_of(wide_llama(), count)[: count // 2], PARTS)
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    assert f"has {count} parts" in refusal(tmp_path, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("count", [1, 2])
def test_codes_without_their_scales_are_refused(count, dtype, tmp_path):
    name, parts = "layers.0.feed_forward.w1.weight", llama(3, count)[1]
    coded = [{**part, name: part[name].to(dtype), "logit_scale": torch.ones(())} for part in parts]
    paths = save_all(tmp_path, coded, PARTS)
    save_all(tmp_path, [{f"0_feed_forward.w1_{part}": torch.ones(6)} for part in range(count)], "fp8_scales_{}.pt")
    for source, options in ((tmp_path, {}), (paths[0], {"tensor_parallel": {"logit_scale": "replicated"}})):
        assert "bf16" in refusal(source, tmp_path, **options)


def test_codes_with_their_scales_beside_them_are_kept(tmp_path):
    state, layer = llama(3)[0].state_dict(), "layers.0.feed_forward.w1"
    state |= {
        f"{layer}.weight": state[f"{layer}.weight"].to(torch.float8_e4m3fn),
        f"{layer}.weight_scale": torch.rand(12),
    }
    assert_same_bits(converted(save_all(tmp_path, [state], PARTS), tmp_path)[0]["model"], state)


def save_in_folders(folder, parts, files=3):
    paths = []
    for number, part in enumerate(parts):
        pieces = [dict(list(part.items())[start::files]) for start in range(files)]
        for index, piece in enumerate(pieces, 1):
            paths += save_all(folder, [piece], f"consolidated.{number:02}/consolidated-{index:05}-of-{files:05}.pth")
    return paths


@pytest.mark.parametrize(("count", "files"), [(1, 3), (2, 1), (2, 3), (4, 2)])
def test_a_folder_for_each_part(count, files, tmp_path):
    model, parts = llama(3, count)
    paths = save_in_folders(tmp_path, parts, files)
    for source in (tmp_path, paths[-1], tmp_path / "consolidated.*"):
        assert_matches(converted(source, tmp_path)[0], model)


@pytest.mark.parametrize("gone", [[0], [2], [4], [2, 5], [1, 2, 4, 5], [3, 4, 5]])
def test_a_file_that_is_missing_from_those_folders(gone, tmp_path):
    paths = save_in_folders(tmp_path, llama(3)[1])
    for position in gone:
        paths[position].unlink()
    assert "missing" in refusal(tmp_path, tmp_path)


NORMS = {f"{name}.weight": (8,) for name in ("layers.0.attention_norm", "layers.0.ffn_norm", "norm")}
BIASES = {
    f"layers.0.{name}.bias": (8,) for name in ("attention.wq", "attention.wo", "feed_forward.w1", "feed_forward.w2")
}


@pytest.mark.parametrize("prefix", ["", "llma."])
@pytest.mark.parametrize("shapes", [NORMS | BIASES, NORMS, BIASES], ids=["both", "norms", "biases"])
def test_parts_that_hold_only_vectors(shapes, prefix, tmp_path):
    for folder in ("epoch0", "epoch1"):
        model = model_of({prefix + name: shape for name, shape in shapes.items()})
        parts = [{"model": part} for part in parts_of(model)]
        paths = save_all(tmp_path / folder, parts, "consolidated.{:02}-of-02.model.pth")
    assert_matches(converted(paths[0], tmp_path, tensor_parallel="llama")[0], model)
    if shapes is not BIASES:
        assert_matches(converted(paths[0], tmp_path)[0], model)
    convert(paths, tmp_path / "merged/own.pth", tensor_parallel="llama", keep_layout=True)
    assert verify(paths, tmp_path / "merged/own.pth", tensor_parallel="llama")


def test_a_plans_rules_come_first_and_the_known_models_fill_the_rest(tmp_path):
    model, parts = llama(3)
    model.gain = nn.Parameter(torch.randn(4, 2))
    for number, part in enumerate(parts):
        part |= {"gain": model.gain.detach()[:, number : number + 1], "output.weight": model.output.weight.detach()}
    save_all(tmp_path, parts, PARTS)
    message = refusal(tmp_path, tmp_path)
    plan = json.loads(message[message.index("{") : message.rindex("}") + 1])
    assert plan == {"gain": "? of [4, 1]"}
    assert_matches(converted(tmp_path, tmp_path, tensor_parallel={"gain": 1, "output.*": "replicated"})[0], model)


@pytest.mark.parametrize("has_hook", [False, True])
def test_rope_freqs_does_not_stop_a_strict_load_and_nothing_else_passes(has_hook, tmp_path):
    model, parts = llama(2)
    fresh = llama(2)[0]
    if has_hook:
        fresh.register_load_state_dict_pre_hook(lambda *_: None)
    save_all(tmp_path / "source", [part | {"rope.freqs": torch.ones(2)} for part in parts], PARTS)
    convert(tmp_path / "source", tmp_path / "merged.safetensors")
    for source in ("source", "merged.safetensors"):
        load(tmp_path / source, fresh)
        assert_same_bits(fresh.state_dict(), model.state_dict())
    torch.save(model.state_dict() | {"rope.scale": torch.ones(2)}, tmp_path / "other.pt")
    with pytest.raises(MismatchError, match=r"rope\.scale"):
        load(tmp_path / "other.pt", fresh)
