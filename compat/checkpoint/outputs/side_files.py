"""The files that a model's folder holds beside its weights: the config, the tokenizer, a chat template.

The weights' notes list those that were written with them. That tells them from the ones that the user put there.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.notes import Notes, digest_of, of_side_files
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import CheckpointError, DestinationError, listing
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import GivenConfig
from compat.checkpoint.models.config_files import CHAT_TEMPLATES, GENERATION, PROCESSOR_FILES
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.generation import lacks_token, tokens_past
from compat.checkpoint.models.tokenizers.files import (
    TIKTOKEN,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    settings_in,
    token_count,
)
from compat.checkpoint.models.tokenizers.tokenizer_json import WRITTEN_BY_US
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.sources.survey.listing import Folders
from compat.checkpoint.sources.survey.side_files import SideFiles
from compat.checkpoint.stores import Location

_OF_0_6 = (TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")


def beside_config(checkpoint: Checkpoint, given: GivenConfig) -> dict[str, Location]:
    """The files in the folder of the user's config."""
    files = {} if given.folder is None else SideFiles(Folders()).in_folder(given.folder)
    if config_files.CONFIG in files:
        config_files.taken(checkpoint.origin, files[config_files.CONFIG])
    return files


def notes_of(files: dict[str, bytes], given: GivenConfig) -> Notes:
    """The notes for the side files that an output owns. One that it took from its destination keeps its owner."""
    *others, _ = files
    owned = dict(files)
    if given.folder is not None and given.ours_in_folder is not None:
        for name in others:
            is_there = (given.folder / name).is_file() and config_files.read_bytes(given.folder / name) == files[name]
            if is_there and given.ours_in_folder.get(name) != digest_of(files[name]):
                del owned[name]
    return of_side_files(owned)


def of_export(export: Export, config_name: str) -> dict[str, bytes]:
    """The files by name, with the config last."""
    return {**export.files, config_name: config_files.as_json(export.config)}


def added_to(plan: OutputPlan, files: dict[str, bytes]) -> OutputPlan:
    """The plan with its side files. The config comes last, because a model's tool opens no folder without it."""
    *others, config = (PlannedFile.of_bytes(name, data) for name, data in files.items())
    return replace(plan, files=[*others, *plan.files, config], side_files=files)


def _tokenizer_names(plan: OutputPlan) -> Sequence[str]:
    """The files that the format's tool takes for the tokenizer."""
    return TOKENIZER_FILES if "config.json" in plan.side_files else ("tokenizer.model",)


def _has_tokenizer(plan: OutputPlan) -> bool:
    return not plan.side_files.keys().isdisjoint(_tokenizer_names(plan))


def replaced(folder: Location, names: Sequence[str], plan: OutputPlan, old_notes: Notes, rivals: Notes) -> list[str]:
    """Of the side files in a folder, those that go when the plan's come. Refuses where the user's cannot stay.

    `rivals` are the notes of an output of another format in the same folder, which needs its own files.
    """
    *written, config_name = plan.side_files
    tokenizer = [name for name in _tokenizer_names(plan) if name in names]
    concerned = {*written, *tokenizer, *old_notes.side_files} - {config_name}
    contents = {}
    for name in names:
        if name in concerned and (folder / name).is_file():
            contents[name] = config_files.read_bytes(folder / name)
    of_the_user = _of_the_user(contents, plan, old_notes, rivals)
    if set(of_the_user) & set(tokenizer):  # the files of a tokenizer work only together
        of_the_user = list(dict.fromkeys([*of_the_user, *tokenizer]))
    for name in of_the_user:
        if name in written or (name in tokenizer and _has_tokenizer(plan)):
            raise DestinationError(
                f"has {name} of a tokenizer or a model that this command did not write, and the source brings its own",
                advice=f"Move {listing(of_the_user, None)} out of the folder, or choose another path.",
            )
    going = _not_needed_by(rivals, [name for name in contents if name not in of_the_user], plan)
    staying = {name: contents[name] for name in tokenizer if name not in going}
    if problem := next(_tokenizer_problems(staying, plan), None):
        advice = "Move the tokenizer's files out of the folder, or choose another path."
        raise DestinationError(f"has a tokenizer that would stay, and cannot be this model's: {problem}", advice=advice)
    has_old_generation = GENERATION in names and GENERATION not in going and config_files.CONFIG in plan.side_files
    if has_old_generation and (problem := _generation_problem(folder, plan)):
        cause = f"has a {GENERATION} that would stay, and cannot be this model's: {problem}"
        raise DestinationError(cause, advice="Move that file out of the folder, or choose another path.")
    if hiding := _hiding(folder, [name for name in names if name not in going], plan):
        cause = f"has a {hiding[0]} that would stay, and take the place of the source's template or processor"
        raise DestinationError(cause, advice=f"Move {listing(hiding, None)} out of the folder, or choose another path.")
    return going


