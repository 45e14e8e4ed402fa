"""OPT from metaseq's form to that of transformers."""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.models import carried_files, config_files
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models.config import MOST_LAYERS, Config, GivenConfig, unsupported
from compat.checkpoint.models.export import (
    HEAD,
    Export,
    Shapes,
    layer_norm,
    require_shapes,
    require_tensors,
    rows_of,
    tie_head,
    translated,
    within,
)
from compat.checkpoint.models.tokenizers import gpt2_files
from compat.checkpoint.models.tokenizers.tokenizer_json import settings_file
from compat.checkpoint.options import option
from compat.checkpoint.transforms import naming

_MODEL = "an OPT"
_EMBEDDING = "model.decoder.embed_tokens.weight"
_RENAMES = {
    r"decoder\.output_projection\.": "lm_head.",
    r"decoder\.layer_norm\.": "model.decoder.final_layer_norm.",
    r"decoder\.(project_in|project_out)_dim\.": r"model.decoder.\1.",
    r"decoder\.": "model.decoder.",
}
_TOKENIZER_FILES = {"vocab.json": "gpt2-vocab.json", "merges.txt": "gpt2-merges.txt"}


def to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    settings, config = fairseq.settings_of(checkpoint), Config(given, checkpoint.findings)
    _refuse_settings(checkpoint, settings, config)
    _derive(config, checkpoint, settings)
    checkpoint = fairseq.in_todays_form(checkpoint)
    has_head = "decoder.output_projection.weight" in checkpoint.weights
    needs_head = has_head or not settings.get("share_decoder_input_output_embed", True)
    require_shapes(checkpoint, _shapes(config, needs_head), _MODEL, _new_name)
    checkpoint = tie_head(naming.renamed(checkpoint, _new_name), config, _EMBEDDING)
    files = _tokenizer(checkpoint, config) | carried_files.for_translated(checkpoint, config, config["vocab_size"])
    return translated(checkpoint, config, files, ("dropout", "attention_dropout", "layerdrop", "self_attn_doc_sep"))


def _new_name(name: str) -> str:
    return naming.new_name(name, _RENAMES)


def _refuse_settings(checkpoint: Checkpoint, settings: fairseq.Settings, config: Config) -> None:
    fairseq.refuse_settings(settings, ["layernorm_embedding", "moe_freq"])
    fairseq.require_stated_modules(checkpoint, settings)
    if not settings:
        checkpoint.findings.assume("The files have no cfg, so the embedding is not scaled, as in every published OPT.")
    elif not settings.get("no_scale_embedding"):
        raise unsupported("no_scale_embedding", False, "transformers' OPT")
    if settings.get("self_attn_doc_sep", -1) != -1 and not config.is_given("self_attn_doc_sep"):
        raise UnsupportedError(
            f"has self_attn_doc_sep={str(settings['self_attn_doc_sep'])[:80]}, which transformers cannot express",
            advice="It stops attention at that token, between documents. If each of your inputs is one document, pass "
            f"{option('config', {'self_attn_doc_sep': None})}.",
        )
    if settings.get("decoder_input_dim") != settings.get("decoder_output_dim"):
        raise unsupported(
            "decoder_output_dim", f"{settings.get('decoder_output_dim')}, unlike its input", "transformers"
        )


