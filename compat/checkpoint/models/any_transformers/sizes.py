"""What a config alone shows to be wrong with the tensors. It needs no transformers."""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models.config import Config

_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")
_TOKEN_EMBEDDING = re.compile(r"embed_tokens|embed_in|word_embeddings|wte|shared\.")
_CHECK_THE_CONFIG = "Check that the config is this model's."


def require_stated_sizes(checkpoint: Checkpoint, config: Config) -> None:
    """Refuse tensors that lack the config's width, vocabulary or number of layers."""
    sizes = {size for shape in checkpoint.shapes.values() for size in shape}
    has_tokens = any(map(_TOKEN_EMBEDDING.search, checkpoint.weights))
    for key in (*_WIDTH_KEYS, "vocab_size") if has_tokens else _WIDTH_KEYS:
        if type(config[key]) is int and config[key] not in sizes:
            raise MismatchError(f"has no tensor with the config's {key} of {config[key]}", advice=_CHECK_THE_CONFIG)
    stated, held = _stated_depth(config), _depth(checkpoint, config)
    if stated is not None and held not in (None, stated):
        raise MismatchError(f"has {held} layers, and its config says {stated}", advice=_CHECK_THE_CONFIG)


def complete_depth(checkpoint: Checkpoint, config: Config) -> None:
    """Give a config without a depth that of the tensors, and refuse a depth that would take for ever to build."""
    stated = [value for key, value in config.entries.items() if key.endswith(("layers", "layer"))]
    depths = [value for value in stated if type(value) is int]
    if max(depths, default=0) > max(len(checkpoint.weights), 1000):
        raise MismatchError(f"has fewer tensors than its config has layers, {max(depths):,}", advice=_CHECK_THE_CONFIG)
    if not depths and "transformers_version" not in config.entries and (held := _depth(checkpoint, config)) is not None:
        config.derive(num_hidden_layers=held)


def _stated_depth(config: Config) -> int | None:
    return next((config[key] for key in _DEPTH_KEYS if type(config[key]) is int), None)


def _depth(checkpoint: Checkpoint, config: Config) -> int | None:
    """The number of layers, for a model that has one stack of them."""
    layers = {(name[: match.start()], match[1]) for name in checkpoint.weights if (match := _LAYER.search(name))}
    has_two_sides = config["is_encoder_decoder"] or config["decoder_layers"]
    return len(layers) if len({stack for stack, _ in layers}) == 1 and not has_two_sides else None
