"""The side files that 0.6.0 wrote into a model's folder, where they differ from today's. Its folders still verify."""

import contextlib
import copy
import json
from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import entries_of
from compat.checkpoint.models.config_files import CONFIG, PARAMS, SENTENCEPIECE
from compat.checkpoint.models.llama.params import LLAMA_2_THETA
from compat.checkpoint.models.tokenizers.files import TOKENIZER_CONFIG, TOKENIZER_FILES
from compat.checkpoint.options import Writing
from compat.checkpoint.stores import Location

_WITHOUT_TOKENIZER = ("m2m_100", "mbart", "xglm", "nllb-moe")
_OF_SENTENCEPIECE = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "add_eos_token": False,
    "legacy": False,
}


def without_borrowing(writing: Writing) -> Writing:
    """The options as 0.6.0 took them: it read the file of `--config`, and none beside it."""
    entries = copy.copy(entries_of(writing.config))
    entries.folder = None
    return replace(writing, config=entries)


def expected_files(folder: Location, todays: dict[str, bytes], findings: Findings) -> dict[str, bytes]:
    """The side files to expect beside weights without notes: 0.6.0's where the folder has those, and else today's."""
    files = dict(todays)
    with contextlib.suppress(CheckpointError):  # the comparison names a file that cannot be read
        if CONFIG in files:
            _for_transformers(folder, files, findings)
        elif config_files.read_object(folder / PARAMS).get("rope_theta") == LLAMA_2_THETA:
            files[PARAMS] = config_files.as_json({"rope_theta": LLAMA_2_THETA} | json.loads(files[PARAMS]))
    return files


def _for_transformers(folder: Location, files: dict[str, bytes], findings: Findings) -> None:
    """Change `files` into those that 0.6.0 wrote for transformers, as far as the folder shows that form."""
    config = json.loads(files[CONFIG])
    if "architectures" not in config_files.read_object(folder / CONFIG):
        config.pop("architectures", None)
        files[CONFIG] = config_files.as_json(config)
    if TOKENIZER_CONFIG not in files:
        return
    if config["model_type"] in _WITHOUT_TOKENIZER and set(folder.names()).isdisjoint(TOKENIZER_FILES):
        for name in TOKENIZER_FILES:
            files.pop(name, None)
        findings.notice("The folder has no tokenizer, as 0.6.0 wrote it. Convert again to get one.")
    elif set(folder.names()).intersection(TOKENIZER_FILES) == {SENTENCEPIECE} and "tokenizer.json" in files:
        del files[TOKENIZER_CONFIG], files["tokenizer.json"]
        findings.notice(f"The folder has only {SENTENCEPIECE}, which transformers misreads. Convert again.")
    elif SENTENCEPIECE in files and not (folder / "tokenizer.json").exists():
        settings = json.loads(files[TOKENIZER_CONFIG]) | _OF_SENTENCEPIECE
        settings.pop("model_input_names", None)
        if config_files.read_object(folder / TOKENIZER_CONFIG) == settings:
            files[TOKENIZER_CONFIG] = config_files.as_json(settings)
            files.pop("tokenizer.json", None)
            findings.notice(
                "The tokenizer is that of 0.6.0, with which transformers 5 cuts runs of spaces wrongly. Convert again."
            )
