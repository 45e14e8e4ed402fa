"""Cut a model into new tensor-parallel parts: Meta's folders, and the source's own envelope."""

import json
import re

import pytest
import torch
import transformers

from compat.checkpoint import convert, verify
from tests.checkpoint import support as checkpoints
from tests.checkpoint.models import support
from tests.checkpoint.models.support import PARAMS, llama_weights, logits_of, opened, read_json, save_llama
from tests.checkpoint.sources.test_tensor_parallel import opt, save_opt
from tests.checkpoint.support import assert_same_bits, converted, refusal


def parts_in(folder):
    return [torch.load(path, weights_only=False) for path in sorted(folder.glob("*.pt*"))]


def save_transformers_llama(folder, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "vocab_size": 264}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "rope_theta": 5e5}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("embedding_dim", [0, 1])
@pytest.mark.parametrize(("before", "after"), [(8, 2), (2, 4), (4, 1), (2, None)])
def test_from_parts(before, after, embedding_dim, tmp_path):
    params = PARAMS | {"n_heads": 8, "n_kv_heads": 8}
    weights = llama_weights(params)
    source = save_llama(tmp_path / "parts", weights, params, before, embedding_dim)
    report = convert(source, tmp_path / "new", format="meta", parts=after)
    parts = parts_in(tmp_path / "new")
    assert len(parts) == (after or before) and not report.assumed
    for number, part in enumerate(parts):
        assert_same_bits(part, support.llama_part(weights, number, len(parts), embedding_dim))
    assert read_json(tmp_path / "new/params.json") == params
    assert verify(source, tmp_path / "new").differences == []


def test_more_parts_than_key_and_value_heads(tmp_path):
    weights = llama_weights()
    source = save_llama(tmp_path / "one", weights, count=1)
    convert(source, tmp_path / "four", format="meta", parts=4)
    assert read_json(tmp_path / "four/params.json")["n_kv_heads"] == 4 and verify(source, tmp_path / "four")
    support.assert_same_logits(support.logits_of_metas_code(tmp_path / "four"), support.logits_of_metas_code(source))
    convert(tmp_path / "four", tmp_path / "back", format="meta", parts=1)
    assert_same_bits(parts_in(tmp_path / "back")[0], weights)
    assert read_json(tmp_path / "back/params.json") == PARAMS


@pytest.mark.parametrize("count", [3, 8])
def test_no_head_is_cut(count, tmp_path):
    message = refusal(save_llama(tmp_path / "parts", llama_weights()), tmp_path, "new", format="meta", parts=count)
    assert "inside a head" in message and "1, 2, 4" in message


@pytest.mark.parametrize("is_tied", [False, True])
def test_from_transformers_and_back(is_tied, tmp_path):
    source = save_transformers_llama(tmp_path / "tuned", tie_word_embeddings=is_tied)
    report = convert(source, tmp_path / "meta", format="meta", parts=2)
    assert "split on dim 0" in report.assumed[0] and verify(source, tmp_path / "meta")
    support.assert_same_logits(support.logits_of_metas_code(tmp_path / "meta"), logits_of(opened(source)))
    convert(tmp_path / "meta", tmp_path / "back", format="transformers")
    assert_same_bits(support.weights_in(tmp_path / "back"), support.weights_in(source))


def test_the_embedding_is_split_as_its_generation_has_it(tmp_path):
    source = save_transformers_llama(tmp_path / "tuned", rope_theta=1e4)
    [assumed] = convert(source, tmp_path / "old", format="meta", parts=2).assumed
    assert "split on dim 1" in assumed
    assert parts_in(tmp_path / "old")[0]["tok_embeddings.weight"].shape == (264, 16)
    plan = json.loads(re.search("{.*}", assumed)[0])
    assert not convert(source, tmp_path / "new", format="meta", parts=2, tensor_parallel=plan).assumed
    assert parts_in(tmp_path / "new")[0]["tok_embeddings.weight"].shape == (132, 32)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"head_dim": 4},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_what_metas_code_cannot_express(settings, tmp_path):
    source = save_transformers_llama(tmp_path / "tuned", **settings)
    assert next(iter(settings)) in refusal(source, tmp_path, "meta", format="meta")


