"""Each folder gives the logits and token ids of the code that wrote its source.

A case is a folder in tests/fixtures/architectures/, with:

    input/        the checkpoint and its side files
    expected.pt   a dict of `tokens` and the original's `logits` for them; for a tokenizer also a `text` and its `ids`
    case.json     `about`, `written_by`, and `args`, which is ["input"] or ["input", "--config", FILE]; also the Auto
                  `class` of transformers, unless it is that of a causal or a translation model
"""

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from tests.checkpoint.models.support import CASES, IS_TRANSFORMERS_4, assert_same_logits, logits_of, opened, read_json


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_from_pretrained(name, tmp_path):
    about, want = read_json(CASES / name / "case.json"), torch.load(CASES / name / "expected.pt")
    options = {"config": CASES / name / about["args"][-1]} if "--config" in about["args"] else {}
    convert(CASES / name / "input", tmp_path / "model", format="transformers", **options)
    assert verify(CASES / name / "input", tmp_path / "model", **options).differences == []
    usual = "AutoModelForSeq2SeqLM" if "decoder_tokens" in want else "AutoModelForCausalLM"
    model = opened(tmp_path / "model", getattr(transformers, about.get("class", usual)))
    if IS_TRANSFORMERS_4 or not about.get("logits_need_transformers_4"):
        logits = logits_of(model, want["tokens"], want.get("decoder_tokens"))
        assert_same_logits(logits[:, -want["logits"].shape[1] :], want["logits"])
    for key, value in about.get("settings", {}).items():
        assert getattr(model.generation_config if model.can_generate() else model.config, key) == value
    if "ids" in want:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model", **about.get("tokenizer_options", {}))
        assert tokenizer(want["text"]).input_ids == want["ids"]
        for symbol, number in want.get("symbols", {}).items():
            assert tokenizer.convert_tokens_to_ids(symbol) == number, symbol
        if "answer" in want:
            assert tokenizer.decode(want["answer_ids"], skip_special_tokens=True).strip() == want["answer"]
