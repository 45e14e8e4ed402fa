"""OPT as it was published in 2022: flat parameters without metadata. Their order follows from metaseq's `cfg`."""

import math
from dataclasses import dataclass
from typing import Any

from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, UnsupportedError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import shard_size
from compat.checkpoint.models.config import MOST_LAYERS
from compat.checkpoint.models.export import Shapes
from compat.checkpoint.models.family import FlatPart
from compat.checkpoint.options import option

_EMBEDDING, _PROJECTION = "decoder.embed_tokens.weight", "decoder.output_projection.weight"
_SIZES = ("decoder_layers", "decoder_embed_dim", "decoder_ffn_embed_dim")
# Each of these adds parameters, in metaseq or in fairseq.
_OTHER_LAYOUTS = (
    *("alibi", "scale_attn", "scale_heads", "scale_fc", "scale_resids", "use_stable_embedding", "layernorm_embedding"),
    *("adaptive_input", "adaptive_softmax_cutoff", "character_embeddings", "base_layers", "moe_freq"),
    "decoder_learned_sinusoidal",
)


def model_of_flat(part: FlatPart) -> PlainModel | None:
    """The model of one part. None unless the settings are those of a metaseq language model."""
    settings = part.settings
    has_sizes = all(type(settings.get(key)) is int and settings[key] > 0 for key in _SIZES)
    if not str(_architecture(settings)).startswith("transformer_lm") or not has_sizes:
        return None
    _refuse_other_layouts(settings)
    decoder = _Decoder(settings, len(part.parts), _is_fused(part))
    wrapped = _wrapped_layers(part, decoder)
    if not wrapped:
        _require_stated_part_count(part)
    shapes = decoder.shapes(_vocabulary(part, decoder, wrapped))
    is_tied = bool(settings.get("share_decoder_input_output_embed"))
    parameters = {
        name: ModelParameter(shape, True, _EMBEDDING if is_tied and name == _PROJECTION else name)
        for name, shape in shapes.items()
    }
    form = "fused" if decoder.is_fused else "separate"
    description = f"metaseq's decoder with the sizes in cfg, {form} K, V and Q, and the vocabulary as what remains"
    return PlainModel(parameters, {}, list(parameters), description=description)


def _architecture(settings: dict[Any, Any]) -> Any:
    return settings.get("_name") or settings.get("arch")


def contradiction(settings: dict[Any, Any], model: PlainModel) -> str | None:
    """Why the user's model cannot be the one of these settings. None if nothing shows that."""
    has_q = any(name.endswith("q_proj.weight") for name in model.parameters)
    matrices = {shape for shape in model.shapes.values() if len(shape) == 2}
    has_fused = any((3 * columns, width) in matrices for width, columns in matrices)  # beside its output projection
    if _states_fused_attention(settings) and (has_q or not has_fused):
        return "says in its cfg that K, V and Q are fused, and the model that was given has them apart"
    return None


def _states_fused_attention(settings: dict[Any, Any]) -> bool:
    return _architecture(settings) == "transformer_lm_megatron"


def _refuse_other_layouts(settings: dict[Any, Any]) -> None:
    changed = [key for key in _OTHER_LAYOUTS if settings.get(key)]
    if "glu" in str(settings.get("activation_fn")):
        changed.append("activation_fn")
    if settings.get("fsdp_checkpoint_wrap_layer_frequency") not in (None, 1):
        changed.append("fsdp_checkpoint_wrap_layer_frequency")
    if settings["decoder_layers"] > MOST_LAYERS:
        changed.append("decoder_layers")
    if changed:
        cause = f"is flat and has no metadata, and with {changed[0]}={settings[changed[0]]} its layout is not known"
        raise UnsupportedError(cause, advice=_ask_for_the_model())


def _is_fused(part: FlatPart) -> bool:
    """Whether K, V and Q are one tensor. In a single part, that has the same length as three."""
    recorded = set(map(names.leaf, part.modules))
    if recorded & {"qkv_proj", "q_proj"}:
        return "qkv_proj" in recorded
    if _states_fused_attention(part.settings) or len(part.parts) > 1:
        return True
    if "arch" in part.settings and _architecture(part.settings) == "transformer_lm_gpt":
        # The settings of the unfused model are a dataclass, which has no `arch`. From 2023 this name is fused too.
        raise AmbiguousError(
            "is flat, and its cfg does not say whether K, V and Q are fused", advice=_ask_for_the_model()
        )
    return False


