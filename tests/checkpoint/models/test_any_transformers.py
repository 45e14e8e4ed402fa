"""Models of transformers that were trained under fairscale, and so have the right names already."""

import json
import sys

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from tests.checkpoint import support as checkpoints
from tests.checkpoint.models import support
from tests.checkpoint.models.support import TOKENS, logits_of, opened, read_json
from tests.checkpoint.support import migrate, refusal

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 19}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 6, "num_layers": 1, "num_heads": 2, "vocab_size": 19}
BART = {"d_model": 8, "vocab_size": 19, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 6, "decoder_ffn_dim": 6}
MODELS = {
    "BertForMaskedLM": SIZES | {"intermediate_size": 6},
    "BertForSequenceClassification": SIZES | {"intermediate_size": 6},
    "GPT2LMHeadModel": SIZES,
    "GPTNeoXForCausalLM": SIZES | {"intermediate_size": 6, "rotary_pct": 1.0, "rotary_emb_base": 7},
    "OPTForCausalLM": SIZES | {"ffn_dim": 6},
    "LlamaForCausalLM": SIZES | {"intermediate_size": 6, "rope_theta": 77.0},
    "Qwen2ForCausalLM": SIZES | {"intermediate_size": 6, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": BART,
    "M2M100ForConditionalGeneration": BART,
}
LLAMA = MODELS["LlamaForCausalLM"] | {"num_key_value_heads": 1, "head_dim": 4}
MORE_MODELS = {  # each is built, tied or named in a way of its own
    **dict.fromkeys(("GPTBigCodeForCausalLM", "BloomForCausalLM", "XGLMForCausalLM"), SIZES),
    **dict.fromkeys(
        ("RobertaForMaskedLM", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"),
        SIZES | {"intermediate_size": 6},
    ),
    **dict.fromkeys(("LlamaForSequenceClassification", "MistralForCausalLM", "Qwen3ForCausalLM"), LLAMA),
    **dict.fromkeys(("GemmaForCausalLM", "Gemma2ForCausalLM", "Olmo2ForCausalLM"), LLAMA),
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 2, "intermediate_size": 8},
    "Qwen3MoeForCausalLM": LLAMA | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4},
    "Phi3ForCausalLM": LLAMA | {"pad_token_id": 0},
    "FalconForCausalLM": SIZES,
    "DebertaV2ForSequenceClassification": SIZES | {"intermediate_size": 6, "pooler_hidden_size": 8},
    "DistilBertForMaskedLM": SIZES | {"hidden_dim": 6},
    "GPTJForCausalLM": SIZES | {"rotary_dim": 2},
    "GPTNeoForCausalLM": SIZES | {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "MT5ForConditionalGeneration": T5,
    "MBartForConditionalGeneration": BART,
    "BartForCausalLM": BART,
    "MarianMTModel": BART | {"share_encoder_decoder_embeddings": False, "pad_token_id": 0},
}


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def trained(name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**(MODELS | MORE_MODELS)[name] | settings, architectures=[name]))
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


@pytest.mark.parametrize("name", [*MODELS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_MODELS)])
def test_with_its_config_beside_it(name, tmp_path):
    model = trained(name)
    source = save_whole(model, tmp_path / "run")
    (source / "vocab.txt").write_text("a\nb\n")
    convert(source, tmp_path / "model", format="transformers")
    assert_same_model(tmp_path / "model", model)
    embedding = model.get_input_embeddings().weight
    copies = sum(torch.equal(tensor, embedding) for tensor in support.weights_in(tmp_path / "model").values())
    assert copies == (2 if name.startswith("MT5") and not support.IS_TRANSFORMERS_4 else 1)  # 4.57 cannot tie an mT5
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
    assert "this model's" in refusal(source, tmp_path, "model", format="transformers", config=entries)


def test_a_config_that_was_written_by_hand(tmp_path):
    source = save_whole(model := trained("GPT2LMHeadModel"), tmp_path / "run")
    (source / "config.json").unlink()
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 8, "n_head": 2, "vocab_size": 19}
    deeper = config | {"num_hidden_layers": 3}
    assert "lacks transformer.h.2" in refusal(source, tmp_path, "model", format="transformers", config=deeper)
    convert(source, tmp_path / "model", format="transformers", config=config)
    assert_same_model(tmp_path / "model", model)


