"""The example with which family.py explains how to add a family works as it is written."""

import argparse
import textwrap

import torch

from compat.checkpoint import models, verify
from compat.checkpoint.layouts import splits
from compat.checkpoint.models import carried_files, export, family
from compat.checkpoint.tensors import lazy
from compat.checkpoint.transforms import carry, naming
from tests.checkpoint.models import support
from tests.checkpoint.support import assert_same_bits, save_all


def test_the_example_merges_and_translates_its_parts(tmp_path, monkeypatch):
    example = "\n".join(line for line in family.__doc__.splitlines() if line.startswith("    "))
    names = vars(splits) | vars(export) | vars(family) | {"carried_files": carried_files, "naming": naming}
    names |= vars(carry) | vars(lazy)
    exec(textwrap.dedent(example), names)
    monkeypatch.setattr(models, "_ALL", (*models._ALL, names["FAMILY"]))
    monkeypatch.setitem(models.FAMILIES, "tiny", names["FAMILY"])
    tokens, mix, bias = torch.randn(6, 4), torch.randn(4, 4), torch.randn(4)
    parts = []
    for rows, columns in zip(tokens.chunk(2), mix.chunk(2, dim=1), strict=True):
        weights = {"tokens.weight": rows.clone(), "mix.weight": columns.clone(), "mix.bias": bias}
        parts.append({"model": weights, "args": argparse.Namespace(width=4, heads=2), "optimizer_history": []})
    save_all(tmp_path / "run", parts, "model-model_part-{}.pt")
    config, _ = support.to_transformers(tmp_path / "run")
    assert (config["model_type"], config["num_attention_heads"], config["vocab_size"]) == ("tiny", 2, 6)
    want = {"model.tokens.weight": tokens, "model.mix.weight": mix.T.contiguous(), "model.mix.bias": bias}
    assert_same_bits(support.weights_in(tmp_path / "model"), want)
    assert verify(tmp_path / "run", tmp_path / "model")
