"""`base=`: a fine-tune that saved only what it trained, over the checkpoint that it started from."""

import ast
import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from compat.checkpoint import DestinationError, convert, load, verify
from tests.checkpoint import support
from tests.checkpoint.sources.test_part_evidence import BIASES, NORMS, parts_of
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of
from tests.checkpoint.support import assert_same_bits, converted, refusal, save_all


@pytest.mark.parametrize("shapes", [NORMS | BIASES, NORMS], ids=["new biases", "norms"])
@pytest.mark.parametrize(("base_parts", "prefix"), [(1, ""), (2, "llma."), (4, "")])
def test_parts_over_other_parts(shapes, base_parts, prefix, tmp_path):
    base, parts = llama(3, base_parts)
    save_all(tmp_path / "base", parts, "consolidated.{:02}.pth")
    shapes = {name: (12,) if "w1.bias" in name else shape for name, shape in shapes.items()}
    tuned = model_of({prefix + name: shape for name, shape in shapes.items()})
    save_all(tmp_path / "tuned", [{"model": part} for part in parts_of(tuned)], "consolidated.{:02}-of-02.model.pth")
    options = {"base": tmp_path / "base"}
    if prefix:
        assert "rename=" in refusal(tmp_path / "tuned", tmp_path, **options)
        options["rename"] = {prefix: ""}
    output, report = converted(tmp_path / "tuned", tmp_path, **options)
    trained = {name.removeprefix(prefix): tensor for name, tensor in tuned.state_dict().items()}
    assert_same_bits(output["model"], base.state_dict() | trained)
    assert report.tensors_from_base == len(base.state_dict()) - len(NORMS)
    convert(tmp_path / "tuned", tmp_path / "out", **options)
    assert verify(tmp_path / "tuned", tmp_path / "out", **options)


def test_the_optimizer_and_the_counters_are_the_fine_tunes(tmp_path):
    base, _, ranks = support.language_ranks(3)
    save_all(tmp_path / "base", [rank | {"step": 1000} for rank in ranks])
    tuned = support.language(seed=1)[0]
    trained = dict(list(tuned.named_parameters())[-2:])
    optimizer = support.trained(tuned, torch.optim.Adam(trained.items()))[1]
    source = save_all(tmp_path, [{"model": trained, "optimizer": optimizer.state_dict(), "step": 5}], "tuned.pt")
    output, _ = converted(source, tmp_path, base=tmp_path / "base")
    assert_same_bits(output["model"], base.state_dict() | {name: p.detach() for name, p in trained.items()})
    assert output["extra"] == {"step": 5} and output["optimizer"]["param_groups"][0]["param_names"] == list(trained)
    load(source, fresh := support.language(seed=2)[0], base=tmp_path / "base")
    assert_same_bits(fresh.state_dict(), output["model"])


@pytest.mark.parametrize("saved", ["embed_tokens.weight", "lm_head.weight"])
@pytest.mark.parametrize("are_copies", [False, True])
def test_a_tied_name_never_keeps_the_bases_values(saved, are_copies, tmp_path):
    embedding, trained = torch.randn(5, 3), torch.randn(5, 3)
    base = {"embed_tokens.weight": embedding, "lm_head.weight": embedding.clone() if are_copies else embedding}
    torch.save(base, tmp_path / "base.pt")
    torch.save({saved: trained}, tmp_path / "tuned.pt")
    output, report = converted(tmp_path / "tuned.pt", tmp_path, base=tmp_path / "base.pt")
    assert_same_bits(output["model"], dict.fromkeys(base, trained))
    assert "trained them apart" in report.assumed[0]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"fc.weight": (4, 5)}, "does not fit the base"),
        ({"fc.bias": (7,)}, "does not fit the base"),
        ({"other.weight": (4, 4)}, "no tensor or module in common"),
        ({"fc.lora_A.weight": (2, 4), "fc.lora_B.weight": (4, 2)}, "adapters"),
    ],
)
def test_what_is_no_fine_tune_of_the_base(shapes, words, tmp_path):
    torch.save(nn.ModuleDict({"fc": nn.Linear(4, 4, bias=False)}).state_dict(), tmp_path / "base.pt")
    save_file(model_of(shapes).state_dict(), tmp_path / "tuned.safetensors")
    assert words in refusal(tmp_path / "tuned.safetensors", tmp_path, base=tmp_path / "base.pt")