def _derive(config: Config, checkpoint: Checkpoint, settings: fairseq.Settings) -> None:
    embedding, positions = "decoder.embed_tokens.weight", "decoder.embed_positions.weight"
    fc1 = "decoder.layers.0.fc1.weight"
    require_tensors(checkpoint, [embedding, positions, fc1], _MODEL)
    has_final_norm = "decoder.layer_norm.weight" in checkpoint.weights
    # Without settings, only a final norm shows where the others are.
    is_norm_first = bool(settings.get("decoder_normalize_before", True)) if settings else (has_final_norm or None)
    config.require("num_attention_heads", settings.get("decoder_attention_heads"), "decoder_attention_heads")
    config.require("do_layer_norm_before", is_norm_first, "decoder_normalize_before")
    fairseq.derive_activation(config, settings)
    if config.derived["activation_function"] == "gelu":
        config.assume("activation_function", "gelu", "the exact one; metaseq's fused kernel computes gelu_new")
    config.derive(
        model_type="opt",
        architectures=["OPTForCausalLM"],
        vocab_size=rows_of(checkpoint, embedding),
        hidden_size=settings.get("decoder_embed_dim", rows_of(checkpoint, fc1, 1)),
        word_embed_proj_dim=rows_of(checkpoint, embedding, 1),
        ffn_dim=settings.get("decoder_ffn_embed_dim", rows_of(checkpoint, fc1)),
        num_hidden_layers=fairseq.layer_count(checkpoint, settings, "decoder"),
        max_position_embeddings=(rows_of(checkpoint, positions) or 0) - 2,  # both sides start at row 2
        enable_bias=not settings.get("disable_bias"),
        layer_norm_elementwise_affine=not settings.get("disable_affine_ln"),
        _remove_final_layer_norm=bool(settings.get("no_decoder_final_norm")),
        pad_token_id=1,
        bos_token_id=2,
        eos_token_id=2,
    )
    fairseq.derive_dropout(config, settings, "dropout", "attention_dropout")
    config.require_whole_heads("hidden_size", "num_attention_heads")


def _shapes(config: Config, has_head: bool) -> Shapes:
    """The tensors of the whole model, under the names of transformers."""
    width, inner, vocabulary = map(config.size, ("hidden_size", "word_embed_proj_dim", "vocab_size"))

    def norm(name: str) -> Shapes:
        return layer_norm(name, width) if config["layer_norm_elementwise_affine"] else {}

    layer = fairseq.attention("self_attn", width, config["enable_bias"]) | norm("self_attn_layer_norm")
    layer |= fairseq.feed_forward(width, config.size("ffn_dim"), config["enable_bias"]) | norm("final_layer_norm")
    shapes: Shapes = {"embed_tokens.weight": (vocabulary, inner)}
    shapes["embed_positions.weight"] = (config.size("max_position_embeddings") + 2, width)
    if inner != width:
        shapes |= {"project_in.weight": (width, inner), "project_out.weight": (inner, width)}
    if config["do_layer_norm_before"] and not config["_remove_final_layer_norm"]:
        shapes |= norm("final_layer_norm")
    for number in range(config.size("num_hidden_layers", MOST_LAYERS)):
        shapes |= within(f"layers.{number}", layer)
    return within("model.decoder", shapes) | ({HEAD: (vocabulary, inner)} if has_head else {})


def _tokenizer(checkpoint: Checkpoint, config: Config) -> dict[str, bytes]:
    """The tokenizer's files. metaseq's two only need other names, and settings that go with them."""
    side_files = checkpoint.origin.side_files
    has_metaseqs_files = side_files.keys() >= set(_TOKENIZER_FILES.values())
    if carried_files.has_tokenizer_beside_the_weights(checkpoint) or (
        carried_files.has_tokenizer_of_transformers(checkpoint) and not has_metaseqs_files
    ):
        return carried_files.tokenizer(checkpoint, config, config["vocab_size"])
    paths = {name: side_files.get(in_metaseq) or side_files.get(name) for name, in_metaseq in _TOKENIZER_FILES.items()}
    vocabulary, merges = paths["vocab.json"], paths["merges.txt"]
    if vocabulary is None or merges is None:
        checkpoint.findings.notice(
            f"The output has no tokenizer. For one, put {' and '.join(_TOKENIZER_FILES.values())} beside the weights: "
            "they are in metaseq's projects/OPT/assets."
        )
        return {}
    ids, _ = gpt2_files.read(vocabulary, merges)
    if (count := max(ids.values(), default=-1) + 1) > config["vocab_size"]:
        raise carried_files.wrong_size(vocabulary, count, config["vocab_size"])
    if (ids.get("<pad>"), ids.get("</s>")) != (1, 2):  # GPT-2's own file has the same tokens under other ids
        raise gpt2_files.not_its_own(vocabulary)
    files = config_files.copied(checkpoint.origin, paths)
    files["merges.txt"] = re.sub(rb"(?m)^ *\r?\n", b"", files["merges.txt"])  # transformers refuses a blank line
    names = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    usage = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "add_prefix_space": False}
    return files | settings_file(config["max_position_embeddings"], **names, **usage)
