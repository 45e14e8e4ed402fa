"""`--config`: its order, its values, and the keys that it takes."""

import json

import pytest
import transformers

from tests.checkpoint.models import support
from tests.checkpoint.models.support import PARAMS, llama_weights, save_llama, to_transformers
from tests.checkpoint.support import refusal


@pytest.fixture
def llama(tmp_path):
    return save_llama(tmp_path / "parts", llama_weights())


def test_later_entries_win(llama, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(PARAMS | {"rope_theta": 7.0}))
    assert to_transformers(llama, config=[tmp_path / "mine.json", "rope_theta=9.0"])[0]["rope_theta"] == 9
    assert to_transformers(llama, config=["rope_theta=9.0", tmp_path / "mine.json"])[0]["rope_theta"] == 7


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
        ("gpt2-fsdp", "rope_theta=5", "no setting rope_theta"),
        ("fairseq-bart", "dropuot=0", "Spell it dropout"),
    ],
)
def test_a_typed_entry_that_would_be_ignored_is_refused(name, entry, words, tmp_path):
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
