"""Meta's Llama 1, 2 and 3, Code Llama and LLaMA2-Accessory: bare state dicts in `consolidated.NN.pth`."""

from compat.checkpoint.models.split_rules import REPLICATED, Plan, Shapes, Split, parts_of_square, shape_of


def _embedding(shapes: Shapes) -> Split | None:
    """Llama 3 splits the vocabulary, and its predecessors the width."""
    embedding, norm = shape_of(shapes, "tok_embeddings.weight"), shape_of(shapes, "attention_norm.weight")
    if embedding is None or norm is None or len(embedding) != 2:
        return None
    return Split(0 if embedding[1:] == norm else 1)


PLANS = [
    Plan(
        name="llama",
        recognise=lambda shapes: all(shape_of(shapes, s) for s in ("attention.wq.weight", "attention.wo.weight")),
        part_count=lambda shapes: parts_of_square(shape_of(shapes, "attention.wo.weight")),
        rules={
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
        },
        next_step="The output keeps Meta's names, so it is not a transformers model. To get one, convert with "
        "--keep-layout to consolidated.00.pth, copy params.json and the tokenizer beside it, and run transformers' "
        "convert_llama_weights_to_hf.py with --num_shards 1.",
    )
]
