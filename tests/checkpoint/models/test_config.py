"""`--config`: its order, its values, and the keys that it takes."""

import json

import pytest
import torch
import transformers

from compat.checkpoint import convert
from compat.checkpoint.models.config import entries_of
from tests.checkpoint.models import support
from tests.checkpoint.models.support import PARAMS, llama_weights, opened, read_json, save_llama, to_transformers
from tests.checkpoint.support import refusal


@pytest.fixture
def llama(tmp_path):
    return save_llama(tmp_path / "parts", llama_weights())


def test_later_entries_win(llama, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(PARAMS | {"rope_theta": 7.0}))
    assert to_transformers(llama, config=[tmp_path / "mine.json", "rope_theta=9.0"])[0]["rope_theta"] == 9
    assert to_transformers(llama, config=["rope_theta=9.0", tmp_path / "mine.json"])[0]["rope_theta"] == 7


def test_a_later_theta_outdates_rope_parameters():
    of_5 = {"model_type": "qwen2", "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    assert entries_of([of_5, "rope_theta=9.0"]) == {"model_type": "qwen2", "rope_scaling": None, "rope_theta": 9.0}


@pytest.mark.parametrize("word", ["false", "False", "FALSE"])
def test_false_in_any_spelling(llama, word):
    assert to_transformers(llama, config=[f"use_scaled_rope={word}"])[0]["rope_scaling"] is None


def test_text_that_means_no_is_refused(llama):
    with pytest.raises(ValueError, match="write true or false"):
        to_transformers(llama, config=["use_scaled_rope=no"])


@pytest.mark.parametrize(
    ("name", "entry", "words"),
    [
        ("llama2", "rope_thetta=5", "Spell it rope_theta"),
        ("llama3.1", "rope_scaling.facter=5", "Spell it factor"),
        ("llama2", "max_position_embeddings=4k", "text '4k'"),
        ("llama2", "max_position_embeddings=1e4", "number 10000.0"),
        ("llama2", "tie_word_embeddings=0", "number 0"),
        ("llama2", "dtype=bf16", "'bf16' as its dtype"),
        ("llama2", "pad_token_id=360", "do not fit pad_token_id"),
        ("llama2", "architectures=LlamaForCausalLM", "do not fit architectures"),
        ("fairseq-roberta", "type_vocab_size=2", "do not fit type_vocab_size"),
        ("fairseq-bart", "model_type=mbart", "of type bart"),
        ("gpt2-fsdp", "rope_theta=5", "no setting rope_theta"),
        ("fairseq-bart", "dropuot=0", "Spell it dropout"),
    ],
)
def test_a_typed_entry_that_would_not_work_is_refused(name, entry, words, tmp_path):
    source = support.case(name, tmp_path)
    config = [*(support.CASES / name).glob("gpt2.json"), entry]
    assert words in refusal(source, tmp_path, "model", format="transformers", config=config)


def test_a_file_may_have_any_key(llama, tmp_path):
    (tmp_path / "mine.json").write_text('{"trained_on": "books"}')
    assert to_transformers(llama, config=tmp_path / "mine.json")[0]["trained_on"] == "books"


@pytest.mark.skipif(support.IS_TRANSFORMERS_4, reason="its configs also hold every setting of generate")
@pytest.mark.parametrize("name", sorted(path.name for path in support.CASES.iterdir() if "gpt2" not in path.name))
def test_every_setting_of_the_architecture_may_be_typed(name, tmp_path):
    source = support.case(name, tmp_path)
    written, _ = to_transformers(source)
    complete = transformers.AutoConfig.from_pretrained(tmp_path / "model").to_dict()
    entries = [f"{key}={json.dumps(value)}" for key, value in complete.items() if key not in written]
    assert written.items() <= to_transformers(source, config=entries)[0].items()


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("llama2", {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}),
        ("llama3.1", {"rope_scaling": None}),
        ("llama3.1", {"rope_theta": 1e4}),
        ("mistral", {"sliding_window": None}),
        ("fairseq-roberta", {"layer_norm_eps": 1e-12}),
        ("fairseq-bart", {"activation_function": "tanh"}),
    ],
)
def test_the_config_of_a_relative_is_refused_until_the_user_settles_it(name, entries, tmp_path):
    source, published = support.case(name, tmp_path), support.published(name, tmp_path, **entries)
    want, _ = to_transformers(source)
    assert f"has {next(iter(entries))}=" in refusal(source, tmp_path, "other", format="transformers", config=published)
    assert to_transformers(source, config=[published, {key: want[key] for key in entries}])[0] == want
    assert entries.items() <= to_transformers(source, config=[published, entries])[0].items()


def test_a_whole_config_replaces_what_was_only_assumed(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0}
    published = support.published("llama3.1", tmp_path, rope_scaling=scaling, max_position_embeddings=99)
    config, _ = to_transformers(support.case("llama3.1", tmp_path), config=published)
    assert (config["rope_scaling"], config["max_position_embeddings"]) == (scaling, 99)
    source = support.with_settings("opt-350m-form", tmp_path, activation_fn="gelu")
    published = support.published("opt-350m-form", tmp_path, activation_function="gelu_new")
    assert to_transformers(source, config=published)[0]["activation_function"] == "gelu_new"


def test_a_classifier_keeps_its_class_under_the_config_of_its_base_model(tmp_path):
    source = support.case("fairseq-roberta", tmp_path)
    published = support.published("fairseq-roberta", tmp_path, model_type="xlm-roberta")
    width = read_json(published / "config.json")["hidden_size"]
    shapes = {
        "dense.weight": (width, width),
        "dense.bias": (width,),
        "out_proj.weight": (3, width),
        "out_proj.bias": (3,),
    }
    head = {f"classification_heads.mnli.{name}": torch.ones(shape) for name, shape in shapes.items()}
    support.edit(source / "checkpoint_last.pt", lambda saved: saved["model"].update(head))
    to_transformers(source, config=published)
    assert isinstance(opened(tmp_path / "model"), transformers.XLMRobertaForSequenceClassification)
    for entries in ({"id2label": {"0": "no", "1": "yes"}}, {"num_labels": 2}):
        assert "do not fit" in refusal(source, tmp_path, "other", format="transformers", config=[published, entries])


def test_only_the_users_own_dtype_counts(llama, tmp_path):
    whole = to_transformers(llama)[0] | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert to_transformers(llama, config=whole)[0]["dtype"] == "float32"
    assert to_transformers(llama, config=[whole, "torch_dtype=float16"])[0]["dtype"] == "float16"


def test_metas_format_takes_no_config_of_transformers_for_metas_names(llama, tmp_path):
    to_transformers(llama)
    assert "Leave that config out" in refusal(llama, tmp_path, "meta", format="meta", config=tmp_path / "model")


def test_an_entry_that_the_user_waives_stays_out_of_params_json(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights(), PARAMS | {"window": 8})
    assert "{'window': None}" in refusal(source, tmp_path, "meta", format="meta")
    convert(source, tmp_path / "meta", format="meta", config={"window": None})
    assert read_json(tmp_path / "meta/params.json") == PARAMS
