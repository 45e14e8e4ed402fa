"""The tokenizers of Meta and Mistral: sentencepiece up to Code Llama, and tiktoken from Llama 3 on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import DamagedError, UnsupportedError
from compat.checkpoint.models import carried_files, config_files
from compat.checkpoint.models.config import Config, GivenConfig
from compat.checkpoint.models.config_files import SENTENCEPIECE as NAME
from compat.checkpoint.models.llama import params
from compat.checkpoint.models.tokenizers import sentencepiece_json, sentencepiece_model, tiktoken_file, tokenizer_json
from compat.checkpoint.models.tokenizers.files import TIKTOKEN, TOKENIZER_FILES, count_lines
from compat.checkpoint.models.tokenizers.sentencepiece_model import TokenKind
from compat.checkpoint.stores import Location

_MOST_SPARE_ROWS = 1024  # an embedding may be padded to a round size
_GET_IT_AGAIN = "Get it again, or move it away to convert without a tokenizer."


class Tiktoken(NamedTuple):
    """What a release's code knows about its tiktoken file, and the file does not say."""

    words: str  # the pattern that cuts text into words
    special: Sequence[str]  # the tokens that follow the file's own; the first starts a text
    stops: Sequence[int]  # the places among those of the tokens that end one: first that of a base model


def _llama_3(names: dict[int, str], stops: Sequence[int]) -> Tiktoken:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    return Tiktoken(words, [f"<|{names.get(number) or next(reserved)}|>" for number in range(256)], stops)


_NAMES = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
LLAMA_3 = _llama_3(_NAMES, (1, 9))
LLAMA_3_1 = _llama_3({**_NAMES, 4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}, (1, 8, 9))


class Tokenizer(NamedTuple):
    """A tokenizer.model of either kind."""

    path: Location
    data: bytes
    is_tiktoken: bool
    size: int  # with the special tokens


def find(checkpoint: Checkpoint, vocabulary: int, release: Tiktoken = LLAMA_3) -> Tokenizer | None:
    """The tokenizer beside the weights. Llama 1 and 2 came with one for all sizes, in the folder above."""
    side_files = checkpoint.origin.side_files
    versions = [name for name in side_files if re.fullmatch(rf"{NAME}\.v[0-9]\w*", name)]  # as Mistral's has
    if (path := side_files.get(NAME) or side_files.get(max(versions, default=NAME))) is not None:
        if (tokenizer := _read(path, release)) is None:
            cause = "is neither a sentencepiece model nor a tiktoken file, or is truncated"
            raise DamagedError(cause, file=path, advice=_GET_IT_AGAIN)
        return tokenizer
    for other in map(side_files.get, (config_files.TOKENIZER_ABOVE, config_files.TOKENIZER_OF_ORIGINAL)):
        if other is not None and (tokenizer := _read(other, release)) is not None and tokenizer.size == vocabulary:
            return tokenizer
    return None


def _read(path: Location, release: Tiktoken) -> Tokenizer | None:
    data = config_files.read_bytes(path)
    if TIKTOKEN.match(data):
        return Tokenizer(path, data, True, count_lines(data) + len(release.special))
    model = sentencepiece_model.parse(data)
    return None if model is None else Tokenizer(path, data, False, len(model.pieces))


def _checked(checkpoint: Checkpoint, vocabulary: int, release: Tiktoken = LLAMA_3) -> Tokenizer | None:
    """Find the tokenizer, and refuse it if it cannot be this model's. If there is none, a notice says so."""
    tokenizer, findings = find(checkpoint, vocabulary, release), checkpoint.findings
    if tokenizer is None:
        has_tekken = "tekken.json" in checkpoint.origin.side_files
        cause = "tekken.json is not translated" if has_tekken else f"There is no {NAME} beside the weights"
        findings.notice(f"{cause}, so the output has no tokenizer.")
        return None
    config_files.taken(checkpoint.origin, tokenizer.path)
    if not 0 <= vocabulary - tokenizer.size <= _MOST_SPARE_ROWS:
        raise carried_files.wrong_size(tokenizer.path, tokenizer.size, vocabulary)
    if tokenizer.size < vocabulary:
        findings.notice(
            f"{tokenizer.path} has {tokenizer.size:,} tokens, and the model {vocabulary:,}. "
            "Check that it is this model's."
        )
    elif tokenizer.path != checkpoint.origin.side_files.get(tokenizer.path.name):
        findings.notice(f"The tokenizer is {tokenizer.path}, which has as many tokens as the model.")
    return tokenizer


def as_tiktoken(checkpoint: Checkpoint) -> bytes | None:
    """The tiktoken file that a tokenizer.json of Llama 3 beside the weights was made from."""
    path = checkpoint.origin.side_files.get("tokenizer.json")
    return None if path is None else tiktoken_file.from_tokenizer_json(config_files.read_object(path), LLAMA_3.words)