def test_the_base_gives_its_side_files_and_is_never_replaced(tmp_path):
    base, parts = llama(3)
    paths = save_all(tmp_path / "base", parts, "consolidated.{:02}.pth")
    params = {"dim": 8, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 16, "norm_eps": 1e-5}
    (tmp_path / "base/params.json").write_text(json.dumps(params | {"multiple_of": 12, "ffn_dim_multiplier": 0.5}))
    source = save_all(tmp_path / "tuned", [{"norm.weight": torch.randn(8).to(base.norm.weight.dtype)}], "last.pt")
    convert(source, tmp_path / "model", format="transformers", base=tmp_path / "base")
    assert json.loads((tmp_path / "model/config.json").read_text())["num_key_value_heads"] == 2
    with pytest.raises(DestinationError):
        convert(source, paths[1], base=tmp_path / "base", overwrite=True)


def tuned_over(base, tuned, folder, config=None):
    """Save both. Returns the source and the options."""
    (folder / "base").mkdir()
    save_file(base, folder / "base/model.safetensors")
    if config is not None:
        (folder / "base/config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return save_all(folder / "tuned", [{"model": tuned}], "last.pt"), {"base": folder / "base"}


def two_layers():
    shapes = {
        f"layers.{n}.{name}": shape for n in range(2) for name, shape in (("up.weight", (4, 3)), ("norm.weight", (3,)))
    }
    return model_of({"embed_tokens.weight": (5, 3), **shapes}).state_dict()


@pytest.mark.parametrize("is_tied", [True, False, None])
def test_a_tie_that_only_the_config_states(is_tied, tmp_path):
    base, tuned = two_layers(), {"lm_head.weight": torch.randn(5, 3), "layers.0.norm.weight": torch.randn(3)}
    source, options = tuned_over(base, tuned, tmp_path, None if is_tied is None else {"tie_word_embeddings": is_tied})
    if is_tied is None:
        assert "may be tied" in refusal(source, tmp_path, **options)
    else:
        embedding = converted(source, tmp_path, **options)[0]["model"]["embed_tokens.weight"]
        assert torch.equal(embedding, tuned["lm_head.weight"] if is_tied else base["embed_tokens.weight"])


@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module", "inner"])
def test_a_trained_tensor_inside_a_wrapper_replaces_its_own(wrapper, tmp_path):
    base, trained, norm = two_layers(), torch.randn(4, 3), {"layers.1.norm.weight": torch.randn(3)}
    source, options = tuned_over(base, {f"layers.0.{wrapper}.up.weight": trained, **norm}, tmp_path)
    if wrapper == "inner":
        assert "inside a wrapper" in refusal(source, tmp_path, **options)
        options["rename"] = {r"(.*)\.inner\.": r"\1."}
    assert_same_bits(converted(source, tmp_path, **options)[0]["model"], base | norm | {"layers.0.up.weight": trained})


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ({"layers.0.up.left": (2, 3)}, "an adapter"),
        ({"layers.0.up.a.weight": (2, 3), "layers.0.up.b.weight": (4, 2)}, "an adapter"),
        ({"layers.2.norm.weight": (3,)}, "some of the tensors of layers.2"),
    ],
)
def test_a_tensor_that_is_not_really_new(new, words, tmp_path):
    tuned = model_of({"layers.0.norm.weight": (3,), **new}).state_dict()
    source, options = tuned_over(two_layers(), tuned, tmp_path)
    assert words in refusal(source, tmp_path, **options)


@pytest.mark.parametrize("depth", [1, 3])
def test_a_base_with_other_layers_than_the_fine_tunes_config(depth, tmp_path):
    tuned = {name: tensor for name, tensor in two_layers().items() if "layers.1" not in name}
    source, options = tuned_over(two_layers(), tuned, tmp_path, {"num_hidden_layers": 2})
    (tmp_path / "tuned/config.json").write_text(json.dumps({"num_hidden_layers": depth}))
    assert f"num_hidden_layers={depth}" in refusal(source, tmp_path, **options)


def test_a_deeper_fine_tune_that_has_its_new_layer(tmp_path):
    base, tuned = two_layers(), model_of({"layers.2.up.weight": (4, 3), "layers.2.norm.weight": (3,)}).state_dict()
    tuned["layers.0.norm.weight"] = torch.randn(3)
    source, options = tuned_over(base, tuned, tmp_path, {"num_hidden_layers": 2})
    (tmp_path / "tuned/config.json").write_text('{"num_hidden_layers": 3}')
    assert_same_bits(converted(source, tmp_path, **options)[0]["model"], base | tuned)


@pytest.mark.parametrize(
    "saved_as",
    [
        "backbone.net.layers.0.up.weight",
        "net.net.layers.0.up.weight",
        "layers.0.up.weight",
        "net.layers.0.up.modules_to_save.default.weight",
    ],
)
def test_the_advice_for_a_tensor_under_another_name_puts_it_in_its_place(saved_as, tmp_path):
    base = {f"net.{name}": tensor for name, tensor in two_layers().items()}
    trained, norm = torch.randn(4, 3), {"net.layers.1.norm.weight": torch.randn(3)}
    source, options = tuned_over(base, {saved_as: trained, **norm}, tmp_path)
    rule = re.search(r"rename=(\{.*\})", refusal(source, tmp_path, **options))[1]
    output, _ = converted(source, tmp_path, rename=ast.literal_eval(rule), **options)
    assert_same_bits(output["model"], base | norm | {"net.layers.0.up.weight": trained})


