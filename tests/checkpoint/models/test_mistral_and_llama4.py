"""Mistral and Llama 4, in the forms that their fixtures do not have."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from compat.testing import run_ranks
from tests.checkpoint.models import support
from tests.checkpoint.models.support import logits_of, opened, read_json, to_transformers
from tests.checkpoint.support import refusal

TOKENS = torch.arange(40).remainder(23)[None]


def with_params(name, folder, **entries):
    source = support.case(name, folder)
    support.edit_json(source / "params.json", **entries)
    return source


@pytest.mark.parametrize(
    "entries", [{"moe": {"num_experts": 8}}, {"sliding_window": [4, None]}, {"yarn": {"factor": 2}}]
)
def test_a_mistral_that_transformers_would_run_differently_is_refused(entries, tmp_path):
    assert min(entries) in refusal(
        with_params("mistral", tmp_path, **entries), tmp_path, "model", format="transformers"
    )


def test_a_mistral_without_a_window(tmp_path):
    to_transformers(with_params("mistral", tmp_path, sliding_window=None))
    assert opened(tmp_path / "model").config.sliding_window is None


def saved_by_llama_4(folder, params, parts):
    """Build a model with Meta's code, save its parts, and return its logits."""

    def run(rank):
        from fairscale.nn.model_parallel.initialize import initialize_model_parallel
        from llama_models.llama4.args import ModelArgs
        from llama_models.llama4.datatypes import TransformerInput
        from llama_models.llama4.model import Transformer

        initialize_model_parallel(parts)
        torch.Tensor.cuda = lambda tensor: tensor  # Meta's code puts its cache on a GPU
        model = Transformer(ModelArgs(**params, max_batch_size=1, max_seq_len=TOKENS.shape[1]))
        weights = {}
        for name, tensor in model.state_dict().items():
            torch.manual_seed(len(weights) + (0 if "norm" in name or "router" in name else 1000 * rank))
            weights[name] = torch.randn(tensor.shape) * (0.2 if tensor.dim() > 1 else 1)
        torch.save(weights := as_published(weights), folder / f"consolidated.{rank:02}.pth")
        model.load_state_dict(weights)
        return model(TransformerInput(tokens=TOKENS, tokens_position=0)).logits.clone()

    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    return run_ranks(run, parts)[0]


def as_published(weights):
    """The published files have other names than the code that loads them."""
    renamed = {"attention_norm.weight": "attention.wqkv.layer_norm_weight"}
    sparse = {"ffn_norm.weight": "feed_forward.norm.weight", "feed_forward.router_DE": "feed_forward.router_DE"}
    for in_code, in_files in (("w1", "w_in_shared_FD"), ("w3", "w_swiglu_FD"), ("w2", "w_out_shared_DF")):
        sparse[f"feed_forward.shared_expert.{in_code}.weight"] = f"feed_forward.{in_files}.weight"
    dense = {
        "ffn_norm.weight": "feed_forward.mlp.layer_norm_weight",
        "feed_forward.w2.weight": "feed_forward.mlp.fc2_weight",
    }
    for start in {name.removesuffix("ffn_norm.weight") for name in weights if name.endswith("ffn_norm.weight")}:
        is_sparse = f"{start}feed_forward.router_DE" in weights
        for old, new in (renamed | (sparse if is_sparse else dense)).items():
            weights[start + new] = weights.pop(start + old)
        weights[f"{start}attention.wqkv.weight"] = torch.cat(
            [weights.pop(f"{start}attention.w{kind}.weight") for kind in "qkv"]
        )
        start += "feed_forward."
        if not is_sparse:
            weights[f"{start}mlp.fc1_weight"] = torch.cat(
                [weights.pop(f"{start}w{number}.weight") for number in (1, 3)]
            )
        for old, new in (("w1", "in_eD_F"), ("w3", "swiglu_eD_F"), ("w2", "out_eF_D")) if is_sparse else ():
            weights[f"{start}experts.moe_w_{new}"] = weights.pop(f"{start}experts.{old}").flatten(0, 1)
    return weights


@pytest.mark.parametrize(
    ("entries", "parts"),
    [
        ({"attention_chunk_size": 16, "nope_layer_interval": 2, "attn_temperature_tuning": True, "floor_scale": 8}, 2),
        ({"use_scaled_rope": True, "use_qk_norm": True}, 1),
    ],
)
def test_llama_4_with_dense_layers_has_the_logits_of_metas_code(entries, parts, tmp_path):
    params = {
        "dim": 32,
        "n_layers": 4,
        "n_heads": 4,
        "n_kv_heads": 2,
        "vocab_size": 24,
        "multiple_of": 8,
        "ffn_exp": 4.0,
        "ffn_dim_multiplier": 1.0,
    }
    params |= {"moe_args": {"num_experts": 16, "top_k": 1, "interleave_moe_layer_step": 2}, **entries}
    want = saved_by_llama_4(tmp_path / "parts", params, parts)
    to_transformers(tmp_path / "parts")
    support.assert_same_logits(logits_of(opened(tmp_path / "model"), TOKENS), want)
    assert verify(tmp_path / "parts", tmp_path / "model")


def test_a_merged_llama_4_gives_the_same_folder(tmp_path):
    source = support.case("llama4", tmp_path)
    convert(source, tmp_path / "merged.safetensors")
    convert(tmp_path / "merged.safetensors", tmp_path / "model", format="transformers", config=source)
    assert verify(source, tmp_path / "model").differences == []


@pytest.mark.slow
def test_the_published_tokenizer_of_llama_4(tmp_path):
    from llama_models.llama4 import tokenizer

    theirs = tokenizer.Tokenizer.get_instance()
    source = with_params("llama4", tmp_path, vocab_size=theirs.n_words)
    rows = torch.zeros(theirs.n_words // 2, read_json(source / "params.json")["dim"])
    for path in source.glob("*.pth"):
        support.edit(path, lambda saved: saved.update({"tok_embeddings.weight": rows, "output.weight": rows}))
    shutil.copy(Path(tokenizer.__file__).with_name("tokenizer.model"), source)
    to_transformers(source)
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    text = Path(tokenizer.__file__).read_text() + "Grüße, 世界! 🦙 I'LL pay 1234567 €.\r\n\n\t camelCaseHTTP"
    assert ours(text).input_ids == theirs.encode(text, bos=True, eos=False, allowed_special="all")
    assert ours.added_tokens_encoder == theirs.special_tokens


def test_metas_format_is_not_for_llama_4(tmp_path):
    assert "is a Llama 4" in refusal(support.case("llama4", tmp_path), tmp_path, "meta", format="meta")
