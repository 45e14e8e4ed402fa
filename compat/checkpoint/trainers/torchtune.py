"""torchtune. It saves the weights in the form in which it got them, and the optimizer state in its own."""

import re
from collections.abc import Collection

from compat.checkpoint.contents.advice import or_weights_only
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.trainers.trainer import Arrangement, AsTrained, Trainer, Tree

# A model's modules under torchtune's, transformers' and Meta's names, in the order of transformers' model.
_MODULES = (
    ("tok_embeddings", "model.embed_tokens", "tok_embeddings"),
    ("layers.N.attn.q_proj", "model.layers.N.self_attn.q_proj", "layers.N.attention.wq"),
    ("layers.N.attn.k_proj", "model.layers.N.self_attn.k_proj", "layers.N.attention.wk"),
    ("layers.N.attn.v_proj", "model.layers.N.self_attn.v_proj", "layers.N.attention.wv"),
    ("layers.N.attn.output_proj", "model.layers.N.self_attn.o_proj", "layers.N.attention.wo"),
    ("layers.N.mlp.w1", "model.layers.N.mlp.gate_proj", "layers.N.feed_forward.w1"),
    ("layers.N.mlp.w3", "model.layers.N.mlp.up_proj", "layers.N.feed_forward.w3"),
    ("layers.N.mlp.w2", "model.layers.N.mlp.down_proj", "layers.N.feed_forward.w2"),
    ("layers.N.sa_norm", "model.layers.N.input_layernorm", "layers.N.attention_norm"),
    ("layers.N.mlp_norm", "model.layers.N.post_attention_layernorm", "layers.N.ffn_norm"),
    ("norm", "model.norm", "norm"),
    ("output", "lm_head", "output"),
)
_TUNE, _TRANSFORMERS, _META = map(list, zip(*_MODULES, strict=True))
_TUNES_ORDER = [*_TUNE[:6], _TUNE[7], _TUNE[6], *_TUNE[8:]]  # w2 comes before w3, as in Meta's model
_PERMUTES = {"llama": True, "mistral": True, "qwen2": False}  # by the model_type of the config
_LAYER = re.compile(r"(?<=layers\.)[0-9]{1,9}(?=\.)")


def _as_trained(saved: Collection[str], config: Tree) -> AsTrained | None:
    """How torchtune's own model named and ordered these saved weights. None if they are in its own form."""
    is_metas = "layers.0.attention.wq.weight" in saved
    if not is_metas and "model.embed_tokens.weight" not in saved:
        return None
    modules = dict(zip(_META if is_metas else _TRANSFORMERS, _TUNE, strict=True))
    names = {name: _tunes_name(name, modules) for name in saved}
    if "" in names.values() or not (is_metas or config.get("model_type") in tuple(_PERMUTES)):
        raise UnsupportedError(
            "has optimizer state in torchtune's own form, which is only translated for the weights of Llama, Mistral "
            "and Qwen2 with their config.json",
            advice=or_weights_only(),
        )
    order = sorted(names.values(), key=lambda name: _place(name, _TUNES_ORDER))
    in_order = sorted(names, key=lambda name: _place(names[name], _TUNES_ORDER if is_metas else _TUNE))
    head_rows = _head_rows(config) if not is_metas and _PERMUTES[config["model_type"]] else None
    return AsTrained({name: names[name] for name in in_order}, order, head_rows)


def _tunes_name(name: str, modules: dict[str, str]) -> str:
    """torchtune's name for a saved weight, or "" for a name that is not known."""
    module, _, leaf = name.rpartition(".")
    layer, tunes_module = _LAYER.search(name), modules.get(_LAYER.sub("N", f"{module}.").removesuffix("."))
    if tunes_module is None:
        return ""
    return (
        f"{tunes_module.replace('N', layer[0] if layer else '')}.{'scale' if tunes_module.endswith('norm') else leaf}"
    )


def _place(name: str, order: list[str]) -> tuple[int, int, int, bool]:
    """The embedding comes first, then layer after layer, and then the rest."""
    layer, position = _LAYER.search(name), order.index(_LAYER.sub("N", name).rpartition(".")[0])
    is_bias = name.endswith("bias")
    if layer:
        return 1, int(layer[0]), position, is_bias
    return 0 if position == 0 else 2, 0, position, is_bias


def _head_rows(config: Tree) -> int:
    try:
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise UnsupportedError("has a config.json without the size of a head", advice=or_weights_only()) from None


def _is_of_epoch(state: Tree, epoch: int) -> bool:
    """The one file of the recipe's state is that of the last epoch before the final one."""
    return state.get("epochs_run", epoch + 1) == epoch + 1


_RECIPE = r"recipe_state\.pt"
_FILES = r"(model\.safetensors\.index\.json|(ft-)?model(-\d+-of-\d+)?\.(safetensors|bin))"

TRAINER = Trainer(
    name="torchtune",
    folders=(
        Arrangement(
            weights=r"hf_model_(?P<piece>\d{4})_(?P<step>\d+)\.pt",
            optimizer=_RECIPE,
            is_of_save=_is_of_epoch,
            first_piece=1,
        ),
        Arrangement(weights=r"(meta|torchtune)_model_(?P<step>\d+)\.pt", optimizer=_RECIPE, is_of_save=_is_of_epoch),
        Arrangement(
            weights=r"model-\d+-of-\d+_(?P<step>\d+)\.safetensors",
            mark=_RECIPE,
            optimizer=_RECIPE,
            is_of_save=_is_of_epoch,
        ),
        Arrangement(weights=_FILES, mark=_RECIPE, optimizer=_RECIPE),
        Arrangement(
            weights=rf"epoch_(?P<step>\d+)/{_FILES}",
            mark="recipe_state",
            optimizer=f"recipe_state/{_RECIPE}",
            is_of_save=_is_of_epoch,
        ),
    ),
    recognise=lambda tree: {"epochs_run", "total_epochs", "max_steps_per_epoch"} <= tree.keys(),
    optimizes_in_order=True,
    as_trained=_as_trained,
)
