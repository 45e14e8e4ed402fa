"""A model of transformers that was trained under fairscale. Its names are right already, and it brings its config."""

import re

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MismatchError, MissingError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Config, Entries, with_plain_rope
from compat.checkpoint.models.export import Export, exported
from compat.checkpoint.models.llama import names as llama_names
from compat.checkpoint.models.llama import translation as llama
from compat.checkpoint.transforms import ties

CONFIG = "config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "spm.model", "bpe.codes", "normalizer.json", "vocab-src.json", "vocab-tgt.json"),
)
_OTHER_FILES = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")
_CHECK_THE_CONFIG = "Check that the config is this model's."


def to_transformers(checkpoint: Checkpoint, given: Entries) -> Export:
    file, config = checkpoint.origin.files[0], Config(given, checkpoint.findings)
    path = config_files.beside(file, CONFIG)
    if path is not None and "architectures" not in given:  # which only a whole config has
        config.derive(**with_plain_rope(config_files.read_object(path)))
    if not isinstance(config["model_type"], str):
        raise MissingError(
            f"is no Llama, OPT or transformer of fairseq, and has no {CONFIG} with a model_type beside it",
            advice="If it is a model of transformers, pass --config config.json. To take off a prefix, pass --rename.",
        )
    if is_llama(checkpoint, config.entries):
        checkpoint = llama.as_transformers_has_it(checkpoint, llama.config_of_transformers(checkpoint, config.entries))
    else:
        _require_stated_sizes(checkpoint, config)
        checkpoint.findings.assume(
            f"The names are those of transformers' {config['model_type']}. Only the sizes in the config were compared."
        )
    paths = {name: config_files.beside(file, name) for name in (*TOKENIZER_FILES, *_OTHER_FILES)}
    files = {name: config_files.read_bytes(own) for name, own in paths.items() if own is not None}
    return exported(_with_embeddings_once(checkpoint, config), config, files)


def is_llama(checkpoint: Checkpoint, config: Entries) -> bool:
    """Whether this is a LlamaForCausalLM, the one such model whose every tensor is known here."""
    is_causal = config.get("architectures") in (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    has_names = llama_names.EMBEDDING in checkpoint.weights or config.get("architectures") is not None
    return config.get("model_type") == "llama" and is_causal and has_names and not config.get("quantization_config")


def _require_stated_sizes(checkpoint: Checkpoint, config: Config) -> None:
    sizes = {size for shape in checkpoint.shapes.values() for size in shape}
    has_tokens = any(re.search(r"embed_tokens|word_embeddings|wte|shared", name) for name in checkpoint.weights)
    for key in (*_WIDTH_KEYS, "vocab_size") if has_tokens else _WIDTH_KEYS:
        if type(config[key]) is int and config[key] not in sizes:
            raise MismatchError(f"has no tensor with the config's {key} of {config[key]}", advice=_CHECK_THE_CONFIG)
    depth = next((config[key] for key in _DEPTH_KEYS if type(config[key]) is int), None)
    stacks = {(name[: match.start()], int(match[1])) for name in checkpoint.weights if (match := _LAYER.search(name))}
    is_one_stack = len({stack for stack, _ in stacks}) == 1 and not config["is_encoder_decoder"]
    if depth is not None and is_one_stack and len(stacks) != depth:
        raise MismatchError(f"has {len(stacks)} layers, and its config says {depth}", advice=_CHECK_THE_CONFIG)


def _with_embeddings_once(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """transformers restores the ties of the token embedding, and knows no others. Those keep all their names."""
    shapes = checkpoint.shapes
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] == config["vocab_size"]]
    copies = [name for name in matrices if re.search(r"embed|wte|shared|lm_head|decoder\.weight$|proj_out", name)]
    copies = [name for name in copies if "position" not in name and shapes[name] == shapes[copies[0]]]
    if len(copies) < 2 or config["tie_word_embeddings"] is False:
        return checkpoint
    if ties.are_equal(checkpoint, copies):
        config.derive(tie_word_embeddings=True)
        owner = min(
            copies, key=lambda name: "shared" not in name and not re.search(r"embed_tokens|embeddings|wte", name)
        )
        return ties.only_once(checkpoint, set(copies) - {owner})
    if config["tie_word_embeddings"] or config["is_encoder_decoder"]:
        cause = f"has different values in {' and '.join(copies)}, and its config ties them"
        raise MismatchError(cause, advice="Pass --config tie_word_embeddings=false.")
    config.derive(tie_word_embeddings=False)
    checkpoint.findings.notice(f"{' and '.join(copies)} differ, so the config now says that they are not tied.")
    return checkpoint
