"""Llama from Meta's parts to a transformers folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from compat.checkpoint import convert, inspect, verify
from tests.checkpoint.models import support
from tests.checkpoint.models.support import (
    PARAMS,
    llama_weights,
    logits_of,
    opened,
    read_json,
    save_llama,
    to_transformers,
)
from tests.checkpoint.support import assert_same_bits, refusal

BEFORE_3 = {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": -1, "multiple_of": 8, "norm_eps": 1e-5}


@pytest.mark.parametrize(
    ("params", "positions"),
    [
        pytest.param(BEFORE_3 | {"norm_eps": 1e-6}, 2048, id="1"),
        pytest.param(BEFORE_3, 4096, id="2"),
        pytest.param(BEFORE_3 | {"rope_theta": 1000000}, 16384, id="code"),
        pytest.param(PARAMS, 8192, id="3"),
        pytest.param(PARAMS | {"use_scaled_rope": True}, 131072, id="3.1"),
    ],
)
def test_each_generation_has_the_logits_of_metas_code(params, positions, tmp_path):
    weights, tokens = llama_weights(params), torch.arange(200).remainder(23)[None]
    source = save_llama(tmp_path / "parts", weights, params, embedding_dim=int(params["vocab_size"] < 0))
    config, report = to_transformers(source)
    assert config["max_position_embeddings"] == positions and "rope_parameters" not in config
    assert any("max_position_embeddings" in line and "config=" in line for line in report.assumed)
    want = support.logits_of_metas_code(save_llama(tmp_path / "whole", weights, params, count=1), tokens)
    support.assert_same_logits(logits_of(opened(tmp_path / "model"), tokens), want)


def test_llama_3_2_is_tied_and_scales_by_32(tmp_path):
    params = PARAMS | {"dim": 2048, "n_layers": 1, "n_heads": 32, "n_kv_heads": 1, "use_scaled_rope": True}
    weights = {name: tensor.bfloat16() for name, tensor in llama_weights(params, hidden=8).items()}
    weights["output.weight"] = weights["tok_embeddings.weight"].clone()
    source = save_llama(tmp_path / "parts", weights, params, count=1)
    config, report = to_transformers(source)
    assert (config["tie_word_embeddings"], config["rope_scaling"]["factor"], config["dtype"]) == (True, 32, "bfloat16")
    assert "lm_head.weight" not in support.weights_in(tmp_path / "model")
    assert any("rope_scaling.factor is 32" in line for line in report.assumed)
    assert torch.equal(opened(tmp_path / "model").lm_head.weight, weights["output.weight"].float())
    config, report = to_transformers(source, config={"rope_scaling.factor": 8.0, "tie_word_embeddings": False})
    assert config["rope_scaling"]["factor"] == 8 and config["rope_scaling"]["rope_type"] == "llama3"
    assert not any("factor" in line for line in report.assumed)
    assert "lm_head.weight" in support.weights_in(tmp_path / "model")


def test_the_number_of_parts_changes_no_bit(tmp_path):
    outputs = []
    for count in (1, 2):
        to_transformers(save_llama(tmp_path / str(count), llama_weights(), count=count))
        outputs.append(support.weights_in(tmp_path / "model"))
    assert_same_bits(*outputs)


def test_saved_frequencies_are_left_out_and_named(tmp_path):
    names = ["rope.freqs", "layers.0.attention.inner_attention.rope.freqs"]
    source = save_llama(tmp_path / "parts", llama_weights())
    for path in source.glob("*.pth"):
        support.edit(path, lambda saved: saved.update({name: 5e5 ** -torch.arange(0, 1, 0.25) for name in names}))
    _, report = to_transformers(source)
    assert all(name in report.not_kept[0] for name in names) and opened(tmp_path / "model")


def test_shards(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights())
    to_transformers(source)
    want = logits_of(opened(tmp_path / "model"))
    to_transformers(source, max_shard_size="50kB")
    index = read_json(tmp_path / "model/model.safetensors.index.json")
    assert len(set(index["weight_map"].values())) > 2 and not (tmp_path / "model/model.safetensors").exists()
    assert torch.equal(logits_of(opened(tmp_path / "model")), want) and verify(source, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weights, params: params.update(sliding_window=4), "sliding_window"),
        (lambda weights, params: params.update(n_layers=3), "lacks model.layers.2"),
        (lambda weights, params: params.update(n_kv_heads=4), "layers.0.attention.wk.weight is [16, 32]"),
        (lambda weights, params: params.pop("n_heads"), "n_heads"),
        (lambda weights, params: params.update(n_heads="four"), "num_attention_heads"),
        (lambda weights, params: params.update(rope_theta="1e4"), "rope_theta"),
        (lambda weights, params: weights.pop("layers.1.ffn_norm.weight"), "lacks"),
        (lambda weights, params: weights.update({"adapter.weight": torch.ones(2, 2)}), "not explain adapter.weight"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(change, words, tmp_path):
    weights, params = llama_weights(), dict(PARAMS)
    change(weights, params)
    source = save_llama(tmp_path / "parts", weights, params, count=1)
    assert words in refusal(source, tmp_path, "model", format="transformers")


def test_without_params_json_the_user_states_what_changes_the_logits(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights())
    want = to_transformers(source)[0]
    (source / "params.json").unlink()
    assert "has no params.json" in refusal(source, tmp_path, "other", format="transformers")
    assert "rope_theta" in refusal(source, tmp_path, "other", format="transformers", config={"num_attention_heads": 4})
    assert to_transformers(source, config={"num_attention_heads": 4, "rope_theta": 5e5})[0] == want


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_params_json_from_another_editor(encoding, tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights())
    want = to_transformers(source)[0]
    (source / "params.json").write_text(json.dumps(PARAMS, indent=1), encoding, newline="\r\n")
    assert to_transformers(source)[0] == want


def test_verify_sees_a_changed_config_tokenizer_and_weight(tmp_path):
    source, model = support.case("llama2", tmp_path), tmp_path / "model"
    config, _ = to_transformers(source, config={"max_position_embeddings": 99})
    assert verify(source, model, config={"max_position_embeddings": 99})
    assert verify(source, model).differences == [
        "tokenizer_config.json: model_max_length is 99, not 4096",
        "config.json: max_position_embeddings is 99, not 4096",
    ]
    config, _ = to_transformers(source)
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5}))
    (model / "tokenizer.model").unlink()
    support.edit(source / "consolidated.01.pth", lambda saved: saved["layers.0.attention.wq.weight"].neg_())
    differences = " ".join(verify(source, model).differences)
    assert all(
        words in differences for words in ("rope_theta is 500000.0", "tokenizer.model", "0.self_attn.q_proj.weight")
    )


def test_overwriting_keeps_the_users_files(tmp_path):
    source, model = support.case("llama3.1", tmp_path), tmp_path / "model"
    to_transformers(source, max_shard_size="20kB")
    (model / "README.md").write_text("a model card")
    (model / "images").mkdir()
    (model / "images/loss.svg").write_text("<svg/>")
    assert "already exists" in refusal(source, tmp_path, "model", format="transformers")
    to_transformers(support.case("llama2", tmp_path))
    ours = {"config.json", "model.safetensors", "tokenizer.model", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in model.iterdir()} == ours | {"README.md", "images"}
    assert (model / "README.md").read_text() == "a model card" and (model / "images/loss.svg").read_text() == "<svg/>"
    assert verify(tmp_path / "llama2", model)


def test_the_tokenizer_in_the_folder_above(tmp_path):
    source = support.case("llama2", tmp_path)
    shutil.move(source / "tokenizer.model", tmp_path)
    to_transformers(source)
    assert (tmp_path / "model/tokenizer.model").read_bytes() == (tmp_path / "tokenizer.model").read_bytes()
    params = PARAMS | {"vocab_size": 400}
    convert(save_llama(tmp_path / "larger", llama_weights(params), params), tmp_path / "other", format="transformers")
    assert not (tmp_path / "other/tokenizer.model").exists()


@pytest.mark.parametrize(
    ("data", "words"), [(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (b"<html>", "neither")]
)
def test_a_tokenizer_that_is_none(data, words, tmp_path):
    source = support.case("llama2", tmp_path)
    (source / "tokenizer.model").write_bytes(data)
    assert words in refusal(source, tmp_path, "model", format="transformers")


def test_inspect_proposes_the_format_only_where_it_would_work(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights())
    assert inspect(source).next_step.endswith("--format transformers")
    (source / "params.json").unlink()
    assert inspect(source).next_step.endswith("converted.safetensors")


def with_frequencies(folder, theta, params):
    weights = llama_weights(params) | {"rope.freqs": (theta ** -torch.arange(0, 1, 0.25)).bfloat16()}
    return save_llama(folder, weights, params, count=1)


@pytest.mark.parametrize("theta", [1e4, 5e5, 1e6])
def test_without_a_stated_theta_the_frequencies_tell(theta, tmp_path):
    assert to_transformers(with_frequencies(tmp_path / "parts", theta, BEFORE_3))[0]["rope_theta"] == theta


def test_a_theta_that_the_frequencies_contradict_is_for_the_user_to_settle(tmp_path):
    source = with_frequencies(tmp_path / "parts", 1e6, PARAMS)
    assert "rope.freqs" in refusal(source, tmp_path, "model", format="transformers")
    assert "rope.freqs" in refusal(source, tmp_path, "model", format="meta")
    assert to_transformers(source, config={"rope_theta": 5e5})[0]["rope_theta"] == 5e5


def test_frequencies_that_fit_no_theta_are_no_evidence(tmp_path):
    weights = llama_weights() | {"rope.freqs": torch.tensor([0.3, 0.9, 0.2, 0.5])}
    assert to_transformers(save_llama(tmp_path / "parts", weights, count=1))[0]["rope_theta"] == PARAMS["rope_theta"]


def test_metas_format_has_a_theta_only_for_the_code_that_takes_one(tmp_path):
    to_transformers(support.case("llama2", tmp_path))
    convert(tmp_path / "model", tmp_path / "meta", format="meta")
    assert "rope_theta" not in read_json(tmp_path / "meta/params.json")


def test_metas_format_cannot_scale_by_32(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights(), PARAMS | {"use_scaled_rope": True})
    to_transformers(source, config={"rope_scaling.factor": 32.0})
    assert "cannot express" in refusal(tmp_path / "model", tmp_path, "meta", format="meta")


@pytest.mark.slow
def test_the_published_tokenizer_of_llama_3(tmp_path):
    from llama_models.llama3 import tokenizer

    params = PARAMS | {"vocab_size": 128256, "use_scaled_rope": True}
    source = save_llama(tmp_path / "parts", llama_weights(params), params)
    shutil.copy(Path(tokenizer.__file__).with_name("tokenizer.model"), source)
    config, _ = to_transformers(source)
    assert (config["bos_token_id"], config["eos_token_id"]) == (128000, 128001)
    theirs, ours = (
        tokenizer.Tokenizer(source / "tokenizer.model"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    text = (
        Path(tokenizer.__file__).read_text()
        + "Grüße, 世界! 🦙 I'LL pay 1234567 €.\r\n\n\t <|eom_id|><|python_tag|><|eot_id|>"
    )
    ids = ours(text).input_ids
    assert ids == theirs.encode(
        text,
        bos=True,
        eos=False,
        allowed_special={"<|begin_of_text|>", "<|end_of_text|>", *ours.added_tokens_encoder}
        & set(theirs.special_tokens),
    )
    assert ours.decode(ids[1:]) == text


def test_a_merged_file_takes_params_json_as_its_config(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights(), PARAMS | {"use_scaled_rope": True})
    want = to_transformers(source, config={"rope_scaling.factor": 4.0})[0]
    convert(source, tmp_path / "merged.pt")
    assert "pass that file to config=" in refusal(tmp_path / "merged.pt", tmp_path, "other", format="transformers")
    config = [source / "params.json", "rope_scaling.factor=4.0"]
    assert to_transformers(tmp_path / "merged.pt", config=config)[0] == want


def test_params_json_above_the_folders_of_the_parts(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights())
    want = to_transformers(source)[0]
    for number in range(2):
        (source / f"mp_rank_0{number}").mkdir()
        (source / f"consolidated.0{number}.pth").rename(source / f"mp_rank_0{number}/model.pt")
    assert to_transformers(source)[0] == want


@pytest.mark.parametrize(
    ("given", "entries"),
    [
        ({"dtype": "float16"}, {"dtype": "float16", "torch_dtype": "float16"}),
        ({"rope_parameters.rope_theta": 4.0}, {"rope_theta": 4.0, "rope_parameters": None}),
        ({"norm_eps": 0.5}, {"rms_norm_eps": 0.5, "norm_eps": None}),
    ],
)
def test_no_entry_of_the_user_is_ignored(given, entries, tmp_path):
    config, _ = to_transformers(save_llama(tmp_path / "parts", llama_weights()), config=given)
    assert {key: config.get(key) for key in entries} == entries


def test_a_factor_needs_a_scaling(tmp_path):
    source, given = save_llama(tmp_path / "parts", llama_weights()), {"rope_scaling.factor": 4.0}
    assert "{'use_scaled_rope': True}" in refusal(source, tmp_path, "model", format="transformers", config=given)
    to_transformers(source, config=given | {"use_scaled_rope": True})
    assert read_json(tmp_path / "model/config.json")["rope_scaling"]["factor"] == 4 and opened(tmp_path / "model")


def test_overwriting_keeps_a_chat_template_and_other_checkpoints(tmp_path):
    source, model = support.case("llama2", tmp_path), tmp_path / "model"
    to_transformers(source)
    (model / "chat_template.jinja").write_text("{{ messages }}")
    torch.save({"head.weight": torch.ones(2, 2)}, model / "pytorch_model.bin")
    to_transformers(source)
    assert (model / "chat_template.jinja").read_text() == "{{ messages }}" and verify(source, model)
    other = support.case("llama3.1", tmp_path)
    assert "needs its own tokenizer.model" in refusal(other, tmp_path, "model", format="meta", overwrite=True)
    convert(source, model, format="meta", overwrite=True)
    assert (model / "model.safetensors").exists() and verify(source, model)
    assert not verify(save_llama(tmp_path / "third", llama_weights()), model)


def test_the_report_calls_only_unused_files_ignored(tmp_path):
    source = support.case("llama2", tmp_path)
    (source / "LICENSE").write_text("terms")
    assert to_transformers(source)[1].ignored_files == [str(source / "LICENSE")]
    assert convert(tmp_path / "model", tmp_path / "again", format="transformers").ignored_files == []


def test_a_tied_llama_that_was_saved_without_its_output(tmp_path):
    weights = llama_weights()
    del weights["output.weight"]
    source = save_llama(tmp_path / "parts", weights, count=1)
    assert "lacks output.weight" in refusal(source, tmp_path, "model", format="transformers")
    to_transformers(source, config={"tie_word_embeddings": True})
    assert torch.equal(opened(tmp_path / "model").lm_head.weight, weights["tok_embeddings.weight"])


def test_a_tiktoken_file_without_a_theta_has_that_of_llama_3(tmp_path):
    source = support.case("llama3.1", tmp_path)
    params = read_json(source / "params.json")
    del params["rope_theta"]
    (source / "params.json").write_text(json.dumps(params))
    config, report = to_transformers(source)
    assert config["rope_theta"] == 5e5 and "rope_theta" in " ".join(report.assumed)


def test_typed_entries_beside_a_whole_config_reach_params_json(tmp_path):
    to_transformers(save_llama(tmp_path / "parts", llama_weights()))
    convert(tmp_path / "model", tmp_path / "meta", format="meta", config=[tmp_path / "model", "norm_eps=0.5"])
    assert read_json(tmp_path / "meta/params.json")["norm_eps"] == 0.5


def test_metas_format_gets_the_sizes_of_the_tensors(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights(hidden=40), count=1)
    convert(source, tmp_path / "meta", format="meta")
    to_transformers(source)
    support.assert_same_logits(support.logits_of_metas_code(tmp_path / "meta"), logits_of(opened(tmp_path / "model")))


def test_metas_code_has_no_sliding_window(tmp_path):
    assert "sliding_window" in refusal(support.case("mistral", tmp_path), tmp_path, "meta", format="meta")
