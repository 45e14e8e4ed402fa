"""Write a Llama 3 of random weights in Meta's parts. A layer is 116 MiB.

python make_llama.py DIR --gib 4 --parts 8
"""

import argparse
import json
from pathlib import Path

import torch

WIDTH, HIDDEN, VOCABULARY = 2048, 8192, 32768
PARAMS = {"dim": WIDTH, "n_heads": 32, "n_kv_heads": 8, "vocab_size": VOCABULARY, "ffn_dim_multiplier": 1.5}
PARAMS |= {"multiple_of": 256, "norm_eps": 1e-5, "rope_theta": 5e5}


def shapes_of_a_part(layers, parts):
    rows = {"attention.wq": WIDTH, "attention.wk": WIDTH // 4, "attention.wv": WIDTH // 4}
    rows |= {"feed_forward.w1": HIDDEN, "feed_forward.w3": HIDDEN}
    layer = {name: (count // parts, WIDTH) for name, count in rows.items()}
    layer |= {"attention.wo": (WIDTH, WIDTH // parts), "feed_forward.w2": (WIDTH, HIDDEN // parts)}
    layer |= {"attention_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"tok_embeddings": (VOCABULARY // parts, WIDTH), "norm": (WIDTH,), "output": (VOCABULARY // parts, WIDTH)}
    return shapes | {f"layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}


def values(shape):
    """Norms are the same in every part."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return torch.randint(2**14, shape, dtype=torch.int16).view(torch.bfloat16)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--parts", type=int, default=8)
    arguments = parser.parse_args()
    layers = max(1, round(8 * arguments.gib))  # with the embeddings, 32 layers are just under 4 GiB
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for part in range(arguments.parts):
        weights = {f"{name}.weight": values(own) for name, own in shapes_of_a_part(layers, arguments.parts).items()}
        torch.save(weights, arguments.folder / f"consolidated.{part:02}.pth")
    (arguments.folder / "params.json").write_text(json.dumps(PARAMS | {"n_layers": layers}))


if __name__ == "__main__":
    main()
