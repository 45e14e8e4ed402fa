"""Meta's params.json, and the config of transformers that says the same."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, UnsupportedError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Config, Entries, GivenConfig, unsupported
from compat.checkpoint.models.config_files import PARAMS
from compat.checkpoint.models.export import require_tensors, rows_of
from compat.checkpoint.models.family import shape_of
from compat.checkpoint.models.llama import frequencies
from compat.checkpoint.models.split_rules import Shapes
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location

KNOWN = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps"),
    *("multiple_of", "ffn_dim_multiplier", "hidden_dim", "rope_theta", "use_scaled_rope", "rope_scaling_factor"),
    *("max_seq_len", "max_batch_size", "model_parallel_size"),
}
_ALSO_IN_TRANSFORMERS = {
    *("head_dim", "vocab_size", "rope_theta", "sliding_window", "max_position_embeddings"),
    *("attention_chunk_size", "use_qk_norm", "attn_temperature_tuning", "floor_scale", "attn_scale"),
}
_META_KEYS = {  # for those entries of transformers that have another name in params.json
    **{"hidden_size": "dim", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"},
    **{"num_key_value_heads": "n_kv_heads", "rms_norm_eps": "norm_eps", "rope_scaling": "use_scaled_rope"},
}
_ONLY_IN_TRANSFORMERS = {
    *_META_KEYS,
    *("max_position_embeddings", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "dtype"),
}
_LLAMA_1_65B_WIDTH = 8192  # with the norm_eps of Llama 2, whose model of this width shares its keys and values
LLAMA_2_THETA, LLAMA_3_THETA, _CODE_LLAMA_THETA = 1e4, 5e5, 1e6
_LLAMA_3_2_WIDTHS = (2048, 3072)  # 1B and 3B, which scale their positions by 32 and not by 8
SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_META = "Meta's code"


def stated_part_count(shapes: Shapes, side_files: Mapping[str, Location]) -> int | None:
    """The number of parts on which the sizes in params.json agree."""
    path, wo = side_files.get(PARAMS), shape_of(shapes, "attention.wo.weight")
    try:
        params = {} if path is None else config_files.read_object(path)
        if wo is None or params.get("dim") != wo[0]:
            return None
        hidden = feed_forward_size(params) if "multiple_of" in params else params.get("hidden_dim", 0)
        whole_rows = {
            "attention.wq.weight": params["n_heads"] * params["head_dim"] if "head_dim" in params else 0,
            "output.weight": params.get("vocab_size", 0),
            "feed_forward.w1.weight": hidden,
        }
        counts = set()
        for name, rows in whole_rows.items():
            if rows > 0 and (shape := shape_of(shapes, name)):
                counts.add(rows / shape[0])
    except (ArithmeticError, CheckpointError, LookupError, TypeError, ValueError):
        return None  # such a file is no evidence
    return int(min(counts)) if len(counts) == 1 and min(counts).is_integer() else None


def feed_forward_size(params: dict[str, Any]) -> int:
    """The rows of `w1`, as Meta's code computes them."""
    size = int((params.get("ffn_dim_multiplier") or 1) * int(8 * params["dim"] / 3))
    multiple = params.get("multiple_of", 256)
    return -(-size // multiple) * multiple


def read_params(checkpoint: Checkpoint) -> Entries | None:
    path = checkpoint.origin.side_files.get(PARAMS)
    return None if path is None else config_files.read_object(config_files.taken(checkpoint.origin, path))


def params_and_config(
    checkpoint: Checkpoint, given: GivenConfig, known: Collection[str]
) -> tuple[Entries | None, Config]:
    """The model's params.json, and the beginning of its config. `known` are the keys that such a params.json has.

    The user's entries for a config of transformers may be a whole params.json, or some entries of one.
    """
    saved = read_params(checkpoint)
    if "dim" in given and "n_heads" in given:
        for_config = {key for key in given if key.partition(".")[0] in _ONLY_IN_TRANSFORMERS}
        for_config |= {key for key in given.typed & given.keys() if key not in known or key == "rope_theta"}
        saved = {key: value for key, value in given.items() if key not in for_config or key == "rope_theta"}
    else:
        for_params = {key: given[key] for key in given if key in known and key not in _ALSO_IN_TRANSFORMERS}
        if for_params and saved is None:
            raise MismatchError(f"has no {PARAMS} in which to set {min(for_params)}", advice=ask_for_params())
        saved, for_config = saved and saved | for_params, given.keys() - for_params.keys()
    return saved, Config(given.only(for_config), checkpoint.findings)


def _derive_theta(config: Config, checkpoint: Checkpoint, params: Entries | None, usual_theta: float) -> None:
    """A theta that the user typed settles any doubt. Any other has to agree with the saved frequencies."""
    theta = (params or {}).get("rope_theta")
    if config.is_given("rope_theta") and (theta is None or "rope_theta" not in config.incidental):
        theta = config["rope_theta"]
    if "rope_theta" not in config.typed:
        theta = frequencies.agreed_theta(checkpoint, theta)
    if theta is None and params is not None:
        theta = usual_theta
    config.require("rope_theta", theta, f"rope_theta, in a {PARAMS} beside it")


def derive_architecture(
    config: Config, checkpoint: Checkpoint, params: Entries | None, usual_theta: float = LLAMA_2_THETA
) -> None:
    """Fill in what decides the shapes and the logits. `checkpoint` has Meta's names."""
    require_tensors(
        checkpoint, ["tok_embeddings.weight", "output.weight", "layers.0.feed_forward.w1.weight"], "a Llama"
    )
    stated, names = params or {}, checkpoint.weights
    if params is None and not config.given:
        raise MissingError(
            f"has no {PARAMS}, which says how many heads there are",
            advice=f"{ask_for_params()} Without one, pass num_attention_heads and rope_theta there.",
        )
    config.require("num_attention_heads", stated.get("n_heads"), f"n_heads, in a {PARAMS} beside it")
    _derive_theta(config, checkpoint, params, usual_theta)
    vocabulary = stated.get("vocab_size")
    config.derive(
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        hidden_act="silu",
        hidden_size=stated.get("dim") or rows_of(checkpoint, "tok_embeddings.weight", 1),
        intermediate_size=rows_of(checkpoint, "layers.0.feed_forward.w1.weight"),
        num_hidden_layers=stated.get("n_layers") or sum(name.endswith(".attention_norm.weight") for name in names),
        vocab_size=rows_of(checkpoint, "tok_embeddings.weight") if vocabulary in (None, -1) else vocabulary,
        attention_bias="layers.0.attention.wq.bias" in names,
        mlp_bias="layers.0.feed_forward.w1.bias" in names,
    )
    heads = config.size("num_attention_heads")
    config.derive(head_dim=stated.get("head_dim") or config.size("hidden_size") // heads)
    counted = (rows_of(checkpoint, "layers.0.attention.wk.weight") or 0) // config.size("head_dim")
    config.derive(num_key_value_heads=(stated.get("n_kv_heads") or heads) if params else counted)
    if "norm_eps" in stated:
        config.derive(rms_norm_eps=stated["norm_eps"])
    else:
        config.assume("rms_norm_eps", 1e-5, f"the default of {_META}")
    for key in ("rope_theta", "rms_norm_eps"):
        if type(config[key]) not in (int, float) or not config[key] > 0:
            raise MismatchError(
                f"cannot have {config[key]!r:.40} as its {key}", advice=f"Correct {PARAMS}, or {option('config')}."
            )


def refuse_unknown(config: Config, params: Entries | None, known: Collection[str], model: str) -> None:
    """Refuse an entry of params.json that is not among the `known` ones, and is switched on."""
    for key, value in (params or {}).items():
        if key not in known and value not in (None, False, -1) and not config.is_given(key):
            cause = (
                f"has {key}={str(value)[:80]} in {PARAMS}, which {model} does not have, and which may change the logits"
            )
            raise UnsupportedError(cause, advice=f"If it changes nothing, say so with {option('config', {key: None})}.")


def switch(params: Entries, key: str) -> bool:
    """Whether an entry is on. Text is refused, since any would count as on."""
    if params.get(key) not in (None, False, True):
        cause = f"cannot have {params[key]!r:.40} as its {key}"
        raise MismatchError(cause, advice=f"Correct {PARAMS}, or pass true or false to {option('config')}.")
    return bool(params.get(key))


def derive_positions(config: Config, checkpoint: Checkpoint, params: Entries | None) -> None:
    """Fill in the context length and its scaling, which params.json mostly cannot tell."""
    stated = params or {}
    if params is None:
        config.assume("rope_scaling", None, "as before Llama 3.1")
    elif switch(stated, "use_scaled_rope"):
        is_3_2 = config["hidden_size"] in _LLAMA_3_2_WIDTHS
        factor = stated.get("rope_scaling_factor") or (32.0 if is_3_2 else 8.0)
        config.derive(rope_scaling={**SCALING, "factor": factor})
        if not stated.get("rope_scaling_factor"):
            config.assume("rope_scaling.factor", factor, f"as in Llama {'3.2' if is_3_2 else '3.1 and 3.3'}")
    else:
        config.derive(rope_scaling=None)
    scaling = config.entries["rope_scaling"]
    if scaling and not (isinstance(scaling, dict) and scaling.keys() & {"rope_type", "type"}):
        cause = "has no rope scaling of its own, and the one in the config lacks a rope_type"
        raise MismatchError(
            cause, advice=f"For that of Llama 3.1, also pass {option('config', {'use_scaled_rope': True})}."
        )
    if stated.get("max_seq_len"):
        config.derive(max_position_embeddings=stated["max_seq_len"])
    else:
        positions, release = _published_positions(config, checkpoint)
        config.assume("max_position_embeddings", positions, f"as in {release}")


def _published_positions(config: Config, checkpoint: Checkpoint) -> tuple[int, str]:
    """The context length of the release that these settings suggest, and that release's name."""
    if config["rope_scaling"]:
        return 131072, "Llama 3.1 to 3.3"
    if config["rope_theta"] == LLAMA_3_THETA:
        return 8192, "Llama 3"
    if config["rope_theta"] == _CODE_LLAMA_THETA:
        return 16384, "Code Llama"
    if "rope.freqs" in checkpoint.weights:
        return 4096, "Llama 2"
    if any(name.startswith("layers.") and frequencies.is_saved_table(name) for name in checkpoint.weights):
        return 2048, "Llama 1"
    is_65b = config["hidden_size"] == _LLAMA_1_65B_WIDTH == config["num_key_value_heads"] * config["head_dim"]
    return (2048, "Llama 1") if config["rms_norm_eps"] == 1e-6 or is_65b else (4096, "Llama 2")


def is_before_llama_3(theta: Any, is_scaled: Any) -> bool:
    return theta in (LLAMA_2_THETA, _CODE_LLAMA_THETA) and not is_scaled


def params_for(config: Config, given: GivenConfig) -> Entries:
    """The params.json of a transformers config. `given` are the user's entries for it."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    neutral = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "head_dim": width / heads}
    neutral |= {"partial_rotary_factor": 1, "rope_interleaved": False, "quantization_config": None}
    for key, value in neutral.items():
        if config[key] not in (None, value):
            raise unsupported(key, config[key], _META)
    params = {
        "dim": width,
        "n_layers": config["num_hidden_layers"],
        "n_heads": heads,
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        **_giving_feed_forward_size(width, config.size("intermediate_size")),
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
    }
    if "use_scaled_rope" not in given and _is_scaled(config):
        params["use_scaled_rope"] = True
    return params


def with_the_tensors_sizes(params: Entries, config: Config) -> Entries:
    """The params.json from which Meta's code computes the tensors' sizes. It ignores entries that state them."""
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    if config["head_dim"] * config["num_attention_heads"] != width:
        raise unsupported("head_dim", config["head_dim"], _META)
    with contextlib.suppress(ArithmeticError, TypeError):
        if feed_forward_size(params | {"dim": width}) == hidden:
            return params
    kept = {key: value for key, value in params.items() if key not in ("multiple_of", "ffn_dim_multiplier")}
    return kept | _giving_feed_forward_size(width, hidden)


def require_fitting(given: GivenConfig, params: Entries, config: Config) -> None:
    """Refuse the user's entries for params.json that Meta's code would ignore, or that give other shapes."""
    if foreign := min(given.keys() & _META_KEYS.keys(), default=None):
        cause = f"gets a {PARAMS}, which has no {foreign}"
        raise MismatchError(cause, advice=f"Pass {option('config', {_META_KEYS[foreign]: ...})}.")
    sizes = {meta_key: config[key] for key, meta_key in _META_KEYS.items() if meta_key.startswith(("dim", "n_"))}
    sizes["vocab_size"] = -1 if given.get("vocab_size") == -1 else config["vocab_size"]
    wrong = [key for key, size in sizes.items() if given.get(key) not in (None, size)]
    for key in sorted(given.keys() & {"multiple_of", "ffn_dim_multiplier"}):
        try:
            wrong += [key] if feed_forward_size(params) != config["intermediate_size"] else []
        except (ArithmeticError, LookupError, TypeError, ValueError):
            wrong.append(key)
    if wrong:
        raise MismatchError(f"does not have the {wrong[0]} of {option('config')}", advice="Leave that entry out.")


def _is_scaled(config: Config) -> bool:
    """Whether a config has the rope scaling of Llama 3.1. Any other scaling is refused."""
    scaling = config["rope_scaling"]
    if not scaling or (isinstance(scaling, dict) and scaling.get("rope_type") == "default"):
        return False
    stated = {key: value for key, value in scaling.items() if key != "type"} if isinstance(scaling, dict) else {}
    if stated != {**SCALING, "factor": 8}:
        raise UnsupportedError(
            f"has rope_scaling={str(scaling)[:160]}, which {_META} cannot express",
            advice=f"To accept other logits, pass {option('config', {'use_scaled_rope': True})}, as in Llama 3.1, or "
            f"false.",
        )
    return True


def _giving_feed_forward_size(width: int, size: int) -> Entries:
    """Entries from which Meta's code computes this size: a published pair where one fits."""
    published = itertools.product((None, 1.3, 1.5, 1.0, 1.2), (256, 1024, 4096))
    exact = ((size + 0.5) / int(8 * width / 3), 1)
    for multiplier, multiple in (*published, (None, size), exact):
        entries = {"multiple_of": multiple} | ({} if multiplier is None else {"ffn_dim_multiplier": multiplier})
        if feed_forward_size({"dim": width, **entries}) == size:
            return entries
    raise unsupported("intermediate_size", size, _META)


def ask_for_params() -> str:
    return f"Put {PARAMS} beside the weights, or pass that file to {option('config')}."
