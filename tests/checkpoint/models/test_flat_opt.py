"""Flat OPT parts are cut as their `cfg` says, and never by a model that only has the right sizes."""

import argparse

import pytest
import torch

from tests.checkpoint.sources.test_tensor_parallel import OPT_DIMS, cut, model_of
from tests.checkpoint.support import assert_matches, converted, refusal, save_all

FUSED = {"qkv_proj": 24}
SETTINGS = {
    **{"_name": "transformer_lm_megatron", "decoder_layers": 1, "decoder_embed_dim": 8, "decoder_ffn_embed_dim": 8},
    **{"share_decoder_input_output_embed": True, "decoder_learned_pos": True, "max_target_positions": 3},
}


def decoder(attention, feed_forward=("fc1", "fc2")):
    layer = {f"self_attn.{name}": (rows, 8) for name, rows in {**attention, "out_proj": 8}.items()}
    layer |= {"self_attn_layer_norm": (8,), **dict.fromkeys(feed_forward, (8, 8)), "final_layer_norm": (8,)}
    shapes = {"embed_tokens.weight": (10, 8), "embed_positions.weight": (5, 8)}
    for name, shape in {**{f"layers.0.{name}": shape for name, shape in layer.items()}, "layer_norm": (8,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    model = model_of(
        {f"decoder.{name}": shape for name, shape in {**shapes, "output_projection.weight": (10, 8)}.items()}
    )
    model.decoder.output_projection.weight = model.decoder.embed_tokens.weight
    return model


def save_flat(folder, model, count, **settings):
    cfg = {"model": argparse.Namespace(**SETTINGS, model_parallel_size=count, **settings)}
    parts = [
        [cut(p, name, OPT_DIMS, part, count).flatten() for name, p in model.named_parameters()] for part in range(count)
    ]
    saved = [{"model": {"flat_param_0": torch.cat(part)}, "cfg": cfg, "optimizer_history": []} for part in parts]
    return save_all(folder, saved, "reshard-model_part-{}.pt" if count > 1 else "reshard.pt")


@pytest.mark.parametrize("count", [1, 2])
def test_cfg_gives_the_cuts_whatever_order_the_model_has(count, tmp_path):
    save_flat(tmp_path, model := decoder(FUSED), count)
    for options in ({}, {"model": decoder(FUSED)}, {"model": decoder(FUSED, ("fc2", "fc1"))}):
        assert_matches(converted(tmp_path, tmp_path, **options)[0], model)


@pytest.mark.parametrize("settings", [{}, {"fsdp_checkpoint_wrap_layer_frequency": 2}], ids=["known", "unknown"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "names", [("k_proj", "v_proj", "q_proj"), ("query", "key", "value"), ("wq", "wk", "wv")], ids=str
)
def test_a_model_that_has_k_v_and_q_apart_is_refused(names, count, settings, tmp_path):
    save_flat(tmp_path, decoder(FUSED), count, **settings)
    plan = {f"*.{name}.*": 0 for name in names}
    assert "cfg" in refusal(tmp_path, tmp_path, model=decoder(dict.fromkeys(names, 8)), tensor_parallel=plan)


def test_a_missing_part_does_not_pass_for_a_smaller_vocabulary(tmp_path):
    save_flat(tmp_path, decoder(FUSED), 2)[1].unlink()
    assert "part 1 is missing" in refusal(tmp_path, tmp_path)