def test_a_head_that_the_config_unties_leaves_the_embedding_alone(tmp_path):
    base, tuned = two_layers(), {"lm_head.weight": torch.randn(5, 3)}
    base["lm_head.weight"] = base["embed_tokens.weight"].clone()
    source, options = tuned_over(base, tuned, tmp_path, {"tie_word_embeddings": True})
    (tmp_path / "tuned/config.json").write_text('{"tie_word_embeddings": false}')
    assert_same_bits(converted(source, tmp_path, **options)[0]["model"], base | tuned)


def test_a_copy_in_the_base_under_an_unknown_name_needs_the_model(tmp_path):
    model = nn.ModuleDict({"first": nn.Linear(3, 4), "second": nn.Linear(3, 4)})
    model.second.bias = model.first.bias
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tuned = {"first.weight": torch.randn(4, 3), "first.bias": torch.randn(4)}
    source, options = tuned_over(base, tuned, tmp_path)
    assert "may be tied" in refusal(source, tmp_path, **options)
    output, _ = converted(source, tmp_path, model=model, **options)
    assert_same_bits(output["model"], base | tuned | {"second.bias": tuned["first.bias"]})


def test_a_new_head_alone_needs_the_model(tmp_path):
    base, tuned = two_layers(), {"score.weight": torch.randn(2, 3)}
    source, options = tuned_over(base, tuned, tmp_path)
    assert "model=" in refusal(source, tmp_path, **options)
    model = model_of({name: tuple(tensor.shape) for name, tensor in (base | tuned).items()})
    assert_same_bits(converted(source, tmp_path, model=model, **options)[0]["model"], base | tuned)


def test_one_form_of_a_published_base_is_not_replaced(tmp_path):
    source, options = tuned_over(two_layers(), {"layers.0.up.weight": torch.randn(4, 3)}, tmp_path, {})
    torch.save(two_layers(), tmp_path / "base/pytorch_model.bin")
    assert "would replace the source" in refusal(source, tmp_path, "base/model.safetensors", overwrite=True, **options)


def test_untrained_norms_and_a_new_layers_norm_are_not_taken_for_others(tmp_path):
    base = two_layers() | {
        name: torch.ones(3) for name in ("norm.weight", "layers.0.norm.weight", "layers.1.norm.weight")
    }
    tuned = model_of({"layers.0.norm.weight": (3,), "layers.2.up.weight": (4, 3), "layers.2.norm.weight": (3,)})
    source, options = tuned_over(base, tuned.state_dict(), tmp_path)
    assert_same_bits(converted(source, tmp_path, **options)[0]["model"], base | tuned.state_dict())


@pytest.mark.parametrize(("in_base", "saved_as"), [("gamma", "weight"), ("beta", "bias"), ("weight", "scale")])
def test_a_respelled_tensor_does_not_leave_the_bases_in_place(in_base, saved_as, tmp_path):
    base, trained = two_layers(), {f"final.{saved_as}": torch.randn(3)}
    source, options = tuned_over(base | {f"final.{in_base}": torch.randn(3)}, trained, tmp_path)
    assert "under two names" in refusal(source, tmp_path, **options)
    output, _ = converted(source, tmp_path, rename={f"final.{in_base}": f"final.{saved_as}"}, **options)
    assert_same_bits(output["model"], base | trained)


def test_a_norm_may_gain_a_bias(tmp_path):
    base, trained = two_layers(), {"layers.1.norm.bias": torch.randn(3)}
    source, options = tuned_over(base, trained, tmp_path)
    assert_same_bits(converted(source, tmp_path, **options)[0]["model"], base | trained)


def test_a_head_under_another_name_does_not_leave_the_bases_in_place(tmp_path):
    base, head = two_layers() | {"embed_out.weight": torch.randn(5, 3)}, torch.randn(5, 3)
    tuned = {"lm_head.weight": head, "layers.0.norm.weight": base["layers.0.norm.weight"]}
    source, options = tuned_over(base, tuned, tmp_path, {"tie_word_embeddings": False})
    assert "under two names" in refusal(source, tmp_path, **options)
    output, _ = converted(source, tmp_path, rename={"lm_head.": "embed_out."}, **options)
    assert_same_bits(output["model"], base | {"embed_out.weight": head})
