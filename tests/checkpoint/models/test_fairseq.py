"""OPT and fairseq's transformers: what their settings change, and what they cannot."""

import argparse

import pytest
import torch
import transformers
from safetensors.torch import save_file

from compat.checkpoint import convert, verify
from tests.checkpoint.models import support
from tests.checkpoint.models.support import CASES, TOKENS, logits_of, opened, read_json, to_transformers, with_settings
from tests.checkpoint.support import assert_same_bits, refusal


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("opt-350m-form", "alibi", True),
        ("opt-350m-form", "no_scale_embedding", False),
        ("opt-350m-form", "activation_fn", "swiglu"),
        ("opt-350m-form", "self_attn_doc_sep", 2),
        ("opt-flat-2-parts", "scale_fc", True),
        ("fairseq-m2m", "encoder_normalize_before", False),
        ("fairseq-m2m", "no_token_positional_embeddings", True),
        ("fairseq-xglm", "layernorm_embedding", True),
        ("fairseq-roberta", "no_scale_embedding", False),
        ("fairseq-nllb-moe", "moe_cmr", True),
        ("fairseq-nllb-moe", "moe_eval_capacity_token_fraction", "all"),
    ],
)
def test_a_setting_without_a_counterpart_is_refused_by_name(name, setting, value, tmp_path):
    assert setting in refusal(
        with_settings(name, tmp_path, **{setting: value}), tmp_path, "model", format="transformers"
    )


@pytest.mark.parametrize(
    ("name", "settings", "entries"),
    [
        ("fairseq-m2m", {"activation_fn": "gelu_accurate"}, {"activation_function": "gelu_new"}),
        ("fairseq-roberta", {}, {"layer_norm_eps": 1e-5}),
        ("fairseq-xglm", {"no_scale_embedding": True}, {"scale_embedding": False}),
        ("fairseq-nllb-moe", {"moe_eom": 0.125}, {"moe_token_dropout": 0.125}),
    ],
)
def test_settings_reach_the_config(name, settings, entries, tmp_path):
    convert(with_settings(name, tmp_path, **settings), tmp_path / "model", format="transformers")
    assert entries.items() <= read_json(tmp_path / "model/config.json").items()


def test_embeddings_that_differ_are_not_made_one(tmp_path):
    source = support.case("fairseq-m2m", tmp_path)
    name = "encoder.embed_tokens.weight"
    support.edit(source / "checkpoint_last.pt", lambda saved: saved["model"].update({name: saved["model"][name] + 1}))
    assert "embed" in refusal(source, tmp_path, "model", format="transformers")


@pytest.mark.parametrize("name", ["opt-flat-2-parts", "fairseq-m2m", "fairseq-nllb-moe"])
@pytest.mark.parametrize("between", ["merged.pt", "dcp"])
def test_an_earlier_output_still_has_the_settings(name, between, tmp_path):
    convert(CASES / name / "input", tmp_path / "direct", format="transformers")
    convert(CASES / name / "input", tmp_path / between)
    convert(tmp_path / between, tmp_path / "model", format="transformers")
    assert read_json(tmp_path / "model/config.json") == read_json(tmp_path / "direct/config.json")
    assert_same_bits(support.weights_in(tmp_path / "model"), support.weights_in(tmp_path / "direct"))


def test_mbart_from_a_file_with_args(tmp_path):
    sizes = {"d_model": 8, "vocab_size": 17, "max_position_embeddings": 12, "scale_embedding": True, "init_std": 0.5}
    sides = {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 4}
    config = transformers.MBartConfig(**sizes, **sides, encoder_ffn_dim=10, decoder_ffn_dim=14)
    model = transformers.MBartForConditionalGeneration(config).eval()
    weights = {name: tensor for name, tensor in model.model.state_dict().items() if name != "shared.weight"}
    weights |= {"encoder.version": torch.ones(1), "decoder.version": torch.ones(1)}
    switches = ("encoder_normalize_before", "decoder_normalize_before", "share_all_embeddings", "layernorm_embedding")
    args = argparse.Namespace(**sides, **dict.fromkeys(switches, True), arch="mbart_large", activation_fn="gelu")
    torch.save({"args": args, "model": weights, "optimizer_history": [], "extra_state": {}}, tmp_path / "model.pt")
    convert(tmp_path / "model.pt", tmp_path / "model", format="transformers")
    assert read_json(tmp_path / "model/config.json")["model_type"] == "mbart"
    assert verify(tmp_path / "model.pt", tmp_path / "model")
    support.assert_same_logits(logits_of(opened(tmp_path / "model"), TOKENS, TOKENS), logits_of(model, TOKENS, TOKENS))


