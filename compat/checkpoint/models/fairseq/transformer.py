"""What all of fairseq's transformers with a decoder have in common."""

from collections.abc import Callable
from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models import opt
from compat.checkpoint.models.config import MOST_LAYERS, Config, GivenConfig, unsupported
from compat.checkpoint.models.export import Export, Shapes, layer_norm, require_tensors, rows_of, translated, within
from compat.checkpoint.models.fairseq import tokenizer
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.models.family import Family
from compat.checkpoint.transforms import naming, ties

SIDES = ("encoder", "decoder")
EMBEDDING, PROJECTION = "decoder.embed_tokens.weight", "decoder.output_projection.weight"
SOURCE_EMBEDDING = "encoder.embed_tokens.weight"
_CONFIG_KEYS = (
    *("dropout", "attention_dropout", "activation_dropout", "classifier_dropout", "layerdrop"),
    *("hidden_size", "num_hidden_layers", "num_attention_heads"),  # the names that every model of transformers has
    *("router_z_loss_coef", "router_aux_loss_coef", "output_router_logits", "expert_capacity"),
)

Translate = Callable[[Checkpoint, Config, Settings], Checkpoint]


def family(name: str, fits: Callable[[Checkpoint], bool], translate: Translate) -> Family:
    """A family that is split as OPT is. `translate` gets the tensors under fairseq's names, and fills the config."""

    def to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
        settings, config = fairseq.settings_of(checkpoint), Config(given, checkpoint.findings)
        fairseq.refuse_settings(settings)
        require_tensors(checkpoint, [EMBEDDING], "a transformer of fairseq")
        checkpoint = fairseq.in_todays_form(checkpoint)
        _derive_what_all_have(config, checkpoint, settings)
        fairseq.require_stated_modules(checkpoint, settings)
        rows = tokenizer.Rows(rows_of(checkpoint, SOURCE_EMBEDDING) or config["vocab_size"], config["vocab_size"])
        checkpoint = translate(checkpoint, config, settings)
        return translated(checkpoint, config, tokenizer.files_for(checkpoint, config, rows), _CONFIG_KEYS)

    return replace(
        opt.FAMILY,
        name=name,
        recognise=lambda shapes: opt.is_split_as_opt(shapes) and not opt.FAMILY.recognise(shapes),
        fits=lambda checkpoint, given: fairseq.has_fairseqs_names(checkpoint) and fits(checkpoint),
        to_transformers=to_transformers,
        trained_by="fairseq",
    )


def _derive_what_all_have(config: Config, checkpoint: Checkpoint, settings: Settings) -> None:
    fairseq.derive_activation(config, settings)
    if config.derived["activation_function"] == "gelu" and "moe_freq" in settings:  # fairseq's moe and nllb branches
        config.assume("activation_function", "gelu", "the exact one; a fused kernel computes gelu_new")
    fairseq.derive_dropout(config, settings, "dropout", "attention_dropout", "activation_dropout")
    config.require(
        "scale_embedding", not settings.get("no_scale_embedding") if settings else None, "no_scale_embedding"
    )
    config.derive(
        vocab_size=rows_of(checkpoint, EMBEDDING),
        d_model=settings.get("decoder_embed_dim", rows_of(checkpoint, EMBEDDING, 1)),
    )
    config.derive(bos_token_id=0, pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)


def has_encoder(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("encoder.") for name in checkpoint.weights)


def has_learned_positions(checkpoint: Checkpoint) -> bool:
    return "decoder.embed_positions.weight" in checkpoint.weights


def derive_both_sides(config: Config, checkpoint: Checkpoint, settings: Settings) -> None:
    """Set the sizes of the encoder and the decoder, which have to be built alike."""
    config.derive(is_encoder_decoder=True, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    if len({fairseq.is_norm_first(checkpoint, side) for side in SIDES}) > 1:
        raise unsupported("encoder_normalize_before", "another value than decoder_normalize_before", "transformers")
    has_embedding_norm = "decoder.layernorm_embedding.weight" in checkpoint.weights
    if has_learned_positions(checkpoint) != has_embedding_norm:
        described = f"{has_learned_positions(checkpoint)} and layernorm_embedding={has_embedding_norm}"
        raise unsupported("decoder_learned_pos", described, "transformers")
    for side in SIDES:
        config.require(f"{side}_attention_heads", settings.get(f"{side}_attention_heads"), f"{side}_attention_heads")
        config.derive(**{f"{side}_layers": fairseq.layer_count(checkpoint, settings, side)})
        config.derive(**{f"{side}_ffn_dim": fairseq.hidden_size(checkpoint, settings, side)})
        config.require_whole_heads("d_model", f"{side}_attention_heads")
    if has_learned_positions(checkpoint):  # both libraries start at row 2
        config.derive(max_position_embeddings=(rows_of(checkpoint, "decoder.embed_positions.weight") or 0) - 2)
    else:
        fairseq.derive_positions(config, [settings.get(f"max_{side}_positions") for side in ("source", "target")], 1024)


def both_sides(
    config: Config, outer: Shapes, feed_forward: Callable[[str, int], Shapes | None] = lambda side, number: None
) -> Shapes:
    """The tensors of the encoder and the decoder, under fairseq's names and without the embeddings.

    Each side has `outer` beside its layers. `feed_forward` gives what a layer has in place of fc1 and fc2, if anything.
    """
    shapes: Shapes = {}
    width = config.size("d_model")
    for side in SIDES:
        layer = fairseq.attention_with_norm("self_attn", width) | layer_norm("final_layer_norm", width)
        if side == "decoder":
            layer |= fairseq.attention_with_norm("encoder_attn", width)
        dense = fairseq.feed_forward(width, config.size(f"{side}_ffn_dim"))
        shapes |= within(side, outer)
        for number in range(config.size(f"{side}_layers", MOST_LAYERS)):
            shapes |= within(f"{side}.layers.{number}", layer | (feed_forward(side, number) or dense))
    return shapes


def with_one_embedding(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    """Keep one matrix for the encoder's tokens, the decoder's and the output. A model with several is refused."""
    copies = [name for name in (SOURCE_EMBEDDING, PROJECTION) if name in checkpoint.weights]
    is_stated = settings.get("share_all_embeddings") or (
        SOURCE_EMBEDDING in copies and settings.get("share_decoder_input_output_embed")
    )
    if (len(copies) < 2 and not is_stated) or not ties.are_equal(checkpoint, [EMBEDDING, *copies]):
        raise unsupported("share_all_embeddings", "False, or embeddings that differ", "transformers")
    config.derive(tie_word_embeddings=True)
    if not config["tie_word_embeddings"]:
        raise unsupported("tie_word_embeddings", False, "this conversion")
    return ties.only_once(checkpoint, copies)


def with_shared_embedding_named(checkpoint: Checkpoint) -> Checkpoint:
    """The names of transformers, for a model that has only the decoder's embedding left."""
    rules = {r"decoder\.embed_tokens\.": "model.shared.", r"(encoder|decoder)\.": r"model.\1."}
    return naming.renamed(checkpoint, lambda name: naming.new_name(name, rules))
