"""Published models go to fairseq's names here, and have to come back with the same logits and token ids."""

import argparse
import inspect
import json
import re
import shutil
import textwrap

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.checkpoint.models.support import assert_same_logits, logits_of, opened
from tests.checkpoint.support import migrate

pytestmark = pytest.mark.slow

TEXTS = [*inspect.getsource(textwrap).split("\n\n"), "Grüße, 世界! 🦙  I'LL pay 1234567 €.\r\n\n\t x", " a  b   c "]
SENTENCE = "The quick brown fox jumps over the lazy dog, and Köln wins 3:1."
OF_ROBERTA = {
    r"roberta\.embeddings\.word_embeddings": "encoder.sentence_encoder.embed_tokens",
    r"roberta\.embeddings\.position_embeddings": "encoder.sentence_encoder.embed_positions",
    r"roberta\.embeddings\.LayerNorm": "encoder.sentence_encoder.layernorm_embedding",
    r"roberta\.encoder\.layer\.": "encoder.sentence_encoder.layers.",
    r"attention\.self\.([qkv])\w+": r"self_attn.\1_proj",
    r"attention\.output\.dense": "self_attn.out_proj",
    r"attention\.output\.LayerNorm": "self_attn_layer_norm",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"output\.LayerNorm": "final_layer_norm",
    r"lm_head(\.decoder)?": "encoder.lm_head",
}


def renamed(weights, rules):
    for pattern, new in rules.items():
        weights = {re.sub(pattern, new, name): tensor for name, tensor in weights.items()}
    return weights


def save_as_fairseq(folder, weights, **settings):
    folder.mkdir()
    saved = {"args": argparse.Namespace(**settings), "model": weights, "optimizer_history": [], "extra_state": {}}
    torch.save(saved, folder / "model.pt")


def save_roberta(model, folder, **settings):
    weights = model.state_dict()
    one_type = weights.pop("roberta.embeddings.token_type_embeddings.weight")
    weights["roberta.embeddings.position_embeddings.weight"] = (
        weights["roberta.embeddings.position_embeddings.weight"] + one_type
    )
    save_as_fairseq(
        folder,
        renamed(weights, OF_ROBERTA),
        arch="roberta_base",
        task="masked_lm",
        encoder_attention_heads=12,
        **settings,
    )


def write_dictionary(folder, symbols):
    (folder / "dict.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols))


def write_gpt2s_bpe(folder, name):
    """fairseq's dictionary lists GPT-2's ids in the order that the published vocabulary has."""
    shutil.copy(hf_hub_download("openai-community/gpt2", "vocab.json"), folder / "encoder.json")
    shutil.copy(hf_hub_download("openai-community/gpt2", "merges.txt"), folder / "vocab.bpe")
    gpt2 = json.loads((folder / "encoder.json").read_text())
    published = transformers.AutoTokenizer.from_pretrained(name).get_vocab()
    write_dictionary(folder, [gpt2.get(token, token) for token in sorted(published, key=published.get)[4:-1]])


def come_back(source):
    migrate("convert", source, "-o", source.parent / "model", "--format", "transformers")
    migrate("verify", source, source.parent / "model")
    return opened(source.parent / "model"), transformers.AutoTokenizer.from_pretrained(source.parent / "model")


def assert_same(model, tokenizer, published, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    for text in TEXTS:
        assert tokenizer(text).input_ids == theirs(text).input_ids, text
    assert tokenizer("one", "two").input_ids == theirs("one", "two").input_ids
    assert tokenizer.mask_token_id == theirs.mask_token_id
    tokens = tokenizer(SENTENCE, return_tensors="pt").input_ids
    assert_same_logits(logits_of(model, tokens), logits_of(published, tokens))


def test_roberta(tmp_path):
    name = "FacebookAI/roberta-base"
    published = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation="eager")
    save_roberta(published, tmp_path / "run", bpe="gpt2")
    write_gpt2s_bpe(tmp_path / "run", name)
    assert_same(*come_back(tmp_path / "run"), published, name)


def test_bart_with_its_classifier(tmp_path):
    name = "facebook/bart-large-mnli"
    published = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    weights = renamed(published.state_dict(), {r"^model\.": "", "classification_head": "classification_heads.mnli"})
    del weights["shared.weight"]
    heads = {"encoder_attention_heads": 16, "decoder_attention_heads": 16}
    switches = dict.fromkeys(("share_all_embeddings", "layernorm_embedding", "no_scale_embedding"), True)
    settings = {"arch": "bart_large", "task": "sentence_prediction", "bpe": "gpt2", "activation_fn": "gelu"}
    save_as_fairseq(tmp_path / "run", weights, **heads, **switches, **settings)
    write_gpt2s_bpe(tmp_path / "run", name)
    assert_same(*come_back(tmp_path / "run"), published, name)


def test_the_tokenizer_of_xlm_r(tmp_path):
    path = hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    original = sentencepiece.SentencePieceProcessor(model_file=path)
    sizes = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "type_vocab_size": 1}
    config = transformers.XLMRobertaConfig(vocab_size=len(original) + 2, **sizes)
    save_roberta(transformers.XLMRobertaForMaskedLM(config), tmp_path / "run", bpe="sentencepiece")
    shutil.copy(path, tmp_path / "run")
    write_dictionary(tmp_path / "run", map(original.id_to_piece, range(3, len(original))))
    model, tokenizer = come_back(tmp_path / "run")
    assert model.config.model_type == "xlm-roberta"
    for text in TEXTS:
        assert tokenizer(text).input_ids == [
            0,
            *(number + 1 if number else 3 for number in original.encode(text)),
            2,
        ], text


def test_a_repository_of_the_hub_is_a_source(tmp_path):
    migrate("convert", "hf://distilbert/distilgpt2", "-o", tmp_path / "model", "--format", "transformers")
    published = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    assert_same_logits(logits_of(opened(tmp_path / "model")), logits_of(published))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("Hello world").input_ids == [15496, 995]
