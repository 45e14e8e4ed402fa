"""What NLLB's mixture of experts adds to M2M-100, in fairseq and in transformers."""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts.experts import gate_rows
from compat.checkpoint.models.config import Config, unsupported
from compat.checkpoint.models.export import Shapes, within
from compat.checkpoint.models.fairseq_settings import Settings, feed_forward
from compat.checkpoint.transforms import naming

_RENAMES = {
    r"moe_layer\.experts\.([0-9]+)\.": r"ffn.experts.expert_\1.",
    r"moe_layer\.gate\.wg\.": "ffn.router.classifier.",
    r"(fc[12])\.": r"ffn.\1.",
    r"encoder_attn": "cross_attention",
    r"final_layer_norm\.": "ff_layer_norm.",
}
_LAYER = re.compile(r"(encoder|decoder)\.layers\.([0-9]{1,9})\.")


def derive(config: Config, checkpoint: Checkpoint, settings: Settings) -> None:
    """Fill in the routing. Where the settings are silent, the values are fairseq's defaults."""
    gates, capacity = gate_rows(checkpoint.shapes), settings.get("moe_eval_capacity_token_fraction", 0.25)
    if type(capacity) not in (int, float):
        raise unsupported("moe_eval_capacity_token_fraction", capacity, "transformers")
    sparse = [(match[1], int(match[2])) for match in map(_LAYER.match, gates) if match]
    for side in ("encoder", "decoder"):
        shown = min((number + 1 for its_side, number in sparse if its_side == side), default=0)
        stated = [step for key in ("moe_freq", f"{side}_moe_freq") if type(step := settings.get(key)) is int]
        config.derive(**{f"{side}_sparse_step": max(stated, default=0) or shown})
    config.derive(
        num_experts=settings.get("moe_expert_count") or max(gates.values()),
        router_bias=False,
        router_dtype="float32",
        router_ignore_padding_tokens=not settings.get("use_moe_pad_mask"),
        second_expert_policy=settings.get("moe_second_expert_policy", "sampling"),
        normalize_router_prob_before_dropping=bool(settings.get("moe_normalize_gate_prob_before_dropping")),
        batch_prioritized_routing=bool(settings.get("moe_batch_prioritized_routing")),
        moe_eval_capacity_token_fraction=float(capacity),
    )
    config.require("moe_token_dropout", settings.get("moe_eom", 0.0) if settings else None, "moe_eom")
    checkpoint.findings.notice("transformers 5.27 routes this model's tokens to the wrong experts. Run it on 4.57.")


def shapes_in_layer(config: Config, side: str, number: int) -> Shapes | None:
    """The tensors that take the place of a layer's fc1 and fc2, under fairseq's names. None in a dense layer."""
    if not config[f"{side}_sparse_step"] or (number + 1) % config.size(f"{side}_sparse_step"):
        return None
    width, hidden = config.size("d_model"), config.size(f"{side}_ffn_dim")
    count = config.size("num_experts", 100_000)
    shapes: Shapes = {"gate.wg.weight": (count, width)}
    for expert in range(count):
        shapes |= within(f"experts.{expert}", feed_forward(width, hidden))
    return within("moe_layer", shapes)


def new_name(name: str) -> str:
    """A tensor's name as nllb-moe has it within a layer."""
    layer = _LAYER.match(name)
    return name if layer is None else layer[0] + naming.new_name(name[layer.end() :], _RENAMES)
