"""The config of an output: what the source's files say, what has to be assumed, and the user's entries over both."""

import ast
import copy
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError, UnsupportedError
from compat.checkpoint.models import config_files, releases
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location, StorageOptions, locate
from compat.checkpoint.stores.tar import through_archive

Entries = dict[str, Any]  # a key with dots leads into a nested dict
Given = Mapping[str, Any] | str | os.PathLike[str]

MOST_LAYERS = 10_000  # far above real use; a table of shapes is built for each

_YES_OR_NO = ("true", "false", "yes", "no", "on", "off", "y", "n")
_ENTRY = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)


class GivenConfig(dict[str, Any]):
    """The entries of `--config`, with where they came from."""

    typed: frozenset[str] = frozenset()  # the keys that were given one by one, and so may be misspelt
    incidental: frozenset[str] = frozenset()  # the keys whose values only came along with a model's whole config
    folder: Location | None = None  # of the last file that was a model's whole config
    # If that folder is the destination: the digests of the files in it that a conversion wrote, by name.
    ours_in_folder: Mapping[str, str] | None = None

    def only(self, keys: Collection[str]) -> "GivenConfig":
        """Some of the entries, which still know where they came from."""
        chosen = GivenConfig({key: value for key, value in self.items() if key in keys})
        chosen.typed, chosen.incidental, chosen.folder = self.typed, self.incidental, self.folder
        return chosen


def entries_of(given: Given | Iterable[Given] | None, storage_options: StorageOptions = None) -> GivenConfig:
    """The entries of `--config`: dicts, KEY=VALUE, JSON files and folders, of which the later ones win."""
    if isinstance(given, GivenConfig):
        return given
    merged = GivenConfig()
    for item in [given] if isinstance(given, Mapping | str | os.PathLike) else given or ():
        entries, file = _read(item, storage_options)
        is_whole = ("model_type" in entries and len(entries) > 1) or {"dim", "n_heads"} <= entries.keys()
        if file is None and not is_whole:
            _require_plain_words(entries)
            merged.typed |= entries.keys()
        if is_whole:
            merged.typed -= entries.keys()
        if file is not None and is_whole:
            merged.folder = file.parent
        entries = releases.for_both(entries)
        if isinstance(labels := entries.get("id2label"), dict) and "label2id" not in entries and not is_whole:
            entries["label2id"] = {str(label): _value(number) for number, label in labels.items()}
        for key in (*_outdated_by(entries, merged), *entries):
            merged.pop(key, None)
        merged.update(entries)
        merged.incidental = merged.incidental.union(entries) if is_whole else merged.incidental.difference(entries)
    return merged


def _outdated_by(later: Entries, earlier: Entries) -> list[str]:
    """The earlier keys that later entries replace, although those are spelled differently."""
    outdated = [key for key in earlier if "." in key and key.partition(".")[0] in later]
    if _sets_rope_in_the_older_form(later):
        outdated.append("rope_parameters")
    return outdated


def _sets_rope_in_the_older_form(entries: Entries) -> bool:
    """transformers 5 would prefer any `rope_parameters` to such entries, so that key has to go."""
    return "rope_parameters" not in entries and any(map(releases.is_older_rope_key, entries))


def _read(item: Given, storage_options: StorageOptions) -> tuple[Entries, Location | None]:
    """The entries of one item, and the file that they are from, if any."""
    if isinstance(item, Mapping):
        return json.loads(json.dumps(dict(item))), None  # it raises TypeError for what no config can hold
    match = _ENTRY.fullmatch(item) if isinstance(item, str) else None
    if match is not None and not os.path.exists(item):
        return {match[1]: _value(match[2])}, None
    path = through_archive(locate(item, storage_options))
    if path.is_folder():
        has_only_params = (path / config_files.PARAMS).exists() and not (path / config_files.CONFIG).exists()
        path /= config_files.PARAMS if has_only_params else config_files.CONFIG
    return config_files.read_object(path), path


