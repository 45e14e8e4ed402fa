"""Find fairseq's dictionary and its BPE beside a checkpoint, and write the tokenizer that gives the same ids."""

import itertools
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models import carried_files, config_files
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.fairseq import dictionary, subwords
from compat.checkpoint.models.fairseq.subwords import InexpressibleError, Vocabulary
from compat.checkpoint.models.fairseq_settings import Settings, section_of
from compat.checkpoint.models.tokenizers.sentencepiece_json import SPACE
from compat.checkpoint.stores import Location

_SENTENCEPIECE_NAMES = ("sentencepiece.bpe.model", "sentence.bpe.model", "spm.model")


class Rows(NamedTuple):
    """Of the embeddings."""

    source: int
    target: int


def files_for(checkpoint: Checkpoint, config: Config, rows: Rows, usual_task: str | None = None) -> dict[str, bytes]:
    """The tokenizer's files, and those that go with them. Where it cannot be written, a notice says why."""
    task = {"_name": usual_task} | section_of(checkpoint, "task")
    if (first := dictionary.first_of_an_answer(task, rows.target)) is not None:
        config.derive(decoder_start_token_id=first)
    others = carried_files.for_translated(checkpoint, config, rows.target)
    if carried_files.has_tokenizer_beside_the_weights(checkpoint):
        return carried_files.tokenizer(checkpoint, config, max(rows)) | others
    try:
        return _written(checkpoint, config, rows, task) | others
    except InexpressibleError as reason:
        if carried_files.has_tokenizer_of_transformers(checkpoint):
            checkpoint.findings.assume(
                f"The tokenizer beside the config has this model's ids. None could be written, because {reason}."
            )
            return carried_files.tokenizer(checkpoint, config, max(rows)) | others
        checkpoint.findings.notice(f"The output has no tokenizer, because {reason}.")
        return others


def is_sentencepiece(checkpoint: Checkpoint) -> bool:
    return section_of(checkpoint, "bpe").get("_name") == "sentencepiece" or _sentencepiece_model(checkpoint) is not None


def _written(checkpoint: Checkpoint, config: Config, rows: Rows, settings: Settings) -> dict[str, bytes]:
    """The symbols show which kind of BPE made them, also where the settings do not say."""
    paths = [_dictionary(checkpoint, settings, side) for side in ("source", "target")]
    symbols = [dictionary.read_symbols(path) for path in paths]
    bpe = section_of(checkpoint, "bpe")
    separator = str(bpe.get("bpe_separator") or "@@")
    if any(symbol.startswith(SPACE) for symbol in symbols[0]):
        write, files = subwords.with_sentencepiece, [_required(_sentencepiece_model(checkpoint), "sentencepiece model")]
    elif sum(symbol.isdecimal() for symbol in symbols[0]) > len(symbols[0]) / 2:
        names = (("gpt2_encoder_json", "encoder.json"), ("gpt2_vocab_bpe", "vocab.bpe"))
        write, files = (
            subwords.with_gpt2,
            [_required(_beside(checkpoint, [bpe.get(key), name]), name) for key, name in names],
        )
    elif any(symbol.endswith(separator) for symbol in symbols[0]):
        _require_moses(checkpoint)
        codes = _beside(checkpoint, [bpe.get("bpe_codes"), "bpecodes", "code", "codes", "bpe.codes"])
        write, files = subwords.with_codes, [_required(codes, "file of BPE codes")]
    else:
        raise InexpressibleError(f"{paths[0].name} has the symbols of no known BPE")
    if settings.get("lang_dict") and not settings.get("fixed_dictionary"):  # it has the order of the languages' ids
        files.append(_required(_beside(checkpoint, [settings["lang_dict"]]), "file of its lang_dict"))
        settings = settings | {"langs": config_files.read_bytes(files[-1]).decode("utf-8-sig", "replace").split()}
    task = dictionary.task_of(settings, symbols[0])
    if task is None:
        raise InexpressibleError(f"it is not known how the task {settings['_name']} with these settings frames a text")
    ids = [_ids([*own, *task.appended], count, path) for own, count, path in zip(symbols, rows, paths, strict=True)]
    languages = [str(settings.get(f"{side}_lang") or side) for side in ("source", "target")]
    longest = config["max_position_embeddings"] - (2 if config["type_vocab_size"] else 0)  # RoBERTa counts two more
    written = write(Vocabulary(ids[0], ids[1], task, languages, separator, longest, checkpoint.findings), files)
    for path in (*paths, *files):
        config_files.taken(checkpoint.origin, path)
    return written


def _ids(symbols: list[str], rows: int, path: Location) -> dict[str, int]:
    if len(symbols) != rows:
        raise MismatchError(
            f"cannot be this model's dictionary: it gives its tokenizer {len(symbols):,} tokens, and the embedding has "
            f"{rows:,} rows",
            file=path,
            advice="Put the dictionary of the training data in its place, or move it away to convert without one.",
        )
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    if len(ids) < rows:
        raise InexpressibleError(f"{path.name} has a symbol twice")
    return ids


def _require_moses(checkpoint: Checkpoint) -> None:
    settings = section_of(checkpoint, "tokenizer")
    if (
        settings.get("_name") not in (None, "moses")
        or settings.get("moses_no_dash_splits")
        or settings.get("moses_no_escape")
    ):
        raise InexpressibleError("transformers applies BPE codes only after Moses with its usual settings")
    checkpoint.findings.assume(
        "Before the BPE, Moses normalises the punctuation and cuts the text into words, as for the data of WMT. "
        "transformers always does both."
    )


def _dictionary(checkpoint: Checkpoint, settings: Settings, side: str) -> Location:
    """All languages of a multilingual model have the same dictionary."""
    languages = [settings.get(f"{side}_lang"), *itertools.chain(*dictionary.language_pairs(settings))]
    names = [f"dict.{language}.txt" for language in languages]
    found = _beside(checkpoint, [settings.get("fixed_dictionary"), *names, "dict.txt"])
    return _required(found, "dict.txt or dict.LANG.txt")


def _sentencepiece_model(checkpoint: Checkpoint) -> Location | None:
    models = [name for name in checkpoint.origin.side_files if name.endswith(".model") and "/" not in name]
    stated = section_of(checkpoint, "bpe").get("sentencepiece_model")
    return _beside(checkpoint, [stated, *_SENTENCEPIECE_NAMES, *(models if len(models) == 1 else ())])


def _beside(checkpoint: Checkpoint, paths: Iterable[object]) -> Location | None:
    """The settings have the paths of the training machine, so only their last parts count."""
    names = (PureWindowsPath(path).name for path in paths if isinstance(path, str))  # it knows both kinds of slash
    found = (checkpoint.origin.side_files.get(name) for name in names)
    return next((path for path in found if path is not None and not path.is_folder()), None)


def _required(path: Location | None, what: str) -> Location:
    if path is None:
        raise InexpressibleError(f"there is no {what} beside the weights")
    return path