def _hiding(folder: Location, names: Sequence[str], plan: OutputPlan) -> list[str]:
    """Those of the files that are not the plan's, and that transformers may prefer to its template or its processor."""
    has_processor = not plan.side_files.keys().isdisjoint(PROCESSOR_FILES)
    hiding = []
    for name in names:
        if name in plan.side_files:
            continue
        is_other_template = name in CHAT_TEMPLATES and _hides_the_template(folder / name, plan)
        if is_other_template or (has_processor and name in PROCESSOR_FILES):
            hiding.append(name)
    return hiding


def _hides_the_template(file: Location, plan: OutputPlan) -> bool:
    """Whether the plan has another chat template than this file, which a tokenizer or a processor would prefer."""
    template = settings_in(plan.side_files).get("chat_template")
    if template and isinstance(template, str):
        return template.encode(errors="replace") != config_files.read_bytes(file)
    return bool(template) or not plan.side_files.keys().isdisjoint(CHAT_TEMPLATES)


def _of_the_user(contents: Mapping[str, bytes], plan: OutputPlan, old_notes: Notes, rivals: Notes) -> list[str]:
    """The files whose content would be lost: no conversion wrote them so, and they are not merely damaged."""
    are_of_0_6 = _are_of_0_6(contents, old_notes)
    names = []
    for name, data in contents.items():
        is_noted = digest_of(data) in (old_notes.side_files.get(name), rivals.side_files.get(name))
        is_ours = is_noted or data == plan.side_files.get(name) or (are_of_0_6 and name in _OF_0_6)
        is_junk = name in plan.side_files and token_count(name, data) is None and not _may_be_edited(name, data, plan)
        if not is_ours and not is_junk:
            names.append(name)
    return names


def _not_needed_by(rivals: Notes, names: list[str], plan: OutputPlan) -> list[str]:
    """Those of the files that another output in the folder can spare, or gets again with the same content."""
    for name in names:
        is_shared = name in rivals.side_files and name in plan.side_files
        if is_shared and digest_of(plan.side_files[name]) != rivals.side_files[name]:
            raise DestinationError(f"holds another model, which needs its own {name}", advice="Choose another path.")
    return [name for name in names if name in plan.side_files or name not in rivals.side_files]


def _may_be_edited(name: str, data: bytes, plan: OutputPlan) -> bool:
    """Whether a file that no tool reads is somebody's work, and not just cut short or overwritten."""
    return name.endswith(".json") and data.strip().endswith(b"}") and not plan.side_files[name].startswith(data)


def require_a_models_config(config: Location) -> None:
    """Refuse to replace a file that only has a config's name, such as a project's settings."""
    with contextlib.suppress(CheckpointError):
        if not {"model_type", "dim"}.isdisjoint(config_files.read_object(config)):
            return
    cause = f"has a {config.name} that describes no model, and the output has a file of that name"
    raise DestinationError(cause, advice="Move it out of the folder, or choose another path.")


def _generation_problem(folder: Location, plan: OutputPlan) -> str | None:
    """Why the folder's settings for generating cannot be those of the plan's model. None if they can."""
    with contextlib.suppress(CheckpointError):
        settings, rows = config_files.read_object(folder / GENERATION), _vocabulary_of(plan)
        if rows is not None and (problem := next(tokens_past(settings, rows), None)):
            return problem
        end = json.loads(plan.side_files[config_files.CONFIG]).get("eos_token_id")
        old_end = config_files.read_object(folder / config_files.CONFIG).get("eos_token_id")
        if end != old_end and lacks_token(settings, "eos_token_id", end):  # if they are equal, the user chose it
            return f"its eos_token_id is {settings['eos_token_id']}, and the model's {end}"
    return None


