"""The tokenizer of transformers for a dictionary of fairseq with each kind of BPE."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.fairseq.dictionary import END, MASK, PADDING, SPECIAL, START, UNKNOWN, Task
from compat.checkpoint.models.tokenizers import gpt2_files, sentencepiece_json, sentencepiece_model, tokenizer_json
from compat.checkpoint.models.tokenizers.gpt2_files import not_its_own
from compat.checkpoint.models.tokenizers.sentencepiece_model import TokenKind
from compat.checkpoint.models.tokenizers.tokenizer_json import BYTE_LEVEL, Frame, settings_file
from compat.checkpoint.stores import Location

_NAMES = {"bos_token": START, "eos_token": END, "pad_token": PADDING, "unk_token": UNKNOWN}
_AS_IN_TRANSLATION = Frame(after=[END])
_M2M_LANGUAGES, _FIRST_OF_M2M, _LAST_OF_M2M = 100, "__af__", "__zu__"
_VERSION = "#version: 0.2"
_LEAST_SHARE = 0.9  # of a dictionary's symbols that its BPE makes; a few may have been added since

Files = dict[str, bytes]


class InexpressibleError(Exception):
    """No tokenizer can be written. The text is the reason, and completes "because"."""


class Vocabulary(NamedTuple):
    """A model's dictionaries, as the id of each symbol."""

    source: dict[str, int]
    target: dict[str, int]
    task: Task
    languages: list[str]  # of the source and of the target
    separator: str  # which BPE codes append to a piece that does not end a word
    longest: int  # the most tokens that the model takes
    findings: Findings

    @property
    def special(self) -> dict[str, int]:
        symbols = (*SPECIAL, *self.task.languages, *self.task.appended)
        return {symbol: self.source[symbol] for symbol in symbols}

    def settings(self, **more: object) -> Files:
        """tokenizer_config.json, under its name, with fairseq's special tokens."""
        mask = {"mask_token": MASK} if MASK in self.task.appended else {}
        return settings_file(self.longest, **_NAMES, **mask, **more)

    def require_one_dictionary(self) -> None:
        if self.source != self.target:
            raise InexpressibleError("no class of transformers has two dictionaries for this kind of BPE")

    def state_assumption(self) -> None:
        if self.task.assumed is not None:
            self.findings.assume(self.task.assumed)


def _as_json(ids: dict[str, int]) -> bytes:
    return json.dumps(ids, ensure_ascii=False).encode() + b"\n"


def with_codes(vocabulary: Vocabulary, files: Sequence[Location]) -> Files:
    """The tokenizer for the codes of subword-nmt or fastBPE.

    transformers marks the end of a word, where fairseq marks all other pieces.
    """
    lines = gpt2_files.lines_of(files[0])
    if not lines or (lines[0].strip() != _VERSION and len(lines[0].split(" ")) != 3):
        raise InexpressibleError(f"{files[0].name} has the codes of subword-nmt 0.1, which transformers does not read")
    if vocabulary.task.frame != _AS_IN_TRANSLATION:
        raise InexpressibleError("transformers applies BPE codes only as the task translation does")

    def spelled(symbol: str) -> str:
        if symbol in SPECIAL:
            return symbol
        if symbol.endswith(vocabulary.separator):
            return symbol.removesuffix(vocabulary.separator)
        return f"{symbol}</w>"

    source = {spelled(symbol): number for symbol, number in vocabulary.source.items()}
    target = {spelled(symbol): number for symbol, number in vocabulary.target.items()}
    _require_codes_of(source, lines, files[0])
    return {
        "vocab-src.json": _as_json(source),
        "vocab-tgt.json": _as_json(target),
        "merges.txt": "".join(f"{line}\n" for line in lines).encode(),
        **vocabulary.settings(tokenizer_class="FSMTTokenizer", langs=vocabulary.languages, do_lower_case=False),
    }


def _require_codes_of(symbols: Iterable[str], lines: list[str], path: Location) -> None:
    """Refuse codes that are another model's, or are cut short: each symbol of several letters needs its merge."""
    made = {"".join(line.split(" ")[:2]) for line in lines}
    merged = [symbol for symbol in symbols if len(symbol.removesuffix("</w>")) > 1 and symbol not in SPECIAL]
    merged = [symbol for symbol in merged if not symbol.startswith("madeupword")]
    if sum(symbol in made for symbol in merged) < _LEAST_SHARE * len(merged):
        raise not_its_own(path)


