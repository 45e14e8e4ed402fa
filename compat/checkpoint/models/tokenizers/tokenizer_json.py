"""The parts of a tokenizer.json, which the class PreTrainedTokenizerFast takes as it is in every release."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from compat.checkpoint.models.config_files import as_json

Json = dict[str, Any]

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
WRITTEN_BY_US = {"converted_by": "compat"}  # in tokenizer_config.json

_quoted = json.JSONEncoder(ensure_ascii=False).encode


class Frame(NamedTuple):
    """The special tokens that stand before and after every text."""

    before: Sequence[str] = ()
    after: Sequence[str] = ()


def added_tokens(special: Mapping[str, int]) -> list[Json]:
    """The entries of the special tokens. A mask takes the space before it, since it stands for a whole word."""
    tokens = []
    for token in sorted(special, key=special.__getitem__):
        flags = {"single_word": False, "lstrip": token == "<mask>", "rstrip": False, "normalized": False}
        tokens.append({"id": special[token], "content": token, **flags, "special": True})
    return tokens


def framing(frame: Frame, ids: Mapping[str, int]) -> Json:
    """The post-processor. Between a pair of texts that both end in a token, fairseq has that token twice."""

    def framed(name: str, kind: int, before: Sequence[str]) -> list[Json]:
        start = [{"SpecialToken": {"id": token, "type_id": kind}} for token in before]
        end = [{"SpecialToken": {"id": token, "type_id": kind}} for token in frame.after]
        return [*start, {"Sequence": {"id": name, "type_id": kind}}, *end]

    second = framed("B", 0, frame.after[:1]) if frame.before and frame.after else framed("B", 1, frame.before)
    tokens = (*frame.before, *frame.after)
    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0, frame.before),
        "pair": framed("A", 0, frame.before) + second,
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in tokens},
    }


def with_merges(outer: Json, model: Json, ids: Mapping[str, int], merges: Iterable[tuple[str, str]]) -> bytes:
    """The file of a BPE tokenizer. Its tables are written entry by entry, since lists of them take much memory."""
    out = io.BytesIO()
    out.write(json.dumps({"version": "1.0", **outer}).removesuffix("}").encode())
    out.write(f', "model": {json.dumps({"type": "BPE", **model}).removesuffix("}")}, "vocab": {{'.encode())
    _write_list(out, (f"{_quoted(token)}: {number}" for token, number in ids.items()))
    out.write(b'}, "merges": [')
    # Older releases read a merge only as text, which cannot hold a space.
    as_pairs = any(" " in token for token in ids)
    _write_list(out, (_quoted(pair if as_pairs else " ".join(pair)) for pair in merges))
    out.write(b"]}}\n")
    return out.getvalue()


def _write_list(out: io.BytesIO, entries: Iterable[str]) -> None:
    for position, entry in enumerate(entries):
        out.write((",\n" if position else "\n").encode() + entry.encode())


def settings_file(longest: int, **settings: Any) -> dict[str, bytes]:
    """tokenizer_config.json, under its name. `longest` is the most tokens that the model takes."""
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if settings.get("tokenizer_class") is None:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    return {"tokenizer_config.json": as_json({**WRITTEN_BY_US, "model_max_length": longest, **usual, **settings})}