@pytest.mark.parametrize(
    ("name", "settings", "exclude", "words"),
    [
        ("opt-flat-2-parts", {}, ["*.embed_positions.*"], "lacks decoder.embed_positions.weight"),
        ("opt-350m-form", {"decoder_learned_pos": False}, None, "has decoder.embed_positions.weight"),
        ("fairseq-m2m", {"encoder_learned_pos": True}, None, "lacks encoder.embed_positions.weight"),
        ("fairseq-m2m", {"layernorm_embedding": True}, None, "lacks decoder.layernorm_embedding.weight"),
        ("fairseq-nllb-moe", {"encoder_moe_freq": 3}, None, "lacks encoder.layers.1.fc1.weight"),
    ],
)
def test_a_model_that_lost_a_module_does_not_pass_for_another(name, settings, exclude, words, tmp_path):
    source = with_settings(name, tmp_path, **settings)
    assert words in refusal(source, tmp_path, "model", format="transformers", exclude=exclude)


@pytest.mark.parametrize("name", ["fairseq-xglm", "opt-350m-form"])
def test_a_head_that_the_user_unties_is_written(name, tmp_path):
    options = {"exclude": ["*.output_projection.*"], "config": {"tie_word_embeddings": False}}
    convert(CASES / name / "input", tmp_path / "model", format="transformers", **options)
    model = opened(tmp_path / "model")
    assert torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)


def test_the_advice_for_attention_within_documents_works(tmp_path):
    source = with_settings("opt-350m-form", tmp_path, self_attn_doc_sep=2)
    assert "{'self_attn_doc_sep': None}" in refusal(source, tmp_path, "model", format="transformers")
    convert(source, tmp_path / "model", format="transformers", config={"self_attn_doc_sep": None})
    assert opened(tmp_path / "model")


def test_gelu_is_assumed_where_a_fused_kernel_may_have_run(tmp_path):
    source = with_settings("fairseq-nllb-moe", tmp_path, activation_fn="gelu")
    assert "gelu_new" in " ".join(convert(source, tmp_path / "model", format="transformers").assumed)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fairseq-wmt", "model.encoder.embed_positions.weight"),
        ("fairseq-bart", "final_logits_bias"),
        ("fairseq-roberta", "roberta.embeddings.token_type_embeddings.weight"),
    ],
)
def test_a_tensor_that_the_source_lacks_is_named_and_verified(name, tensor, tmp_path):
    source = support.case(name, tmp_path)
    assert tensor in " ".join(to_transformers(source)[1].notices)
    weights = {key: value.clone() for key, value in support.weights_in(tmp_path / "model").items()}
    weights[tensor][0, 0] += 1
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    assert tensor in " ".join(verify(source, tmp_path / "model").differences)


def test_a_classifier_with_several_heads_is_refused(tmp_path):
    source = support.case("fairseq-roberta", tmp_path)
    heads = {f"classification_heads.{name}.out_proj.weight": torch.ones(2, 2) for name in ("mnli", "rte")}
    support.edit(source / "checkpoint_last.pt", lambda saved: saved["model"].update(heads))
    assert "several classification heads" in refusal(source, tmp_path, "model", format="transformers")


def test_fsmt_stores_one_embedding_under_the_encoders_name(tmp_path):
    config, _ = to_transformers(support.case("fairseq-wmt", tmp_path))
    names = [name for name in support.weights_in(tmp_path / "model") if "embed_tokens" in name or "output_proj" in name]
    assert config["tie_word_embeddings"] and names == ["model.encoder.embed_tokens.weight"]
