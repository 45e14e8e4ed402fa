"""fairseq's translation models with norms after each block and sinusoidal positions, as for WMT and IWSLT."""

import math

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import require_shapes, rows_of, with_new_tensors
from compat.checkpoint.models.fairseq import transformer
from compat.checkpoint.models.fairseq.transformer import EMBEDDING, PROJECTION, SIDES, SOURCE_EMBEDDING
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.options import option
from compat.checkpoint.tensors.dtypes import FLOAT32
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.transforms import naming, ties
from compat.checkpoint.transforms.casting import Rounded

_PADDING = 1  # the token, and the row of the positions that it gets
_MOST_POSITIONS = 2**21


class Sinusoids(LazyTensor):
    """fairseq's table of positions. Row p has sin(p * f) for each frequency f, and then the cosines."""

    __slots__ = ()

    def fill(self, start: int, out: np.ndarray) -> None:
        rows, columns = np.divmod(np.arange(start, start + out.size), self.shape[1])
        half = self.shape[1] // 2
        # The angles are rounded as fairseq's are. The rest is in float64, so that every machine gets the same bits.
        exponents = (columns % half).astype(np.float32) * np.float32(-math.log(10000) / max(half - 1, 1))
        angles = (rows.astype(np.float32) * np.exp(exponents, dtype=np.float64).astype(np.float32)).astype(np.float64)
        values = np.where(columns < half, np.sin(angles), np.cos(angles))
        values[(rows == _PADDING) | (columns >= 2 * half)] = 0
        out[:] = values.astype(np.float32).view(out.dtype)


def _translate(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    transformer.derive_both_sides(config, checkpoint, settings)
    if settings.get("share_all_embeddings"):
        checkpoint = ties.with_alias(checkpoint, SOURCE_EMBEDDING, EMBEDDING)
    if settings.get("share_all_embeddings") or settings.get("share_decoder_input_output_embed"):
        checkpoint = ties.with_alias(checkpoint, PROJECTION, EMBEDDING)
    config.derive(
        model_type="fsmt",
        architectures=["FSMTForConditionalGeneration"],
        langs=[str(settings.get(f"{side}_lang") or side) for side in ("source", "target")],
        src_vocab_size=rows_of(checkpoint, SOURCE_EMBEDDING) or config["vocab_size"],
        tgt_vocab_size=config["vocab_size"],
    )
    width, shapes = config.size("d_model"), transformer.both_sides(config, {})
    shapes[SOURCE_EMBEDDING] = (config.size("src_vocab_size"), width)
    shapes[EMBEDDING] = shapes[PROJECTION] = (config.size("tgt_vocab_size"), width)
    require_shapes(checkpoint, shapes, "a model of type fsmt")
    dtype = checkpoint.weights[EMBEDDING].dtype
    checkpoint = naming.renamed(_with_ties_stated(checkpoint, config), lambda name: f"model.{name}")
    table: LazyTensor = Sinusoids(FLOAT32, (config.size("max_position_embeddings", _MOST_POSITIONS) + 2, width))
    if dtype != FLOAT32:
        table = Rounded(table, dtype)
    tables = {f"model.{side}.embed_positions.weight": table for side in SIDES}
    return with_new_tensors(checkpoint, tables, "the sinusoids that fairseq computes, and transformers loads")


def _with_ties_stated(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Tie all three matrices or none, as the config must. 4.57 wants the tie under the encoder's name."""
    are_one = ties.are_equal(checkpoint, (SOURCE_EMBEDDING, EMBEDDING, PROJECTION))
    config.derive(tie_word_embeddings=are_one)
    if config["tie_word_embeddings"] and not are_one:
        advice = f"Pass {option('config', {'tie_word_embeddings': False})}."
        raise MismatchError("has embeddings that differ, and its config ties them", advice=advice)
    if config["tie_word_embeddings"]:
        return ties.only_once(checkpoint, (EMBEDDING, PROJECTION))
    if not ties.are_equal(checkpoint, (EMBEDDING, PROJECTION)):
        checkpoint.findings.notice(
            "Run this model on transformers 5. 4.57 ties the decoder's embedding to its output, and so computes "
            "other logits."
        )
    return checkpoint


def _fits(checkpoint: Checkpoint) -> bool:
    has_norms_after = transformer.has_encoder(checkpoint) and not fairseq.is_norm_first(checkpoint, "decoder")
    return has_norms_after and not transformer.has_learned_positions(checkpoint)


FAMILY = transformer.family("fsmt", _fits, _translate)
