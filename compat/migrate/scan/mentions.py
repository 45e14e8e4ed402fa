"""The places in a file that name fairscale or the shims."""

import enum
import re
from typing import NamedTuple

FAIRSCALE, COMPAT, DISTRIBUTION = "fairscale", "compat", "fairscale-compat"

# What in compat stands in for fairscale. `compat.checkpoint` and `compat.testing` work on plain torch.
SHIM_PACKAGES = ("nn", "optim", "internal", "utils", "fair_dev", "experimental", "run")

_SHIMS = "|".join(SHIM_PACKAGES)
_NAME_IN_TEXT = re.compile(
    r"(?<!\w)(?P<distribution>(?i:fairscale[-_]compat))(?![a-z])"
    r"|(?<!\w)(?P<fairscale>(?i:fairscale))(?P<path>(\.(?!git\b)\w+)*)(?!\w)"
    rf"|(?<![\w./-])compat(?P<shim>\.({_SHIMS})\b(\.\w+)*)"
    rf"|\bfrom\s+compat\s+import\s+(?P<package>{_SHIMS})\b"
)
_IMPORTED_NAME = re.compile(r"\s+import\s+\(?(\w+)")


class MentionKind(enum.Enum):
    """The way in which a file names a package."""

    IMPORT = enum.auto()
    USE = enum.auto()  # a name that is reached through an imported module, as in `fairscale.optim.OSS`
    VERSION = enum.auto()  # the package's version is read, and may decide something
    VERSION_SHOWN = enum.auto()  # it is only printed
    LOOKUP = enum.auto()  # a string that is imported, looked up, or compared with a class's module
    TEXT = enum.auto()  # a line that is not Python: a requirement, a command, a config, a notebook's code


class Mention(NamedTuple):
    """One place in a file that names fairscale or compat."""

    line: int
    kind: MentionKind
    name: str  # a dotted path that starts with fairscale or compat, or else `DISTRIBUTION`

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]


def is_within(package: str, dotted: str | None) -> bool:
    return dotted is not None and dotted.partition(".")[0] == package


def is_path_of_code(dotted: str) -> bool:
    """Whether a name leads into one of fairscale's subpackages, unlike a file's name such as `fairscale.txt`."""
    return within_package(dotted).partition(".")[0] in SHIM_PACKAGES


def within_package(dotted: str) -> str:
    """A dotted path without its leading `fairscale` or `compat`, as the tables have it."""
    return dotted.partition(".")[2]


def names_in_text(text: str) -> list[str]:
    """The names of fairscale, the shims and their distribution that a line of any language holds."""
    names = []
    for match in _NAME_IN_TEXT.finditer(text):
        if match["distribution"]:
            names.append(DISTRIBUTION)
        elif match["package"]:
            names.append(f"{COMPAT}.{match['package']}")
        else:
            name = FAIRSCALE + match["path"] if match["fairscale"] else COMPAT + match["shim"]
            imported = _IMPORTED_NAME.match(text, match.end())
            names.append(f"{name}.{imported[1]}" if imported else name)
    return list(dict.fromkeys(names))
