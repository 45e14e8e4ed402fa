"""Models of transformers that were trained under fairscale, and so have the right names already."""

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from tests.checkpoint import support as checkpoints
from tests.checkpoint.architectures import support
from tests.checkpoint.architectures.support import TOKENS, logits_of, opened, read_json
from tests.checkpoint.support import refusal

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 19}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 6, "num_layers": 1, "num_heads": 2, "vocab_size": 19}
BART = {"d_model": 8, "vocab_size": 19, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 6, "decoder_ffn_dim": 6}
MODELS = {
    "BertForMaskedLM": SIZES | {"intermediate_size": 6},
    "BertForSequenceClassification": SIZES | {"intermediate_size": 6},
    "GPT2LMHeadModel": SIZES,
    "GPTNeoXForCausalLM": SIZES | {"intermediate_size": 6, "rotary_pct": 0.5},
    "OPTForCausalLM": SIZES | {"ffn_dim": 6},
    "LlamaForCausalLM": SIZES | {"intermediate_size": 6, "rope_theta": 77.0},
    "Qwen2ForCausalLM": SIZES | {"intermediate_size": 6, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": BART,
    "M2M100ForConditionalGeneration": BART,
}


def trained(name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name] | settings, architectures=[name]))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4)
    return model.eval()


def save_whole(model, folder):
    """As a trainer saves FSDP's state dict: each tied name has its own copy."""
    model.config.save_pretrained(folder)
    torch.save({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "pytorch_model.bin")
    return folder


def assert_same_model(folder, model):
    decoder_tokens = TOKENS if model.config.is_encoder_decoder else None
    got = logits_of(opened(folder), TOKENS, decoder_tokens)
    support.assert_same_logits(got, logits_of(model, TOKENS, decoder_tokens))


@pytest.mark.parametrize("name", MODELS)
def test_with_its_config_beside_it(name, tmp_path):
    model = trained(name)
    source = save_whole(model, tmp_path / "run")
    (source / "vocab.txt").write_text("a\nb\n")
    convert(source, tmp_path / "model", format="transformers")
    assert_same_model(tmp_path / "model", model)
    embedding = model.get_input_embeddings().weight
    assert sum(torch.equal(tensor, embedding) for tensor in support.weights_in(tmp_path / "model").values()) == 1
    assert (tmp_path / "model/vocab.txt").read_text() == "a\nb\n" and verify(source, tmp_path / "model")


@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
def test_from_shards_with_a_config_file(name, tmp_path):
    model, optimizer = checkpoints.trained(trained(name))
    checkpoints.save_all(tmp_path / "run", [checkpoints.fsdp_rank(model, optimizer, [""], r, 3) for r in range(3)])
    assert "config=" in refusal(tmp_path / "run", tmp_path, "model", format="transformers")
    model.config.to_json_file(tmp_path / "mine.json")
    convert(tmp_path / "run", tmp_path / "model", format="transformers", config=tmp_path / "mine.json")
    assert_same_model(tmp_path / "model", model)
    assert verify(tmp_path / "run", tmp_path / "model", config=tmp_path / "mine.json")


def test_rope_is_written_as_both_releases_read_it(tmp_path):
    convert(save_whole(trained("LlamaForCausalLM"), tmp_path / "run"), tmp_path / "model", format="transformers")
    config = read_json(tmp_path / "model/config.json")
    assert config["rope_theta"] == 77 and "rope_parameters" not in config


def test_a_head_that_training_untied(tmp_path):
    source = save_whole(trained("GPT2LMHeadModel"), tmp_path / "run")
    support.edit(source / "pytorch_model.bin", lambda saved: saved["lm_head.weight"].neg_())
    assert "ties them" in refusal(
        source, tmp_path, "model", format="transformers", config={"tie_word_embeddings": True}
    )
    convert(source, tmp_path / "model", format="transformers", config={"tie_word_embeddings": False})
    model = opened(tmp_path / "model")
    assert torch.equal(model.lm_head.weight, -model.transformer.wte.weight)


@pytest.mark.parametrize("entries", [{"n_layer": 3}, {"n_embd": 12}, {"vocab_size": 20}])
def test_the_config_of_another_model(entries, tmp_path):
    source = save_whole(trained("GPT2LMHeadModel"), tmp_path / "run")
    assert "config" in refusal(source, tmp_path, "model", format="transformers", config=entries)
