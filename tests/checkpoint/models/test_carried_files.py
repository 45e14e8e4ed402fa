"""Which tokenizer and chat template a folder gets, where the source and the folder of its config both have files."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from compat.checkpoint import convert, verify
from tests.checkpoint.models import support
from tests.checkpoint.models.support import CASES, to_transformers
from tests.checkpoint.support import refusal


def assert_original_ids(folder, name):
    want = torch.load(CASES / name / "expected.pt")
    assert transformers.AutoTokenizer.from_pretrained(folder)(want["text"]).input_ids == want["ids"]


def chat_template_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).chat_template


@pytest.mark.parametrize("name", ["fairseq-roberta", "opt-350m-form"])
def test_the_sources_vocabulary_comes_before_that_of_the_config(name, tmp_path):
    published = support.published(name, tmp_path)
    ids = support.read_json(published / "vocab.json")
    (published / "vocab.json").write_text(json.dumps(dict(zip(ids, reversed(ids.values()), strict=True))))
    to_transformers(support.case(name, tmp_path), config=published)
    assert_original_ids(tmp_path / "model", name)


def test_a_dictionary_without_its_bpe_takes_the_tokenizer_of_the_config(tmp_path):
    source = support.case("fairseq-roberta", tmp_path)
    (source / "encoder.json").unlink()
    _, report = to_transformers(source, config=support.published("fairseq-roberta", tmp_path))
    assert "no encoder.json" in " ".join(report.assumed)
    assert_original_ids(tmp_path / "model", "fairseq-roberta")


def test_tekken_does_not_keep_out_the_tokenizer_of_the_config(tmp_path):
    source = support.case("mistral", tmp_path)
    (source / "tokenizer.model.v3").unlink()
    (source / "tekken.json").write_text("{}")
    to_transformers(source, config=support.published("mistral", tmp_path))
    assert_original_ids(tmp_path / "model", "mistral")


def test_settings_alone_are_no_tokenizer(tmp_path):
    source = support.case("fairseq-roberta", tmp_path)
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
    to_transformers(source)
    assert_original_ids(tmp_path / "model", "fairseq-roberta")


def test_the_chat_template_of_the_config_joins_metas_tokenizer(tmp_path):
    source, published = support.case("llama2", tmp_path), support.published("llama2", tmp_path)
    support.edit_json(published / "tokenizer_config.json", chat_template="{{ bos_token }}")
    to_transformers(source, config=published)
    assert chat_template_of(tmp_path / "model") == "{{ bos_token }}"
    assert verify(source, tmp_path / "model", config=published)


def test_the_trainers_chat_template_comes_before_that_of_the_config(tmp_path):
    source, published = support.published("llama2", tmp_path / "run"), support.published("llama2", tmp_path)
    support.edit_json(source / "tokenizer_config.json", chat_template="tuned")
    (published / "chat_template.jinja").write_text("base")
    convert(source, tmp_path / "model", format="transformers", config=published)
    assert chat_template_of(tmp_path / "model") == "tuned"


@pytest.mark.parametrize("name", ["llama2-runs-of-spaces", "llama3.1"])
def test_metas_tokenizer_beside_the_names_of_transformers_is_rewritten(name, tmp_path):
    source = support.published(name, tmp_path)
    want = (source / "tokenizer.json").read_bytes()
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.model").write_bytes((CASES / name / "input/tokenizer.model").read_bytes())
    assert "leave only tokenizer.model" in " ".join(to_transformers(source)[1].notices)
    (source / "tokenizer_config.json").unlink()
    to_transformers(source)
    assert (tmp_path / "model/tokenizer.json").read_bytes() == want


def test_a_folder_of_0_6_with_metas_tokenizer_alone_still_verifies(tmp_path):
    source, old = support.published("llama2", tmp_path), tmp_path / "model"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    to_transformers(source)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (old / name).unlink()
    assert not verify(source, old)
    save_file(support.weights_in(source), old / "model.safetensors", {"format": "pt"})  # without notes
    assert verify(source, old).differences == []


def test_the_settings_for_generating_of_a_larger_model_are_refused(tmp_path):
    source = support.case("llama2", tmp_path)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 360]}')
    assert "360 tokens" in refusal(source, tmp_path, "model", format="transformers")


@pytest.mark.parametrize("change", ["end token", "renamed token", "other vocabulary"])
def test_a_chat_models_folder_brings_its_special_tokens_to_metas_vocabulary(change, tmp_path):
    source, published = support.case("llama3.1", tmp_path), support.published("llama3.1", tmp_path)
    support.edit_json(published / "tokenizer_config.json", eos_token="<|eot_id|>")
    content = support.read_json(published / "tokenizer.json")
    if change == "renamed token":
        content["added_tokens"][2]["content"] = "<|im_start|>"
    elif change == "other vocabulary":
        content["model"]["vocab"] |= {"a": content["model"]["vocab"]["b"], "b": content["model"]["vocab"]["a"]}
    (published / "tokenizer.json").write_text(json.dumps(content))
    to_transformers(source, config=published)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.eos_token == ("<|end_of_text|>" if change == "other vocabulary" else "<|eot_id|>")
    assert (len(tokenizer.tokenize("<|im_start|>")) == 1) is (change == "renamed token")
    assert_original_ids(tmp_path / "model", "llama3.1")
    assert verify(source, tmp_path / "model", config=published)


def test_an_end_token_that_only_the_tokenizer_has_is_named(tmp_path):
    source = support.published("llama3.1", tmp_path)
    support.edit_json(source / "tokenizer_config.json", eos_token="<|eot_id|>")
    end = transformers.AutoTokenizer.from_pretrained(source).eos_token_id
    assert f"{{'eos_token_id': {end}}}" in " ".join(to_transformers(source)[1].assumed)
    assert not to_transformers(source, config={"eos_token_id": end})[1].assumed


def test_metas_format_takes_and_keeps_the_tokenizer_of_the_config(tmp_path):
    source, output = support.case("llama2", tmp_path), tmp_path / "meta"
    original = support.case("llama2", tmp_path / "original")
    (source / "tokenizer.model").unlink()
    for config in (original, output):
        convert(source, output, format="meta", config=config, overwrite=True)
        assert (output / "tokenizer.model").read_bytes() == (original / "tokenizer.model").read_bytes()
    (output / "tokenizer.model").unlink()
    assert not verify(source, output)


@pytest.mark.parametrize("name", ["llama2", "llama3.1"])
def test_a_written_tokenizer_pads_as_that_of_the_config(name, tmp_path):
    source, published = support.case(name, tmp_path), support.published(name, tmp_path)
    end = support.read_json(published / "tokenizer_config.json")["eos_token"]
    support.edit_json(published / "tokenizer_config.json", pad_token=end, padding_side="left")
    to_transformers(source, config=published)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer(["a", "a b c d e"], padding=True).input_ids[0][0] == tokenizer.eos_token_id
    assert_original_ids(tmp_path / "model", name)


def test_side_files_from_an_editor_give_the_same_folder(tmp_path):
    source, published = support.case("opt-350m-form", tmp_path), support.published("opt-350m-form", tmp_path)
    (published / "generation_config.json").write_text('{"top_k": 3, "do_sample": true}')
    (published / "chat_template.jinja").write_text("{{ messages }}")
    convert(source, tmp_path / "clean", format="transformers", config=published)
    for path in (*source.glob("gpt2-*"), published / "generation_config.json", published / "chat_template.jinja"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + (b"\n" if path.suffix == ".txt" else b""))
    to_transformers(source, config=published)
    for path in (tmp_path / "clean").iterdir():
        assert (tmp_path / "model" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("formats", [("meta", "transformers"), ("transformers", "meta")])
def test_both_formats_of_a_llama_3_verify_in_one_folder(formats, tmp_path):
    source = support.case("llama3.1", tmp_path)
    for format in formats:
        convert(source, tmp_path / "model", format=format, overwrite=True)
    assert verify(source, tmp_path / "model")


def test_a_tokenizer_that_only_transformers_5_opens_gets_a_notice(tmp_path):
    source, published = support.case("llama3.1", tmp_path), support.published("llama3.1", tmp_path)
    support.edit_json(published / "tokenizer_config.json", eos_token="<|eot_id|>", tokenizer_class="TokenizersBackend")
    assert "4.57 refuses" in " ".join(to_transformers(source, config=published)[1].notices)
