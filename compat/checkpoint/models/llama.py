"""Meta's Llama 1, 2 and 3, Code Llama and LLaMA2-Accessory: bare state dicts in `consolidated.NN.pth`."""

from typing import Any

from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.models.family import Family, parts_of_square, shape_of
from compat.checkpoint.models.split_rules import Shapes, SplitRules


def _embedding(shapes: Shapes) -> Rule | None:
    """Llama 3 splits the vocabulary, and its predecessors the width."""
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

FAMILY = Family(
    name="llama",
    recognise=lambda shapes: all(shape_of(shapes, s) for s in ("attention.wq.weight", "attention.wo.weight")),
    part_count=lambda shapes: parts_of_square(shape_of(shapes, "attention.wo.weight")),
    split_rules=SplitRules("llama", _RULES),
    next_step="The output keeps Meta's names, so it is not a transformers model. To get one, convert with "
    "--keep-layout to consolidated.00.pth, copy params.json and the tokenizer beside it, and run transformers' "
    "convert_llama_weights_to_hf.py with --num_shards 1.",
)
