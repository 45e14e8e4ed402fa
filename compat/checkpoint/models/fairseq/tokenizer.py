"""Find fairseq's dictionary and its BPE beside a checkpoint, and write the tokenizer that gives the same ids."""

import itertools
from collections.abc import Callable, Iterable, Sequence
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

_Write = Callable[[Vocabulary, Sequence[Location]], subwords.Files]


class Rows(NamedTuple):
    """The numbers of rows of the encoder's embedding and of the decoder's."""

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
    """The files of the tokenizer that gives the dictionary's ids. Raises `InexpressibleError` if there is none."""
    paths = [_dictionary(checkpoint, settings, side) for side in ("source", "target")]
    symbols = [dictionary.read_symbols(path) for path in paths]
    separator = str(section_of(checkpoint, "bpe").get("bpe_separator") or "@@")
    write, files = _kind_of_bpe(checkpoint, symbols[0], separator, paths[0])
    if settings.get("lang_dict") and not settings.get("fixed_dictionary"):  # it has the order of the languages' ids
        files.append(_required(_beside(checkpoint, [settings["lang_dict"]]), "file of its lang_dict"))
        settings = settings | {"langs": config_files.read_bytes(files[-1]).decode("utf-8-sig", "replace").split()}
    task = dictionary.task_of(settings, symbols[0])
    if task is None:
        raise InexpressibleError(f"it is not known how the task {settings['_name']} with these settings frames a text")
    source_ids = _ids([*symbols[0], *task.appended], rows.source, paths[0])
    target_ids = _ids([*symbols[1], *task.appended], rows.target, paths[1])
    languages = [str(settings.get(f"{side}_lang") or side) for side in ("source", "target")]
    longest = config["max_position_embeddings"] - (2 if config["type_vocab_size"] else 0)  # RoBERTa counts two more
    written = write(Vocabulary(source_ids, target_ids, task, languages, separator, longest, checkpoint.findings), files)
    for path in (*paths, *files):
        config_files.taken(checkpoint.origin, path)
    return written


def _kind_of_bpe(
    checkpoint: Checkpoint, symbols: list[str], separator: str, path: Location
) -> tuple[_Write, list[Location]]:
    """The writer for the dictionary's BPE, and that BPE's files. The symbols tell, also where the settings do not."""
    settings = section_of(checkpoint, "bpe")
    if any(symbol.startswith(SPACE) for symbol in symbols):
        return subwords.with_sentencepiece, [_required(_sentencepiece_model(checkpoint), "sentencepiece model")]
    if sum(symbol.isdecimal() for symbol in symbols) > len(symbols) / 2:
        ids = _beside(checkpoint, [settings.get("gpt2_encoder_json"), "encoder.json"])
        merges = _beside(checkpoint, [settings.get("gpt2_vocab_bpe"), "vocab.bpe"])
        return subwords.with_gpt2, [_required(ids, "encoder.json"), _required(merges, "vocab.bpe")]
    if any(symbol.endswith(separator) for symbol in symbols):
        _require_moses(checkpoint)
        codes = _beside(checkpoint, [settings.get("bpe_codes"), "bpecodes", "code", "codes", "bpe.codes"])
        return subwords.with_codes, [_required(codes, "file of BPE codes")]
    raise InexpressibleError(f"{path.name} has the symbols of no known BPE")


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
    """The dictionary of the source or the target. All languages of a multilingual model have the same one."""
    languages = [settings.get(f"{side}_lang"), *itertools.chain(*dictionary.language_pairs(settings))]
    names = [f"dict.{language}.txt" for language in languages]
    path = _beside(checkpoint, [settings.get("fixed_dictionary"), *names, "dict.txt"])
    return _required(path, "dict.txt or dict.LANG.txt")


def _sentencepiece_model(checkpoint: Checkpoint) -> Location | None:
    models = [name for name in checkpoint.origin.side_files if name.endswith(".model") and "/" not in name]
    stated = section_of(checkpoint, "bpe").get("sentencepiece_model")
    return _beside(checkpoint, [stated, *_SENTENCEPIECE_NAMES, *(models if len(models) == 1 else ())])


def _beside(checkpoint: Checkpoint, paths: Iterable[object]) -> Location | None:
    """The first of these files that is there.

    The settings have the paths of the training machine, so only their last parts count.
    """
    names = (PureWindowsPath(path).name for path in paths if isinstance(path, str))  # it knows both kinds of slash
    candidates = (checkpoint.origin.side_files.get(name) for name in names)
    return next((path for path in candidates if path is not None and not path.is_folder()), None)


def _required(path: Location | None, what: str) -> Location:
    if path is None:
        raise InexpressibleError(f"there is no {what} beside the weights")
    return path