def _value(text: str) -> Any:
    """The value that follows KEY=, read as JSON, or else as Python spells it, or else as text."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false", "null") else text)
    except ValueError:
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (SyntaxError, TypeError, ValueError):
            return text


def _require_plain_words(entries: Entries) -> None:
    """Refuse words such as "no" and "off". As text, they would count as true."""
    for key, value in entries.items():
        if isinstance(value, str) and value.lower() in _YES_OR_NO:
            raise ValueError(f"{option('config')} has the text {value!r} for {key}: write true or false")


class Config:
    """A config in the making: the entries that are derived from the files, under those that the user gave.

    A family fills it with `derive`, `require` and `assume`. Reading a key gives the user's value, if there is one.
    """

    def __init__(self, given: GivenConfig, findings: Findings) -> None:
        self.given, self._findings = releases.for_both(given), findings
        self.typed, self.incidental = given.typed, given.incidental
        self.assumed: set[str] = set()  # the keys of those derived entries that the files do not state
        self.required: set[str] = set()  # the keys of those that were set with `require`
        self._derived: Entries = {}

    @property
    def entries(self) -> Entries:
        """The whole config, as it is written."""
        entries = copy.deepcopy(self._derived)
        for key, value in self.given.items():
            holder = entries
            *outer, inner = key.split(".")
            for name in outer:
                holder[name] = dict(holder[name]) if isinstance(holder.get(name), dict) else {}
                holder = holder[name]
            holder[inner] = value
        if _sets_rope_in_the_older_form(self.given):
            entries.pop("rope_parameters", None)
        has_other_type = "model_type" in self._derived and entries["model_type"] != self._derived["model_type"]
        if has_other_type and "architectures" not in self.given:
            entries.pop("architectures", None)
        return entries

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, self._derived.get(key))

    @property
    def derived(self) -> Entries:
        return self._derived

    def is_given(self, key: str) -> bool:
        return key in self.given or key.partition(".")[0] in self.given

    def derive(self, **entries: Any) -> None:
        """Set entries that the files state, or that the architecture fixes."""
        self._derived |= entries

    def require(self, key: str, value: Any, saved_as: str) -> None:
        """Set an entry that changes the logits.

        If the files lack it under the name `saved_as`, the user must give it. If they have it, a whole config that says
        otherwise is refused.
        """
        if value is None and not self.is_given(key):
            raise MissingError(f"does not say its {saved_as}", advice=f"Pass it with {option('config', {key: ...})}.")
        self._derived[key] = value
        self.required.add(key)
        if value is None:
            self.assumed.add(key)

    def assume(self, key: str, value: Any, why: str) -> None:
        """Set an entry that the files cannot tell to its published value, and say so in the report."""
        self.assumed.add(key)
        if "." not in key:
            self._derived[key] = value
        if not self.is_given(key):
            self._findings.assume(
                f"{key} is {json.dumps(value)}, {why}. To change it, pass {option('config', {key: ...})}."
            )

    def size(self, key: str, most: int = 2**40) -> int:
        """An entry that has to be a positive whole number. Any other value is refused."""
        value = self[key]
        if type(value) is not int or not 0 < value <= most:
            cause = f"cannot have {json.dumps(value)[:40]} as its {key}"
            raise MismatchError(cause, advice=f"Correct the settings, or pass {option('config', {key: ...})}.")
        return value

    def require_whole_heads(self, width_key: str, heads_key: str) -> None:
        """Refuse a number of attention heads that does not divide the width."""
        if self.size(width_key) % self.size(heads_key):
            raise unsupported(heads_key, f"{self[heads_key]} at a width of {self[width_key]}", "transformers")


def unsupported(setting: str, value: Any, target: str) -> CheckpointError:
    """The refusal of a setting that changes the logits, and that the target has no counterpart for."""
    return UnsupportedError(
        f"has {setting}={str(value)[:80]}, which {target} cannot express",
        advice=f"Convert to safetensors or with {option('keep_layout')}, and run the model with its own code.",
    )
