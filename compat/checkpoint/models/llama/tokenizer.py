"""Llama's tokenizer.model: sentencepiece up to Code Llama, and tiktoken from Llama 3 on."""

from typing import NamedTuple, NoReturn

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import OUR_TOKENIZER
from compat.checkpoint.models.llama import params, tiktoken_file
from compat.checkpoint.models.tokenizer_files import TIKTOKEN, count_lines, count_pieces
from compat.checkpoint.stores import Location

NAME = "tokenizer.model"
_SPECIAL_TOKENS = 256
_LLAMA_3_NAMES = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_3_1_NAMES = {**_LLAMA_3_NAMES, 4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}


class Tokenizer(NamedTuple):
    path: Location
    data: bytes
    is_tiktoken: bool
    size: int  # with the special tokens


def find(checkpoint: Checkpoint, vocabulary: int) -> Tokenizer | None:
    """The tokenizer beside the weights. Llama 1 and 2 came with one for all sizes, in the folder above."""
    side_files = checkpoint.origin.side_files
    if (path := side_files.get(NAME)) is not None:
        return _read(path) or _refuse(path)
    for other in map(side_files.get, (config_files.TOKENIZER_ABOVE, config_files.TOKENIZER_OF_ORIGINAL)):
        if other is not None and (found := _read(other)) is not None and found.size == vocabulary:
            return found
    return None


def _read(path: Location) -> Tokenizer | None:
    data = config_files.read_bytes(path)
    if TIKTOKEN.match(data):
        return Tokenizer(path, data, True, count_lines(data) + _SPECIAL_TOKENS)
    pieces = count_pieces(data)
    return Tokenizer(path, data, False, pieces) if pieces else None


def _refuse(path: Location) -> NoReturn:
    cause = "is neither a sentencepiece model nor a tiktoken file, or is truncated"
    raise DamagedError(cause, file=path, advice="Get it again, or move it away to convert without a tokenizer.")


def _checked(checkpoint: Checkpoint, vocabulary: int) -> Tokenizer | None:
    found, findings = find(checkpoint, vocabulary), checkpoint.findings
    if found is None:
        findings.notice(f"There is no {NAME} beside the weights, so the output has no tokenizer.")
        return None
    config_files.taken(checkpoint.origin, found.path)
    if found.size != vocabulary:
        findings.notice(
            f"{found.path} has {found.size:,} tokens, and the model {vocabulary:,}. Check that it is this model's."
        )
    elif found.path != checkpoint.origin.side_files.get(NAME):
        findings.notice(f"The tokenizer is {found.path}, which has as many tokens as the model.")
    return found


def for_meta(checkpoint: Checkpoint, vocabulary: int) -> dict[str, bytes]:
    found = _checked(checkpoint, vocabulary)
    return {} if found is None else {NAME: found.data}


def for_transformers(checkpoint: Checkpoint, config: Config) -> dict[str, bytes]:
    """The tokenizer's files. The ids of its special tokens go into the config."""
    found = _checked(checkpoint, config["vocab_size"])
    is_new = found.is_tiktoken if found else not params.is_before_llama_3(config["rope_theta"], config["rope_scaling"])
    first_special = (found.size if found else config["vocab_size"]) - _SPECIAL_TOKENS
    if is_new and first_special > 0:
        stops = [first_special + number for number in ((1, 8, 9) if config["rope_scaling"] else (1, 9))]
        config.derive(bos_token_id=first_special)
        config.assume("eos_token_id", stops[0], f"as in a base model; an instruct model stops at {stops}")
    else:
        config.derive(bos_token_id=1, eos_token_id=2)
    if found is None:
        return {}
    settings = {
        **OUR_TOKENIZER,
        "model_max_length": config["max_position_embeddings"],
        "clean_up_tokenization_spaces": False,
    }
    files = {NAME: found.data}
    if found.is_tiktoken:
        special = _special_tokens(_LLAMA_3_1_NAMES if config["rope_scaling"] else _LLAMA_3_NAMES)
        files["tokenizer.json"] = tiktoken_file.as_tokenizer_json(found.data, special, found.path)
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": special[0], "eos_token": special[1]}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    else:
        settings |= {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        settings |= {"add_bos_token": True, "add_eos_token": False, "legacy": False}
    return files | {"tokenizer_config.json": config_files.as_json(settings)}


def _special_tokens(names: dict[int, str]) -> list[str]:
    reserved = (f"reserved_special_token_{number}" for number in range(_SPECIAL_TOKENS))
    return [f"<|{names.get(number) or next(reserved)}|>" for number in range(_SPECIAL_TOKENS)]