def for_meta(checkpoint: Checkpoint, vocabulary: int) -> dict[str, bytes]:
    """tokenizer.model, under its name. Llama 3's is recovered from a tokenizer.json if need be."""
    data = as_tiktoken(checkpoint) if find(checkpoint, vocabulary) is None else None
    if data is not None and count_lines(data) + len(LLAMA_3.special) == vocabulary:
        return {NAME: data}
    tokenizer = _checked(checkpoint, vocabulary)
    return {} if tokenizer is None else {NAME: tokenizer.data}


def for_transformers(checkpoint: Checkpoint, config: Config, release: Tiktoken | None = None) -> dict[str, bytes]:
    """The tokenizer's files, and those that go with them. The ids of its special tokens go into the config."""
    release = release or (LLAMA_3_1 if config["rope_scaling"] else LLAMA_3)
    rows, is_carried = config["vocab_size"], carried_files.has_tokenizer_of_transformers(checkpoint)
    tokenizer = None if is_carried else _checked(checkpoint, rows, release)
    is_new = (
        tokenizer.is_tiktoken
        if tokenizer
        else not params.is_before_llama_3(config["rope_theta"], config["rope_scaling"])
    )
    first_special = (tokenizer.size if tokenizer else rows) - len(release.special)
    if is_new and first_special > 0:
        stops = [first_special + place for place in release.stops]
        config.derive(bos_token_id=first_special)
        config.assume("eos_token_id", stops[0], f"as in a base model; an instruct model stops at {stops}")
    else:
        config.derive(bos_token_id=1, eos_token_id=2)
    if tokenizer is None:
        files = carried_files.tokenizer(checkpoint, config, rows) if is_carried else {}
    else:
        files = carried_files.extension_or(_written(tokenizer, config, release), checkpoint, config, rows)
    return files | carried_files.for_translated(checkpoint, config, rows)


def is_only_metas_file(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether a Llama under transformers' names has a tokenizer.model alone, which transformers would misread."""
    names = checkpoint.origin.side_files.keys() & TOKENIZER_FILES
    return config["model_type"] in carried_files.LLAMA_TYPES and names == {NAME}


def rewritten(checkpoint: Checkpoint, config: Config, rows: int) -> dict[str, bytes]:
    """The tokenizer's files for such a model. Its config has the special tokens already, and stays as it is."""
    scratch = Config(GivenConfig(), checkpoint.findings)
    scratch.derive(max_position_embeddings=config["max_position_embeddings"])
    release = LLAMA_3_1 if config["rope_scaling"] else LLAMA_3
    tokenizer = _checked(checkpoint, rows, release)
    assert tokenizer is not None
    return carried_files.extension_or(_written(tokenizer, scratch, release), checkpoint, config, rows)


def _written(tokenizer: Tokenizer, config: Config, release: Tiktoken) -> dict[str, bytes]:
    if tokenizer.is_tiktoken:
        return _from_tiktoken(tokenizer, config, release)
    return _from_sentencepiece(tokenizer, config)


def _from_tiktoken(tokenizer: Tokenizer, config: Config, release: Tiktoken) -> dict[str, bytes]:
    """The files for transformers. tokenizer.model stays behind: other tools would open it as sentencepiece's."""
    content = tiktoken_file.as_tokenizer_json(tokenizer.data, release.words, list(release.special), tokenizer.path)
    ends = {"bos_token": release.special[0], "eos_token": release.special[1]}
    return {"tokenizer.json": content} | tokenizer_json.settings_file(config["max_position_embeddings"], **ends)


def _from_sentencepiece(tokenizer: Tokenizer, config: Config) -> dict[str, bytes]:
    """The files for transformers. The ids that start and end a text go into the config."""
    model = sentencepiece_model.parse(tokenizer.data)
    assert model is not None
    ids, special = sentencepiece_json.own_ids(model)
    unknown = next((piece.text for piece in model.pieces if piece.kind is TokenKind.UNKNOWN), None)
    if unknown is None or not {"<s>", "</s>"} <= special.keys() or not sentencepiece_json.can_express(model):
        cause = "is a sentencepiece model of a kind that transformers cannot express, or lacks <s> and </s>"
        raise UnsupportedError(cause, file=tokenizer.path, advice="Move it away to convert without a tokenizer.")
    config.derive(bos_token_id=ids["<s>"], eos_token_id=ids["</s>"])
    content = sentencepiece_json.as_tokenizer_json(model, ids, special, unknown, tokenizer_json.Frame(before=["<s>"]))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": unknown}
    settings = tokenizer_json.settings_file(config["max_position_embeddings"], **names)
    return {NAME: tokenizer.data, "tokenizer.json": content} | settings