def with_gpt2(vocabulary: Vocabulary, files: Sequence[Location]) -> Files:
    """The tokenizer for GPT-2's BPE. The dictionary's symbols are GPT-2's ids, in decimal."""
    vocabulary.require_one_dictionary()
    gpt2_ids, merges = gpt2_files.read(files[0], files[1])
    spelling = {str(number): token for token, number in gpt2_ids.items()}
    if any(symbol.isdecimal() and symbol not in spelling for symbol in vocabulary.source):
        raise not_its_own(files[0])
    ids = {spelling.get(symbol, symbol): number for symbol, number in vocabulary.source.items()}
    if lacking := sum(token not in ids for token in spelling.values() if token != "<|endoftext|>"):
        raise InexpressibleError(
            f"the dictionary lacks {lacking:,} of GPT-2's tokens, which transformers cannot express"
        )
    vocabulary.state_assumption()
    if vocabulary.task.frame == Frame([START], [END]):
        listed = "".join(f"{left} {right}\n" for left, right in merges)
        added = {str(token.pop("id")): token for token in tokenizer_json.added_tokens(vocabulary.special)}
        settings = vocabulary.settings(
            tokenizer_class="RobertaTokenizer", add_prefix_space=False, added_tokens_decoder=added
        )
        return {"vocab.json": _as_json(ids), "merges.txt": f"{_VERSION}\n{listed}".encode(), **settings}
    words = {**BYTE_LEVEL, "use_regex": True}
    outer = {"added_tokens": tokenizer_json.added_tokens(vocabulary.special), "pre_tokenizer": words, "decoder": words}
    outer["post_processor"] = tokenizer_json.framing(vocabulary.task.frame, ids)
    return {"tokenizer.json": tokenizer_json.with_merges(outer, {}, ids, merges), **vocabulary.settings()}


def with_sentencepiece(vocabulary: Vocabulary, files: Sequence[Location]) -> Files:
    """The tokenizer for a sentencepiece model.

    A piece that the dictionary lacks becomes <unk>. Only the classes that run sentencepiece itself can do that.
    """
    data = config_files.read_bytes(files[0])
    model = sentencepiece_model.parse(data)
    if model is None:
        raise DamagedError("is no sentencepiece model, or is truncated", file=files[0])
    pieces = {
        piece.text for piece in model.pieces if piece.kind in (TokenKind.NORMAL, TokenKind.USER_DEFINED, TokenKind.BYTE)
    }
    words = [symbol for symbol in vocabulary.source if symbol.startswith(sentencepiece_json.SPACE)]
    if sum(symbol in pieces for symbol in words) < _LEAST_SHARE * len(words):
        raise not_its_own(files[0])
    if (languages := _languages_of_m2m(vocabulary)) is not None:
        first = vocabulary.source[languages[0]]
        ids = {symbol: number for symbol, number in vocabulary.source.items() if number < first}
        source = {"src_lang": vocabulary.task.frame.before[0].strip("_")}
        settings = vocabulary.settings(tokenizer_class="M2M100Tokenizer", additional_special_tokens=languages, **source)
        return {"sentencepiece.bpe.model": data, "vocab.json": _as_json(ids), **settings}
    lacking = pieces - vocabulary.source.keys()
    is_expressible = not lacking and vocabulary.source == vocabulary.target and sentencepiece_json.can_express(model)
    if not is_expressible and vocabulary.task.frame == _AS_IN_TRANSLATION:
        return _as_marian(vocabulary, data)
    vocabulary.require_one_dictionary()
    if not is_expressible:
        raise InexpressibleError(
            f"the dictionary lacks {len(lacking):,} pieces of {files[0].name}, or that is of an unusual kind"
        )
    vocabulary.state_assumption()
    content = sentencepiece_json.as_tokenizer_json(
        model, vocabulary.source, vocabulary.special, UNKNOWN, vocabulary.task.frame
    )
    return {"tokenizer.json": content, **vocabulary.settings()}


def _languages_of_m2m(vocabulary: Vocabulary) -> list[str] | None:
    """The 100 languages, if the dictionary has them as M2M100Tokenizer numbers them. Otherwise None."""
    symbols, frame = list(vocabulary.source), vocabulary.task.frame
    if (
        _FIRST_OF_M2M not in vocabulary.source
        or vocabulary.source != vocabulary.target
        or not vocabulary.task.names_source
    ):
        return None
    languages = symbols[vocabulary.source[_FIRST_OF_M2M] :][:_M2M_LANGUAGES]
    are_its_own = len(languages) == _M2M_LANGUAGES and languages[-1] == _LAST_OF_M2M and frame.before[0] in languages
    return languages if are_its_own else None


def _as_marian(vocabulary: Vocabulary, model: bytes) -> Files:
    """The files for MarianTokenizer, which runs sentencepiece and then looks each piece up, as fairseq does."""
    are_apart = vocabulary.source != vocabulary.target
    files = {"source.spm": model, "target.spm": model, "vocab.json": _as_json(vocabulary.source)}
    if are_apart:
        files["target_vocab.json"] = _as_json(vocabulary.target)
    return files | vocabulary.settings(tokenizer_class="MarianTokenizer", separate_vocabs=are_apart)
