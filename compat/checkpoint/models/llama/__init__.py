"""Meta's Llama 1, 2 and 3, Code Llama and LLaMA2-Accessory: bare state dicts in `consolidated.NN.pth`.

This module says how the parts are split. For the way to transformers and back, start at `translation.py`. It takes the
config from `params.py` and `frequencies.py`, the tensors from `names.py`, and the tokenizer from `tokenizer.py`.
"""

import re
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.layouts.names import parent
from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.models.family import Family, parts_of_square, shape_of
from compat.checkpoint.models.llama import params, translation
from compat.checkpoint.models.split_rules import Shapes, SplitRules

_LAYER_MATRIX = re.compile(r"(attention\.w[qkvo]|feed_forward\.w[123])\.weight$")


def _embedding(shapes: Shapes) -> Rule | None:
    """The split of the embedding: Llama 3 splits the vocabulary, and its predecessors the width."""
    embedding, norm = shape_of(shapes, "tok_embeddings.weight"), shape_of(shapes, "attention_norm.weight")
    if embedding is None or norm is None or len(embedding) != 2:
        return None
    return Split(0 if embedding[1:] == norm else 1)


_RULES: dict[str, Any] = {
    "*tok_embeddings.weight": _embedding,
    "*attention.w[qkv].weight": Split(0),
    "*attention.w[qkv].bias": Split(0),
    "*feed_forward.w[13].weight": Split(0),
    "*feed_forward.w[13].bias": Split(0),
    "*attention.wo.weight": Split(1),
    "*feed_forward.w2.weight": Split(1),
    "*attention.wo.bias": REPLICATED,
    "*feed_forward.w2.bias": REPLICATED,
    "output.weight": Split(0),
    "llma.output.weight": Split(0),
    "*norm.weight": REPLICATED,
    "*rope.freqs": REPLICATED,
}


def _recognise(shapes: Shapes) -> bool:
    if shape_of(shapes, "attention.wq.weight") and shape_of(shapes, "attention.wo.weight"):
        return True
    # LLaMA2-Accessory can save only what it trained, such as the norms and the biases.
    has_only_vectors = all(len(shape) == 1 for name, shape in shapes.items() if "layers." in name)
    return has_only_vectors and bool(shape_of(shapes, "attention_norm.weight") and shape_of(shapes, "ffn_norm.weight"))


def _part_count(shapes: Shapes) -> int | None:
    norm, bias = shape_of(shapes, "attention_norm.weight"), shape_of(shapes, "attention.wq.bias")
    return parts_of_square(shape_of(shapes, "attention.wo.weight") or (norm and bias and (*norm, *bias)))


def _refuse_codes(checkpoint: Checkpoint) -> None:
    """Refuse Meta's quantised downloads, which keep a scale for each row and part in other files."""
    weights = checkpoint.weights
    codes = [name for name, tensor in weights.items() if tensor.dtype.itemsize == 1 and _LAYER_MATRIX.search(name)]
    scales = [name for name in weights if "scale" in name]
    if codes and not any(name.startswith(f"{parent(codes[0])}.") for name in scales):
        raise UnsupportedError(
            f"holds {weights[codes[0]].dtype} codes in {listing(codes, 2)}, which mean nothing without the scales "
            "in files such as fp8_scales_0.pt",
            advice="Convert the bf16 download of this model, such as Llama3.1-405B:bf16-mp8 or bf16-mp16.",
        )


FAMILY = Family(
    name="llama",
    recognise=_recognise,
    part_count=_part_count,
    stated_part_count=params.stated_part_count,
    to_transformers=translation.to_transformers,
    head_counts=translation.head_counts,
    rules_for_whole=translation.rules_for_whole,
    review=_refuse_codes,
    derived=("rope.freqs",),
    split_rules=SplitRules("llama", _RULES),
    trained_by="Meta",
)
