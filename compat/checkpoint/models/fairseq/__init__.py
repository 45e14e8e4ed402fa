"""fairseq's transformers: M2M-100 and NLLB, dense or with experts, mBART and XGLM. They are split as OPT is."""

from dataclasses import replace

from compat.checkpoint.models import opt
from compat.checkpoint.models.fairseq import translation
from compat.checkpoint.models.split_rules import Shapes


def _recognise(shapes: Shapes) -> bool:
    """OPT is the decoder with learned positions."""
    has_encoder = any(name.startswith("encoder.layers.") for name in shapes)
    return opt.FAMILY.recognise(shapes) and (has_encoder or "decoder.embed_positions.weight" not in shapes)


FAMILY = replace(
    opt.FAMILY,
    name="fairseq",
    recognise=_recognise,
    to_transformers=translation.to_transformers,
    trained_by="fairseq",
)
