"""Tiny models, and the tools that our outputs are meant for."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file

from compat.checkpoint import convert
from compat.testing import run_ranks
from tests.checkpoint.support import FIXTURES

CASES = FIXTURES / "architectures"  # each has the logits that its original code gave
TOKENS = torch.tensor([[1, 5, 9, 3, 7, 2, 11, 4]])
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 264, "multiple_of": 8}
PARAMS |= {"norm_eps": 1e-5, "rope_theta": 5e5}
_SPLIT_DIMS = {"norm": None, "wo": 1, "w2": 1, "": 0}


def case(name, folder):
    """A copy of a fixture's files, which a test may change."""
    return shutil.copytree(CASES / name / "input", folder / name)


def edit(path, change):
    """Call `change` on what a file holds, and save that again."""
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def with_settings(name, folder, section="model", **settings):
    """A copy of a fixture of fairseq, with other settings in each of its files."""

    def change(saved):
        held = saved["cfg"][section]
        (held if isinstance(held, dict) else vars(held)).update(settings)

    source = case(name, folder)
    for path in source.glob("*.pt"):
        edit(path, change)
    return source


def to_transformers(source, **options):
    """Convert to the folder `model` beside the source. Returns the config and the report."""
    report = convert(source, source.parent / "model", format="transformers", overwrite=True, **options)
    return read_json(source.parent / "model/config.json"), report


def published(name, folder, **entries):
    """A fixture's folder for transformers, as a user would give it to `config`, with other entries in its config."""
    output = folder / f"published-{name}"
    convert(CASES / name / "input", output, format="transformers")
    edit_json(output / "config.json", **entries)
    return output


def edit_json(path, **entries):
    path.write_text(json.dumps(read_json(path) | entries))


def read_json(path):
    return json.loads(path.read_text())


def weights_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def opened(folder, kind=None):
    """The model that `from_pretrained` makes of a folder, with no missing or unexpected key."""
    kind = kind or getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    model, loading_info = kind.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, attn_implementation="eager"
    )
    assert not any(loading_info.values()), loading_info
    return model.eval()


@torch.no_grad()
def logits_of(model, tokens=TOKENS, decoder_tokens=None):
    more = {} if decoder_tokens is None else {"decoder_input_ids": decoder_tokens, "use_cache": False}
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **more).logits


def assert_same_logits(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0)


def llama_weights(params=PARAMS, hidden=88, seed=0):
    """A whole Llama under Meta's names."""
    width, vocabulary = params["dim"], params["vocab_size"] if params["vocab_size"] > 0 else 24
    shared = width // params["n_heads"] * params.get("n_kv_heads", params["n_heads"])
    layer = {"attention.wq": (width, width), "attention.wk": (shared, width), "attention.wv": (shared, width)}
    layer |= {"attention.wo": (width, width), "attention_norm": (width,), "ffn_norm": (width,)}
    layer |= {
        "feed_forward.w1": (hidden, width),
        "feed_forward.w2": (width, hidden),
        "feed_forward.w3": (hidden, width),
    }
    shapes = {"tok_embeddings": (vocabulary, width), "norm": (width,), "output": (vocabulary, width)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(params["n_layers"]) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": torch.randn(shape, generator=generator) / (shape[1] ** 0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }


def llama_part(weights, part, count, embedding_dim=0):
    dims = {"tok_embeddings": embedding_dim, **_SPLIT_DIMS}
    shares = {}
    for name, tensor in weights.items():
        dim = next(dim for word, dim in dims.items() if word in name)
        shares[name] = tensor if dim is None else tensor.chunk(count, dim)[part].clone()
    return shares


def save_llama(folder, weights, params=PARAMS, count=2, embedding_dim=0):
    folder.mkdir(parents=True)
    for part in range(count):
        torch.save(llama_part(weights, part, count, embedding_dim), folder / f"consolidated.{part:02}.pth")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def logits_of_metas_code(folder, tokens=TOKENS):
    """Run llama-models on real fairscale, with one rank for each part."""
    parts = sorted(folder.glob("consolidated.*.pth"))
    params = {"rope_theta": 1e4, **read_json(folder / "params.json")}

    def run(rank):
        from fairscale.nn.model_parallel.initialize import initialize_model_parallel
        from llama_models.llama3.args import ModelArgs
        from llama_models.llama3.model import Transformer

        initialize_model_parallel(len(parts))
        weights = torch.load(parts[rank])
        vocabulary = len(weights["output.weight"]) * len(parts)
        sizes = {"vocab_size": vocabulary, "max_batch_size": len(tokens), "max_seq_len": tokens.shape[1]}
        model = Transformer(ModelArgs(**params | sizes))
        model.load_state_dict(weights)
        return model(tokens, 0).clone()

    return run_ranks(run, len(parts))[0]
