"""What a base or a published folder brings never overrides what the source's own files say."""

import json
import shutil

import pytest
import torch
import transformers

from compat.checkpoint import DestinationError, convert, verify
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


def bert_folder(folder, kind=transformers.BertForMaskedLM, **settings):
    kind(transformers.BertConfig(**SIZES | settings)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": {0: "ham", 1: "spam", 2: "other"}, "problem_type": "single_label_classification"},
        {"vocab_size": 21, "pad_token_id": 20, "eos_token_id": 9},
        {"router_aux_loss_coef": 0.5},
    ],
    ids=["labels", "tokens", "loss"],
)
def test_what_was_trained_comes_before_the_published_config(settings, tmp_path):
    source = bert_folder(tmp_path / "run", transformers.BertForSequenceClassification, **settings)
    published = bert_folder(tmp_path / "published", router_aux_loss_coef=0.1, id2label={0: "a", 1: "b", 2: "c"})
    config, report = support.to_transformers(source, config=published)
    own = support.read_json(source / "config.json")
    assert own.items() <= config.items() and config.get("id2label") == own.get("id2label")
    assert "architectures" in " ".join(report.assumed)
    assert verify(source, tmp_path / "model", config=published)


def test_a_setting_that_the_published_config_omits_is_kept(tmp_path):
    source = llama_folder(tmp_path / "run", rope_scaling={"rope_type": "linear", "factor": 4.0})
    write_json(tmp_path, config={"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES})
    assert support.to_transformers(source, config=tmp_path / "config.json")[0]["rope_scaling"]["factor"] == 4


def test_a_whole_config_completes_one_that_was_written_by_hand(tmp_path):
    source, published = llama_folder(tmp_path / "run"), llama_folder(tmp_path / "published")
    write_json(source, config={"model_type": "llama", "eos_token_id": 7})
    config, report = support.to_transformers(source, config=published)
    assert SIZES.items() <= config.items() and config["eos_token_id"] == 7 and report.verified


def test_the_advice_for_a_new_head_gives_a_folder_that_its_class_opens(tmp_path):
    base = bert_folder(tmp_path / "base", transformers.BertForPreTraining)
    head = {"classifier.weight": torch.rand(3, 8), "classifier.bias": torch.rand(3)}
    tuned = fine_tune(tmp_path / "tuned", head | {"bert.pooler.dense.bias": torch.rand(8)})
    advice = refusal(tuned, tmp_path, "model", format="transformers", base=base)
    assert "['BertForSequenceClassification'], 'num_labels'" in advice
    support.to_transformers(
        tuned, base=base, config={"architectures": ["BertForSequenceClassification"], "num_labels": 3}
    )
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "model")
    assert torch.equal(model.classifier.weight, head["classifier.weight"])


def test_the_files_of_the_config_come_before_those_of_the_base(tmp_path):
    base, instruct = llama_folder(tmp_path / "base"), llama_folder(tmp_path / "instruct", eos_token_id=9)
    write_json(base, tokenizer={"model": {"vocab": {"a": 0}}}, special_tokens_map={"eos_token": "a"})
    write_json(instruct, tokenizer={"model": {"vocab": {"a": 0, "<tool>": 1}}})
    tuned = fine_tune(tmp_path / "tuned", {"model.norm.weight": torch.rand(8)})
    support.to_transformers(tuned, base=base, config=instruct)
    for name in ("tokenizer.json", "generation_config.json"):
        assert (tmp_path / "model" / name).read_bytes() == (instruct / name).read_bytes()
    assert not (tmp_path / "model/special_tokens_map.json").exists()


@pytest.mark.parametrize("lender", ["base", "config"])
def test_borrowed_settings_for_generating_stop_at_the_sources_token(lender, tmp_path):
    source, published = llama_folder(tmp_path / "run", eos_token_id=9), llama_folder(tmp_path / "published")
    (source / "generation_config.json").unlink()
    support.to_transformers(source, **{lender: published})
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id == 9


def test_a_borrowed_processor_does_not_hide_the_sources_image_settings(tmp_path):
    source, published = llama_folder(tmp_path / "run"), llama_folder(tmp_path / "published")
    write_json(source, preprocessor_config={"image_mean": 0.1})
    write_json(published, processor_config={"image_processor": {"image_mean": 0.5}, "patch_size": 4})
    support.to_transformers(source, config=published)
    assert support.read_json(tmp_path / "model/processor_config.json") == {"patch_size": 4}


@pytest.mark.parametrize("is_same", [True, False])
def test_a_lone_vocabulary_takes_the_settings_of_its_published_twin(is_same, tmp_path):
    source, published = bert_folder(tmp_path / "run"), bert_folder(tmp_path / "published")
    words = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\nHello\n"
    (source / "vocab.txt").write_text(words)
    (published / "vocab.txt").write_text(words if is_same else words + "more\n")
    write_json(published, tokenizer_config={"do_lower_case": False})
    _, report = support.to_transformers(source, config=published)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("Hello").input_ids
    assert ids == [2, 6 if is_same else 5, 3]
    assert any("no tokenizer_config.json" in line for line in report.assumed) is not is_same


def test_an_older_models_template_and_end_token_do_not_stay(tmp_path):
    source, older = llama_folder(tmp_path / "run"), llama_folder(tmp_path / "model", eos_token_id=9)
    (source / "generation_config.json").unlink()
    write_json(source, tokenizer={"model": {"vocab": {"a": 0}}}, tokenizer_config={"chat_template": "new"})
    (older / "chat_template.jinja").write_text("old")
    for name in ("generation_config.json", "chat_template.jinja"):
        with pytest.raises(DestinationError, match=f"{name} that would stay"):
            support.to_transformers(source)
        (older / name).unlink()
    assert support.to_transformers(source)[1].verified


def test_files_that_were_borrowed_from_the_destination_stay_the_users(tmp_path):
    model, config_only = llama_folder(tmp_path / "model"), tmp_path / "config"
    source = fine_tune(tmp_path / "step", support.weights_in(llama_folder(tmp_path / "run")))
    write_json(model, tokenizer={"model": {"vocab": {"a": 0}}})
    (model / "chat_template.jinja").write_text("the only copy")
    config_only.mkdir()
    shutil.copy(model / "config.json", config_only)
    for config in (model, model, config_only):
        support.to_transformers(source, config=config)
        assert verify(source, model, config=config)
        assert (model / "chat_template.jinja").read_text() == "the only copy" and (model / "tokenizer.json").exists()


def test_the_sources_own_code_comes_before_the_published(tmp_path):
    for name in ("run", "published"):
        folder = llama_folder(tmp_path / name)
        support.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": f"modeling_{name}.Model"})
        (folder / f"modeling_{name}.py").write_text("")
    config, _ = support.to_transformers(tmp_path / "run", config=tmp_path / "published")
    assert config["auto_map"] == {"AutoModelForCausalLM": "modeling_run.Model"}
    assert [path.name for path in (tmp_path / "model").glob("*.py")] == ["modeling_run.py"]


def test_tokens_from_any_config_reach_the_settings_for_generating(tmp_path):
    published, tokens = llama_folder(tmp_path / "published"), {"eos_token_id": 9, "forced_bos_token_id": 7}
    source = fine_tune(tmp_path / "step", support.weights_in(published))
    write_json(tmp_path, changes=tokens)
    support.to_transformers(source, config=[published, tmp_path / "changes.json"])
    assert tokens.items() <= support.read_json(tmp_path / "model/generation_config.json").items()


def test_no_other_file_hides_the_sources_processor_or_template(tmp_path):
    source, published = llama_folder(tmp_path / "run"), llama_folder(tmp_path / "published")
    write_json(source, processor_config={"image_processor": {"image_mean": 0.1}})
    write_json(source, tokenizer={"model": {"vocab": {"a": 0}}}, tokenizer_config={"chat_template": "the source's"})
    write_json(published, preprocessor_config={"image_mean": 0.5})
    support.to_transformers(source, config=published)
    for name in ("preprocessor_config.json", "chat_template.jinja"):
        assert not (tmp_path / "model" / name).exists() and verify(source, tmp_path / "model", config=published)
        (tmp_path / "model" / name).write_text("{}")
        assert name in " ".join(verify(source, tmp_path / "model", config=published).differences)
        with pytest.raises(DestinationError, match=f"{name} that would stay"):
            support.to_transformers(source, config=published)
        (tmp_path / "model" / name).unlink()


def test_a_config_above_the_weights_is_named(tmp_path):
    step, published = llama_folder(tmp_path / "step", eos_token_id=9), llama_folder(tmp_path / "published")
    fine_tune(step / "weights", support.weights_in(step))
    (step / "model.safetensors").unlink()
    assert f"config={str(step)!r}" in " ".join(support.to_transformers(step, config=published)[1].assumed)
    config, report = support.to_transformers(step, config=step)
    assert config["eos_token_id"] == 9 and not report.assumed


def test_what_the_releases_spell_differently_is_no_contradiction(tmp_path):
    source, published = llama_folder(tmp_path / "run"), llama_folder(tmp_path / "published")
    support.edit_json(source / "config.json", sliding_window=0, vision_config={"model_type": "vl_vision"})
    support.edit_json(published / "config.json", sliding_window=None, vision_config={"model_type": "vl"})
    assert support.to_transformers(source, config=published)[0]["vision_config"] == {"model_type": "vl_vision"}


def test_typed_labels_go_both_ways(tmp_path):
    source = bert_folder(tmp_path / "run", transformers.BertForSequenceClassification, id2label={0: "a", 1: "b"})
    config, _ = support.to_transformers(source, config='id2label={"0": "ham", "1": "spam"}')
    assert config["label2id"] == {"ham": 0, "spam": 1}