@dataclass(frozen=True)
class _Decoder:
    """The parameters of one part, in the order in which metaseq defines them."""

    settings: dict[Any, Any]
    parts: int
    is_fused: bool

    def shapes(self, vocabulary: int) -> Shapes:
        """`vocabulary` is the number of the embedding's rows in one part."""
        settings, width = self.settings, self.settings["decoder_embed_dim"]
        inner, outer = (self._size(key) or width for key in ("decoder_input_dim", "decoder_output_dim"))
        shapes: Shapes = {"embed_tokens.weight": (vocabulary, inner)}
        if inner != width:
            shapes["project_in_dim.weight"] = (width, inner)
        if settings.get("decoder_learned_pos") and not settings.get("no_token_positional_embeddings"):
            shapes["embed_positions.weight"] = (self._positions() + 2, width)
        for number in range(settings["decoder_layers"]):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in self.layer().items()}
        if settings.get("decoder_normalize_before", True) and not settings.get("no_decoder_final_norm"):
            shapes |= self._norm("layer_norm")
        if outer != width:
            shapes["project_out_dim.weight"] = (outer, width)
        is_tied = settings.get("share_decoder_input_output_embed")
        shapes["output_projection.weight"] = (vocabulary, inner) if is_tied else (vocabulary * self.parts, outer)
        return {f"decoder.{name}": shape for name, shape in shapes.items()}

    def layer(self) -> Shapes:
        width = self.settings["decoder_embed_dim"]
        head_rows, hidden = width // self.parts, self.settings["decoder_ffn_embed_dim"] // self.parts
        shapes: Shapes = {}
        projections = {"qkv": 3 * head_rows} if self.is_fused else dict.fromkeys("kvq", head_rows)
        for name, rows in projections.items():
            shapes |= self._linear(f"self_attn.{name}_proj", rows, width)
        shapes |= self._linear("self_attn.out_proj", width, head_rows) | self._norm("self_attn_layer_norm")
        shapes |= self._linear("fc1", hidden, width) | self._linear("fc2", width, hidden)
        return shapes | self._norm("final_layer_norm")

    def _linear(self, name: str, rows: int, columns: int) -> Shapes:
        bias: Shapes = {} if self.settings.get("disable_bias") else {f"{name}.bias": (rows,)}
        return {f"{name}.weight": (rows, columns), **bias}

    def _norm(self, name: str) -> Shapes:
        leaves = () if self.settings.get("disable_affine_ln") else ("weight", "bias")
        return {f"{name}.{leaf}": (self.settings["decoder_embed_dim"],) for leaf in leaves}

    def _size(self, key: str) -> int | None:
        size = self.settings.get(key)
        return size if type(size) is int and size > 0 else None

    def _positions(self) -> int:
        positions = self._size("max_target_positions") or self._size("tokens_per_sample")
        if positions is None:
            raise UnsupportedError("is flat, and its cfg lacks max_target_positions", advice=_ask_for_the_model())
        return positions


def _length(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _wrapped_layers(part: FlatPart, decoder: _Decoder) -> list[str]:
    """The layers that have a flat parameter of their own. Its length shows the number of parts."""
    lengths = {names.parent(key): length for key, length in part.lengths.items() if names.parent(key)}
    layers = [f"decoder.layers.{number}" for number in range(decoder.settings["decoder_layers"])]
    if lengths and lengths.keys() != set(layers):
        raise _misfit(f"its wrappers are not the {len(layers)} layers")

    def fits(parts: int) -> bool:
        length = _length(_Decoder(decoder.settings, parts, decoder.is_fused).layer())
        is_divisible = decoder.settings["decoder_embed_dim"] % parts == 0
        return is_divisible and set(lengths.values()) == {shard_size(length, part.ranks)}

    if lengths and not fits(decoder.parts):
        count = next(filter(fits, range(1, min(decoder.settings["decoder_embed_dim"], 4096) + 1)), None)
        raise _misfit("a layer has another length") if count is None else part.parts.incomplete(count)
    return list(lengths)


def _require_stated_part_count(part: FlatPart) -> None:
    """Compare the files with the stated number. In one flat parameter, a missing part would pass for fewer tokens."""
    count = part.settings.get("model_parallel_size")
    if type(count) is not int or count < 1:
        raise UnsupportedError("is flat, and its cfg lacks model_parallel_size", advice=_ask_for_the_model())
    if count != len(part.parts):
        raise part.parts.incomplete(count)


def _vocabulary(part: FlatPart, decoder: _Decoder, wrapped: list[str]) -> int:
    """The rows of one part's embedding, which `cfg` lacks: they are what remains of the outer flat parameter."""
    saved = next((length for key, length in part.lengths.items() if not names.parent(key)), 0)
    is_tied = decoder.settings.get("share_decoder_input_output_embed")

    def length(rows: int) -> int:
        shapes = decoder.shapes(rows)
        tied = math.prod(shapes[_PROJECTION]) if is_tied else 0
        return _length(shapes) - tied - len(wrapped) * _length(decoder.layer())

    step = length(1) - length(0)
    most = (saved * part.ranks - length(0)) // step
    if most < 1 or shard_size(length(most), part.ranks) != saved or shard_size(length(most - 1), part.ranks) == saved:
        raise _misfit("no one vocabulary gives the length of the outer flat parameter")
    return most


def _misfit(problem: str) -> CheckpointError:
    return MismatchError(f"is flat, and does not fit its own cfg: {problem}", advice=_ask_for_the_model())


def _ask_for_the_model() -> str:
    return f"Pass {option('model')} for the whole model, with its parameters in metaseq's order."
