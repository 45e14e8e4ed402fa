"""Read the two files of a byte-level BPE such as GPT-2's: the id of each token, and the merges."""

import re

from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models import config_files
from compat.checkpoint.stores import Location

Merges = list[tuple[str, str]]

_SPECIAL = re.compile(r"<.+>|\[.+\]")


def lines_of(path: Location) -> list[str]:
    """The lines of a file of merges that are not blank. A token may hold any other character that ends a line."""
    text = config_files.read_bytes(path).decode("utf-8-sig", "replace")
    return [line for line in text.replace("\r\n", "\n").split("\n") if line.strip(" ")]


def read(vocabulary_path: Location, merges_path: Location) -> tuple[dict[str, int], Merges]:
    """The ids and the merges, which have to belong together. A file of merges that is cut short still parses."""
    ids = config_files.read_object(vocabulary_path)
    if not all(type(number) is int for number in ids.values()):
        raise not_its_own(vocabulary_path)
    merges = []
    for line in lines_of(merges_path)[1:]:  # the first has the version
        left, _, right = line.partition(" ")
        merges.append((left, right))
    made = {token for token in ids if len(token) == 1} | {left + right for left, right in merges}
    is_known = all(left in ids and right in ids and left + right in ids for left, right in merges)
    if not is_known or any(_lacks_its_merge(token, made) for token in ids.keys() - made):
        raise not_its_own(merges_path)
    return ids, merges


def _lacks_its_merge(token: str, made: set[str]) -> bool:
    """Whether a token that no merge makes is one merge away, and so is no special token or filler."""
    cuts = range(1, min(len(token), 1024))
    return not _SPECIAL.fullmatch(token) and any(token[:at] in made and token[at:] in made for at in cuts)


def not_its_own(path: Location) -> MismatchError:
    cause = "cannot be this model's tokenizer: it does not make the symbols of the dictionary, or is truncated"
    return MismatchError(cause, file=path, advice="Put the model's own file in its place, or move it away.")
