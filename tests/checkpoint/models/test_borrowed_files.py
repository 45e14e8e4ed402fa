"""What a base or a published folder brings never overrides what the source's own files say."""

import json
import shutil

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from tests.checkpoint.models import support
from tests.checkpoint.support import refusal

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 19, "intermediate_size": 6}


def llama_folder(folder, **settings):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings)).save_pretrained(folder)
    return folder


def fine_tune(folder, weights):
    folder.mkdir()
    torch.save(weights, folder / "tuned.pt")
    return folder


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def test_the_tokenizer_and_the_template_of_a_fine_tune_are_not_mixed_with_the_bases(tmp_path):
    base = llama_folder(tmp_path / "base")
    write_json(base, tokenizer={"model": {"vocab": {"a": 0}}}, special_tokens_map={"eos_token": "<old>"})
    (base / "chat_template.jinja").write_text("the base's")
    tuned = fine_tune(tmp_path / "tuned", {"model.norm.weight": torch.rand(8)})
    write_json(tuned, vocab={"a": 0, "b": 1, "ab": 2}, tokenizer_config={"chat_template": "the fine-tune's"})
    (tuned / "merges.txt").write_text("#version: 0.2\na b\n")
    convert(tuned, tmp_path / "model", format="transformers", base=base)
    names = {path.name for path in (tmp_path / "model").iterdir()} - {"generation_config.json", "model.safetensors"}
    assert names == {"config.json", "merges.txt", "tokenizer_config.json", "vocab.json"}


def test_a_given_config_that_unties_what_the_base_ties(tmp_path):
    base, head = llama_folder(tmp_path / "base", tie_word_embeddings=True), torch.rand(19, 8)
    tuned, options = fine_tune(tmp_path / "tuned", {"lm_head.weight": head}), {"format": "transformers", "base": base}
    assert "beside its weights" in refusal(tuned, tmp_path, "model", config={"tie_word_embeddings": False}, **options)
    write_json(tuned, config=support.read_json(base / "config.json") | {"tie_word_embeddings": False})
    convert(tuned, tmp_path / "model", **options)
    weights, embedding = support.weights_in(tmp_path / "model"), "model.embed_tokens.weight"
    assert torch.equal(weights["lm_head.weight"], head)
    assert torch.equal(weights[embedding], support.weights_in(base)[embedding])


@pytest.mark.parametrize("entry", [{"rope_theta": 77.0}, {"rms_norm_eps": 0.5}, {"max_position_embeddings": 7}])
def test_a_published_config_that_contradicts_the_models_own(entry, tmp_path):
    source, published = llama_folder(tmp_path / "run", **entry), llama_folder(tmp_path / "published")
    assert "by its own files" in refusal(source, tmp_path, "model", format="transformers", config=published)
    assert entry.items() <= support.to_transformers(source, config=[published, entry])[0].items()


def test_a_published_config_with_another_factor_or_type(tmp_path):
    source = llama_folder(tmp_path / "run", rope_scaling={"rope_type": "linear", "factor": 4.0}, use_cache=False)
    published = llama_folder(tmp_path / "published", rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert "rope_scaling.factor=4.0" in refusal(source, tmp_path, "model", format="transformers", config=published)
    config, _ = support.to_transformers(source, config=[published, "rope_scaling.factor=4.0"])
    assert config["rope_scaling"]["factor"] == 4
    write_json(published, config=support.read_json(source / "config.json") | {"model_type": "mistral"})
    assert "has model_type=" in refusal(source, tmp_path, "other", format="transformers", config=published)


@pytest.mark.parametrize(
    "key", ["output_multiplier", "image_token_id", "router_dtype", "rope_version", "moe_token_dropout"]
)
def test_an_entry_that_is_only_named_like_a_harmless_one(key, tmp_path):
    source, published = llama_folder(tmp_path / "run", **{key: 1}), llama_folder(tmp_path / "published", **{key: 2})
    assert f"has {key}=1" in refusal(source, tmp_path, "model", format="transformers", config=published)


def test_what_fine_tuning_changes_in_a_config_is_no_contradiction(tmp_path):
    changed = {"attention_dropout": 0.3, "pad_token_id": 2, "use_cache": False, "output_hidden_states": True}
    source, published = llama_folder(tmp_path / "run", **changed), llama_folder(tmp_path / "published")
    assert convert(source, tmp_path / "model", format="transformers", config=published).verified


@pytest.mark.parametrize("name", ["opt-350m-form", "fairseq-roberta"])
def test_the_template_among_the_settings_of_a_published_tokenizer_joins_a_written_one(name, tmp_path):
    source, published = support.case(name, tmp_path), support.published(name, tmp_path)
    write_json(published, tokenizer_config={"chat_template": "{{ messages }}"})
    convert(source, tmp_path / "other", format="transformers", config=published)
    assert (tmp_path / "other/chat_template.jinja").read_text() == "{{ messages }}"


def test_an_untied_fine_tune_without_a_head_over_a_tied_base(tmp_path):
    base, embedding = llama_folder(tmp_path / "base", tie_word_embeddings=True), "model.embed_tokens.weight"
    tuned = fine_tune(tmp_path / "tuned", {embedding: torch.rand(19, 8)})
    write_json(tuned, config=support.read_json(base / "config.json") | {"tie_word_embeddings": False})
    assert "state_dict()" in refusal(tuned, tmp_path, base=base)
    torch.save(support.opened(base).state_dict(), tmp_path / "base.pt")
    convert(tuned, tmp_path / "model", format="transformers", base=tmp_path / "base.pt")
    assert torch.equal(support.weights_in(tmp_path / "model")["lm_head.weight"], support.weights_in(base)[embedding])


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("llama4", {"attention_chunk_size": 2}),
        ("llama2", {"sliding_window": 2, "model_type": "mistral"}),
        ("fairseq-xglm", {"num_attention_heads": 1}),
        ("fairseq-roberta", {"is_decoder": True}),
    ],
)
def test_a_published_config_that_attends_in_another_way(name, entries, tmp_path):
    source, published = support.case(name, tmp_path), support.published(name, tmp_path, **entries)
    assert f"has {next(iter(entries))}=" in refusal(source, tmp_path, "other", format="transformers", config=published)


def test_verify_says_when_it_sees_only_weights(tmp_path):
    source = llama_folder(tmp_path / "run")
    (tmp_path / "copy").mkdir()
    shutil.copy(source / "model.safetensors", tmp_path / "copy")
    assert any("Only the weights are compared" in notice for notice in verify(source, tmp_path / "copy").notices)
