"""A model of transformers that was trained under fairscale. Its names are right already, and it brings its config."""

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MissingError
from compat.checkpoint.models import config_files, releases
from compat.checkpoint.models.any_transformers import embeddings, structure
from compat.checkpoint.models.config import Config, Entries
from compat.checkpoint.models.config_files import CONFIG, OTHER_FILES
from compat.checkpoint.models.export import Export, exported
from compat.checkpoint.models.llama import names as llama_names
from compat.checkpoint.models.llama import translation as llama
from compat.checkpoint.models.tokenizer_files import TOKENIZER_FILES
from compat.checkpoint.options import option


def to_transformers(checkpoint: Checkpoint, given: Entries) -> Export:
    side_files, config = checkpoint.origin.side_files, Config(given, checkpoint.findings)
    path = side_files.get(CONFIG)
    if path is not None and "architectures" not in given:  # which only a whole config has
        config.derive(**releases.for_both(config_files.read_object(config_files.taken(checkpoint.origin, path))))
    if not isinstance(config["model_type"], str):
        raise MissingError(
            f"is no Llama, OPT or transformer of fairseq, and has no {CONFIG} with a model_type beside it",
            advice=f"If it is a model of transformers, pass {option('config', 'config.json')}. To take off a prefix, "
            f"pass {option('rename')}.",
        )
    if is_llama(checkpoint, config.entries):
        checkpoint = llama.as_transformers_has_it(checkpoint, llama.config_of_transformers(checkpoint, config.entries))
    else:
        checkpoint = structure.checked(checkpoint, config)
    if releases.is_from_5(config.entries) and structure.outline_for(config) is None:
        checkpoint.findings.notice(
            "The config is from transformers 5, which has new names for the tensors of some architectures. If 4.57 "
            "reports missing keys, run the model on 5."
        )
    paths = {name: side_files.get(name) for name in (*TOKENIZER_FILES, *OTHER_FILES)}
    files = config_files.copied(checkpoint.origin, paths)
    return exported(embeddings.each_once(checkpoint, config), config, files)


def is_llama(checkpoint: Checkpoint, config: Entries) -> bool:
    """Whether this is a LlamaForCausalLM, the one such model whose every tensor is known here."""
    is_causal = config.get("architectures") in (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    has_names = llama_names.EMBEDDING in checkpoint.weights or config.get("architectures") is not None
    return config.get("model_type") == "llama" and is_causal and has_names and not config.get("quantization_config")