def _are_of_0_6(contents: Mapping[str, bytes], old_notes: Notes) -> bool:
    """Whether a tokenizer is as 0.6.0 wrote it. That release kept no notes, and marked the tokenizer's settings."""
    with contextlib.suppress(LookupError, RecursionError, ValueError):
        settings = _object_in(contents[TOKENIZER_CONFIG])
        is_unedited = config_files.as_json(settings) == contents[TOKENIZER_CONFIG] and "chat_template" not in settings
        return not old_notes.side_files and WRITTEN_BY_US.items() <= settings.items() and is_unedited
    return False


def _tokenizer_problems(contents: Mapping[str, bytes], plan: OutputPlan) -> Iterator[str]:
    """Why these files cannot be the tokenizer of the plan's model."""
    rows = _vocabulary_of(plan)
    for name, data in contents.items():
        count = token_count(name, data)
        if count is None:
            yield f"{name} is not a tokenizer's file"
        elif rows is not None and count > rows:
            yield f"{name} has {count:,} tokens, and the model {rows:,}"


def _vocabulary_of(plan: OutputPlan) -> int | None:
    """The number of tokens that the plan's model has, if its config or its embedding tells."""
    config = json.loads(list(plan.side_files.values())[-1])
    size = config.get("vocab_size", config.get("src_vocab_size"))
    if size == -1 and plan.content is not None:  # Meta's code then asks the tokenizer
        return plan.content.weights["tok_embeddings.weight"].shape[0]
    return size if type(size) is int else None


def differences(folder: Location, plan: OutputPlan, notes: Notes) -> Iterator[str]:
    """How the side files in a folder differ from the plan's, and from those that were written with its weights."""
    contents: dict[str, bytes] = {}
    tokenizer = [name for name in _tokenizer_names(plan) if (folder / name).exists()]
    for name in dict.fromkeys([*plan.side_files, *notes.side_files, *tokenizer]):
        try:
            contents[name] = config_files.read_bytes(folder / name)
        except CheckpointError as error:
            yield f"{name} {error.cause}"
    may_have_metas_file = _are_of_0_6(contents, notes) or (folder / config_files.PARAMS).exists()
    unnoted = [name for name in (*CHAT_TEMPLATES, *PROCESSOR_FILES) if name not in notes.side_files]
    for name in _hiding(folder, [name for name in unnoted if (folder / name).is_file()], plan):
        yield f"{name} is not expected, and would take the place of the source's template or processor"
    for name, data in contents.items():
        if name in plan.side_files:
            texts = list(file_differences(name, plan.side_files[name], data))
            # Where the plan's config was taken from the output, only the notes can show that it has changed.
            is_as_written = notes.side_files.get(name) in (None, digest_of(data), digest_of(plan.side_files[name]))
            yield from texts or ([] if is_as_written else [f"{name} has changed since it was written"])
        elif name in notes.side_files:
            if digest_of(data) != notes.side_files[name]:
                yield f"{name} has changed since it was written"
        elif name == config_files.SENTENCEPIECE and TIKTOKEN.match(data) and may_have_metas_file:
            continue  # transformers passes it over
        elif _has_tokenizer(plan):
            yield f"{name} is not expected, and would be part of the tokenizer"
        else:
            yield from _tokenizer_problems({name: data}, plan)


def file_differences(name: str, expected: bytes, actual: bytes) -> Iterator[str]:
    """How a file differs from what is expected. JSON is compared entry by entry, and any other file as bytes."""
    if expected == actual:
        return
    try:
        wanted, stored = _object_in(expected), _object_in(actual)
    except (RecursionError, ValueError):
        yield f"{name} differs"
        return
    for key, value in wanted.items():
        if key not in stored:
            yield f"{name}: {key} is missing"
        elif stored[key] != value:
            yield f"{name}: {key} is {stored[key]!r:.80}, not {value!r:.80}"
    yield from (f"{name}: {key} is not expected" for key in stored if key not in wanted)


def _object_in(data: bytes) -> dict[str, Any]:
    content = json.loads(data)
    if not isinstance(content, dict):
        raise ValueError("it is no object")
    return content
