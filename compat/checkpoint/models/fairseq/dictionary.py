"""fairseq's dict.txt, from which all of its token ids come, and what each task does with it."""

import itertools
from typing import NamedTuple

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.models.tokenizers.tokenizer_json import Frame
from compat.checkpoint.stores import Location

SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")  # 0 to 3
START, PADDING, END, UNKNOWN = SPECIAL
MASK = "<mask>"
_OVERWRITE = " #fairseq:overwrite"


class Task(NamedTuple):
    """What a task appends to the dictionary, and puts around a text."""

    frame: Frame
    appended: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()  # the symbols that name one
    assumed: str | None = None
    names_source: bool = False  # a text starts with its own language


def read_symbols(path: Location) -> list[str]:
    """The symbols in the order of their ids. Each line has one, a space and a count."""
    symbols = list(SPECIAL)
    try:
        text = config_files.read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DamagedError("is no text in UTF-8", file=path) from None
    for number, line in enumerate(text.replace("\r\n", "\n").rstrip("\n ").split("\n"), 1):  # a symbol may be U+2028
        symbol, _, count = line.rstrip(" \t").removesuffix(_OVERWRITE).rpartition(" ")
        if not symbol or not count.lstrip("-").isdecimal():
            raise DamagedError(f"has no symbol and count in line {number}", file=path)
        symbols.append(symbol)
    return symbols


def task_of(settings: Settings, symbols: list[str]) -> Task | None:
    """What the task of these settings does with a dictionary. None for a task that is not known here."""
    name = settings.get("_name")
    if name in ("translation", "translation_lev"):
        return Task(Frame(after=[END]))
    if name in ("masked_lm", "multilingual_masked_lm", "denoising"):
        return Task(Frame([START], [END]), appended=(MASK,))
    if name in ("sentence_prediction", "sentence_ranking") and settings.get("init_token") in (None, 0):
        has_start = settings.get("init_token", 0) == 0  # it is None unless the training asked for it
        return Task(Frame([START] if has_start else [], [END]), appended=(MASK,))
    if name in ("language_modeling", "multilingual_language_modeling") and not settings.get("add_bos_token"):
        return Task(Frame(before=[END]))
    if name == "translation_from_pretrained_bart" and settings.get("source_lang") in listed(settings.get("langs")):
        languages = tuple(f"[{language}]" for language in listed(settings["langs"]))
        frame = Frame([START] if settings.get("prepend_bos") else [], [END, f"[{settings['source_lang']}]"])
        assumed = (
            f"The tokenizer ends each text with {frame.after[-1]}. For a target text, put its language's id there."
        )
        return Task(frame, (*languages, MASK), languages, assumed)
    if name == "translation_multi_simple_epoch":
        return _multilingual(settings, symbols)
    return None


def first_of_an_answer(settings: Settings, rows: int) -> int | None:
    """The token from which a fine-tuned mBART decodes: its target's, among the languages before the last token."""
    languages, target = listed(settings.get("langs")), settings.get("target_lang")
    if settings.get("_name") != "translation_from_pretrained_bart" or target not in languages:
        return None
    return rows - 1 - len(languages) + languages.index(str(target))


def language_pairs(settings: Settings) -> list[list[str]]:
    """The pairs of a multilingual task, as in [["en", "de"]]."""
    return [pair.split("-") for pair in listed(settings.get("lang_pairs")) if pair.count("-") == 1]


def _multilingual(settings: Settings, symbols: list[str]) -> Task | None:
    """The task of M2M-100 and NLLB, which has a symbol for each language, and may start a text with one."""
    pairs = language_pairs(settings)
    side, is_mbarts = settings.get("encoder_langtok"), settings.get("lang_tok_style") == "mbart"
    if not pairs or settings.get("lang_tok_replacing_bos_eos") or side not in (None, "src", "tgt"):
        return None
    spelled = "[{}]" if is_mbarts else "__{}__"
    codes = listed(settings.get("langs")) or sorted(set(itertools.chain(*pairs)))
    languages, known = tuple(map(spelled.format, codes)), set(symbols)
    appended = tuple(symbol for symbol in (*languages, *([MASK] if is_mbarts else [])) if symbol not in known)
    if side is None:
        return Task(Frame(after=[END]), appended, languages)
    source, target = settings.get("source_lang") or pairs[0][0], settings.get("target_lang") or pairs[0][1]
    token = spelled.format(source if side == "src" else target)
    assumed = f"The tokenizer starts each text with {token}. For another language, put its id in that place."
    return Task(Frame([token], [END]), appended, languages, assumed, side == "src") if token in languages else None


def listed(value: object) -> list[str]:
    """The items of a setting, which is a list or text with commas."""
    if isinstance(value, str):
        value = value.split(",")
    return [str(item).strip() for item in value] if isinstance(value, list | tuple) else []