def test_overwriting_leaves_no_old_part(tmp_path):
    source = support.case("llama3.1", tmp_path)
    convert(source, tmp_path / "new", format="meta", parts=4)
    (tmp_path / "new/LICENSE").write_text("terms")
    convert(source, tmp_path / "new", format="meta", parts=1, overwrite=True)
    names = {path.name for path in (tmp_path / "new").iterdir()}
    assert names == {"LICENSE", "consolidated.00.pth", "params.json", "tokenizer.model"}


@pytest.mark.parametrize("count", [1, 2])
def test_flat_opt_in_its_own_envelope(count, tmp_path):
    source = support.CASES / "opt-flat-2-parts/input"
    convert(source, tmp_path / "new", keep_layout=True, parts=count)
    names = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert names == [f"reshard-model_part-{number}.pt" for number in range(count)]
    whole, name = converted(source, tmp_path)[0]["model"], "decoder.layers.0.self_attn.qkv_proj.weight"
    for number, part in enumerate(parts_in(tmp_path / "new")):
        assert torch.equal(
            part["model"][name], torch.cat([block.chunk(count)[number] for block in whole[name].chunk(3)])
        )
    assert_same_bits(converted(tmp_path / "new", tmp_path)[0]["model"], whole)
    assert verify(source, tmp_path / "new").differences == []
    convert(source, tmp_path / "new", keep_layout=True, parts=2, overwrite=True)
    assert len(parts_in(tmp_path / "new")) == 2


def test_no_head_of_opt_is_cut(tmp_path):
    assert "inside a head" in refusal(
        support.CASES / "opt-flat-2-parts/input", tmp_path, "new", keep_layout=True, parts=3
    )


def test_optimizer_state_is_cut_with_its_parameters(tmp_path):
    model, optimizer = checkpoints.trained(opt())
    save_opt(tmp_path / "run", model, optimizer, ranks=2)
    convert(tmp_path / "run", tmp_path / "new", keep_layout=True, parts=2)
    assert verify(tmp_path / "run", tmp_path / "new").differences == []
    checkpoints.assert_matches(converted(tmp_path / "new", tmp_path, model=(model, optimizer))[0], model, optimizer)


def test_any_plan(tmp_path):
    weights = {"up.weight": torch.randn(12, 5), "down.weight": torch.randn(5, 12), "scale": torch.randn(5)}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"up.*": {"dim": 0, "blocks": 2}, "down.*": 1, "scale": "replicated"}))
    torch.save({"model": weights, "step": 7}, tmp_path / "whole.pt")
    assert "A plan to start from" in refusal(tmp_path / "whole.pt", tmp_path, "new", keep_layout=True, parts=3)
    assert "does not divide" in refusal(
        tmp_path / "whole.pt", tmp_path, "new", keep_layout=True, parts=4, tensor_parallel=plan
    )
    report = convert(tmp_path / "whole.pt", tmp_path / "new", keep_layout=True, parts=3, tensor_parallel=plan)
    last = parts_in(tmp_path / "new")[2]
    assert torch.equal(last["model"]["up.weight"], weights["up.weight"][[4, 5, 10, 11]]) and last["step"] == 7
    assert "attention heads" in report.assumed[0]
    assert verify(tmp_path / "whole.pt", tmp_path / "new", tensor_parallel=plan).differences == []