def with_prefix(prefix):
    return lambda saved: saved.update({prefix + name: saved.pop(name) for name in list(saved)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda saved: saved.pop("transformer.ln_f.weight"), "lacks transformer.ln_f.weight"),
        (lambda saved: saved.pop("transformer.h.1.mlp.c_fc.bias"), "lacks transformer.h.1.mlp.c_fc.bias"),
        (lambda saved: saved.update({"v_head.weight": torch.ones(1, 8)}), "not explain v_head.weight"),
        (lambda saved: saved.update({"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(1, 8)}), "LoRA"),
        (with_prefix("transformer."), "rename={'transformer.': ''}"),
        (with_prefix("net."), "not explain net.transformer.wte.weight"),
    ],
)
def test_a_tensor_too_many_or_too_few(change, words, tmp_path):
    source = save_whole(trained("GPT2LMHeadModel"), tmp_path / "run")
    support.edit(source / "pytorch_model.bin", change)
    assert words in refusal(source, tmp_path, "model", format="transformers")


def test_a_head_that_is_neither_there_nor_tied(tmp_path):
    source = save_whole(trained("GPTNeoXForCausalLM"), tmp_path / "run")
    exclude = [name for name in torch.load(source / "pytorch_model.bin") if not name.startswith("gpt_neox.")]
    assert "lacks embed_out.weight" in refusal(source, tmp_path, "model", format="transformers", exclude=exclude)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BartForConditionalGeneration"])
def test_a_tie_that_is_stored_under_the_name_of_the_head(name, tmp_path):
    model = trained(name, tie_word_embeddings=True)
    embedding = model.get_input_embeddings().weight
    parameters = model.named_parameters(remove_duplicate=False)
    exclude = [key for key, parameter in parameters if parameter is embedding and "head" not in key]
    convert(save_whole(model, tmp_path / "run"), tmp_path / "model", format="transformers", exclude=exclude)
    assert_same_model(tmp_path / "model", model)
    assert "lm_head.weight" not in support.weights_in(tmp_path / "model")


def test_a_tie_is_stored_under_the_embeddings_name_where_the_head_comes_first(tmp_path):
    source = save_whole(trained("XLMRobertaForMaskedLM"), tmp_path / "run")
    convert(source, tmp_path / "model", format="transformers")
    names = support.weights_in(tmp_path / "model")
    assert "roberta.embeddings.word_embeddings.weight" in names and "lm_head.decoder.weight" not in names


def test_the_buffers_of_older_releases_are_left_out_and_named(tmp_path):
    source = save_whole(model := trained("GPT2LMHeadModel"), tmp_path / "run")
    old = {"attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8), "attn.masked_bias": torch.tensor(-1e4)}
    buffers = {}
    for number in range(2):
        buffers |= {f"transformer.h.{number}.{name}": buffer.clone() for name, buffer in old.items()}
    support.edit(source / "pytorch_model.bin", lambda saved: saved.update(buffers))
    assert "h.1.attn.masked_bias" in convert(source, tmp_path / "model", format="transformers").not_kept[0]
    assert_same_model(tmp_path / "model", model)


def test_the_names_of_the_first_berts(tmp_path):
    source = save_whole(model := trained("BertForMaskedLM"), tmp_path / "run")
    rename = {r"(.+LayerNorm)\.weight": r"\1.gamma", r"(.+LayerNorm)\.bias": r"\1.beta"}
    convert(source, tmp_path / "model", format="transformers", rename=rename)
    assert_same_model(tmp_path / "model", model)


def rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


@pytest.mark.parametrize(
    ("saved", "older"),
    [
        (
            {"model_type": "gemma3_text", "rope_parameters": {"full_attention": rope(7), "sliding_attention": rope(3)}},
            {"rope_theta": 7, "rope_local_base_freq": 3},
        ),
        (
            {"model_type": "modernbert", "rope_parameters": {"full_attention": rope(7), "sliding_attention": rope(3)}},
            {"global_rope_theta": 7, "local_rope_theta": 3},
        ),
        (
            {"model_type": "olmo3", "rope_parameters": {"full_attention": rope(7), "sliding_attention": rope(7)}},
            {"rope_theta": 7},
        ),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama", "rope_parameters": rope(7)}},
            {"rope_theta": 7},
        ),
        (
            {"model_type": "umt5", "scale_decoder_outputs": False, "tie_word_embeddings": True},
            {"tie_word_embeddings": False},
        ),
    ],
)
def test_a_config_of_transformers_5_also_has_what_4_reads(saved, older, tmp_path, without_transformers):
    torch.save({"norm.weight": torch.ones(2), "up.weight": torch.ones(2, 2)}, tmp_path / "weights.pt")
    convert(tmp_path / "weights.pt", tmp_path / "model", format="transformers", config=saved)
    config = read_json(tmp_path / "model/config.json")
    assert older.items() <= config.get("text_config", config).items()


def test_the_users_theta_wins_in_both_releases(tmp_path):
    source = save_whole(trained("Qwen2ForCausalLM"), tmp_path / "run")
    convert(source, tmp_path / "model", format="transformers", config={"rope_theta": 3.0})
    assert_same_model(tmp_path / "model", trained("Qwen2ForCausalLM", rope_theta=3.0))


def test_without_transformers_the_folder_is_not_called_verified(tmp_path, monkeypatch):
    source = save_whole(model := trained("GPT2LMHeadModel"), tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert "2 layers" in refusal(source, tmp_path, "model", format="transformers", config={"n_layer": 3})
        report = convert(source, tmp_path / "model", format="transformers")
    assert not report.verified and "not installed" in " ".join(report.notices)
    assert_same_model(tmp_path / "model", model)
    assert verify(source, tmp_path / "model")


def test_the_models_own_code_is_copied_and_never_run(tmp_path, capsys):
    source = save_whole(trained("GPT2LMHeadModel"), tmp_path / "run")
    config = read_json(source / "config.json") | {"model_type": "mine", "auto_map": {"AutoModel": "modeling_mine.Mine"}}
    (source / "config.json").write_text(json.dumps(config))
    assert "lacks modeling_mine.py" in refusal(source, tmp_path, "model", format="transformers")
    mark = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    (source / "modeling_mine.py").write_text(f"{mark}from .layers import Block\n")
    for name in ("layers.py", "train.py", "transformers.py"):
        (source / name).write_text(mark)
    migrate("convert", source, "-o", tmp_path / "model", "--format", "transformers")
    said = capsys.readouterr().out.replace(str(tmp_path), "")
    assert {path.name for path in (tmp_path / "model").glob("*.py")} == {"modeling_mine.py", "layers.py"}
    assert "not checked" in said and "verified" not in said and not (tmp_path / "ran").exists()


def test_the_config_brings_the_files_of_its_folder(tmp_path):
    published = save_whole(trained("GPT2LMHeadModel"), tmp_path / "published")
    (published / "pytorch_model.bin").rename(tmp_path / "tuned.pt")
    files = {"vocab.txt": "a\nb\n", "chat_template.jinja": "{{ messages }}", "generation_config.json": '{"top_k": 3}'}
    for name, text in files.items():
        (published / name).write_text(text)
    convert(tmp_path / "tuned.pt", tmp_path / "model", format="transformers", config=published)
    assert {name: (tmp_path / "model" / name).read_text() for name in files} == files
    (published / "vocab.txt").write_text("".join(f"{number}\n" for number in range(20)))
    assert "20 tokens" in refusal(tmp_path / "tuned.pt", tmp_path, "other", format="transformers", config=published)


def test_an_untied_bert_has_its_bias_under_both_names(tmp_path):
    source = save_whole(model := trained("BertForMaskedLM"), tmp_path / "run")
    convert(source, tmp_path / "model", format="transformers", config={"tie_word_embeddings": False})
    assert_same_model(tmp_path / "model", model)


def test_a_t5_whose_head_training_untied_is_refused(tmp_path):
    source = save_whole(trained("T5ForConditionalGeneration"), tmp_path / "run")
    support.edit(source / "pytorch_model.bin", lambda saved: saved["lm_head.weight"].neg_())
    assert "scaling" in refusal(source, tmp_path, "model", format="transformers")


def test_an_untied_bart_as_transformers_4_saves_it(tmp_path):
    source = save_whole(model := trained("BartForConditionalGeneration"), tmp_path / "run")
    older = {"transformers_version": "4.57.0", "tie_word_embeddings": False}
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | older))
    convert(source, tmp_path / "model", format="transformers", exclude=["*.embed_tokens.*"])
    assert_same_model(tmp_path / "model", model)


def test_a_typed_token_reaches_generate(tmp_path):
    source = save_whole(trained("LlamaForCausalLM"), tmp_path / "run")
    (source / "generation_config.json").write_text('{"eos_token_id": 2}')
    convert(source, tmp_path / "model", format="transformers", config=["eos_token_id=[2,3]"])
    assert opened(tmp_path / "model").generation_config.eos_token_id == [2, 3]