def test_verify_finds_the_plan_under_new_names(tmp_path):
    checkpoints.save_all(tmp_path / "run", [{"up.weight": torch.randn(4, 3)} for _ in range(2)], "mp_rank_{}.pt")
    options = {"tensor_parallel": {"up.*": 0}, "rename": {"up": "first"}}
    convert(tmp_path / "run", tmp_path / "new", keep_layout=True, parts=4, **options)
    assert verify(tmp_path / "run", tmp_path / "new", **options).differences == []


@pytest.mark.parametrize("options", [{"parts": 2}, {"parts": 0, "format": "meta"}, {"parts": 2, "format": "dcp"}])
def test_wrong_arguments(options, tmp_path):
    with pytest.raises(ValueError, match="parts"):
        convert(tmp_path / "absent", tmp_path / "new", **options)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_published_model_runs_on_metas_code(tmp_path):
    import huggingface_hub

    try:
        download = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["config.json", "model.safetensors"],
            local_dir=tmp_path / "published",
        )
    except Exception as error:  # each release of the client has its own classes for this
        pytest.skip(f"the model cannot be downloaded: {error}")
    source, tokens = tmp_path / download, torch.tensor([[1, 504, 3575, 282, 4649, 314, 7042, 30]])
    convert(source, tmp_path / "meta", format="meta", parts=3)
    support.assert_same_logits(
        support.logits_of_metas_code(tmp_path / "meta", tokens), logits_of(opened(source), tokens)
    )
    convert(tmp_path / "meta", tmp_path / "back", format="transformers")
    assert_same_bits(support.weights_in(tmp_path / "back"), support.weights_in(source))


def test_every_part_of_opt_has_the_projections_around_the_embedding(tmp_path):
    source, name = support.CASES / "opt-350m-form/input", "decoder.project_in_dim.weight"
    convert(source, tmp_path / "new", keep_layout=True, parts=2)
    assert all(
        torch.equal(part["model"][name], parts_in(source)[0]["model"][name]) for part in parts_in(tmp_path / "new")
    )
    assert verify(source, tmp_path / "new").differences == []


@pytest.mark.parametrize("entries", [{"multiple_of": 256}, {"vocab_size": 7}, {"rms_norm_eps": 0.5}, {"n_heads": 2}])
def test_an_entry_for_params_json_that_would_not_work(entries, tmp_path):
    source = save_transformers_llama(tmp_path / "tuned")
    assert next(iter(entries)) in refusal(source, tmp_path, "meta", format="meta", config=entries)


def test_the_advice_for_another_scaling_works(tmp_path):
    source = save_transformers_llama(tmp_path / "tuned", rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert "use_scaled_rope" in refusal(source, tmp_path, "meta", format="meta")
    convert(source, tmp_path / "meta", format="meta", config={"use_scaled_rope": True})
    assert read_json(tmp_path / "meta/params.json")["use_scaled_rope"] is True


def test_a_published_folder_has_its_weights_in_several_forms(tmp_path):
    source = save_transformers_llama(tmp_path / "hub")
    save_llama(source / "original", llama_weights(), count=1)
    torch.save({name: -tensor for name, tensor in support.weights_in(source).items()}, source / "pytorch_model.bin")
    assert "model.safetensors" in convert(source, tmp_path / "meta", format="meta").assumed[0]
    assert torch.equal(parts_in(tmp_path / "meta")[0]["output.weight"], support.weights_in(source)["lm_head.weight"])
    assert verify(source, tmp_path / "meta")
    (source / "original").rename(source / "run")
    assert "3 checkpoints" in refusal(source, tmp_path, "other", format="meta")


def test_verify_sees_a_changed_copy_in_a_later_part(tmp_path):
    source = save_llama(tmp_path / "parts", llama_weights(), count=1)
    convert(source, tmp_path / "new", format="meta", parts=2)
    support.edit(tmp_path / "new/consolidated.01.pth", lambda saved: saved["norm.weight"].mul_(1.0001))
    (difference,) = verify(source, tmp_path / "new").differences
    assert difference.startswith("consolidated.01.pth: model.norm.weight differs")
