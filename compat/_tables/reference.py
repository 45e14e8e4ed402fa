"""The guide's reference page. After a change to the tables, run:

python -m compat._tables.reference > migration_guide/reference.md
"""

from collections.abc import Iterable, Iterator

from compat._tables import members, names
from compat._tables.arguments import ARGUMENTS
from compat._tables.fates import Argument
from compat._tables.replacements import BY_REPLACEMENT
from compat._tables.successors import SUCCESSORS

_INTRODUCTION = """\
# Names and arguments

Paths are relative to the package: `optim.oss` is `fairscale.optim.oss` before the swap and `compat.optim.oss` after it.
[Run old code](running.md) explains how to use them.

This page is generated from `compat/_tables`: `python -m compat._tables.reference > migration_guide/reference.md`."""

_FATES = """\
- **mapped**: it does what it did in fairscale, by the means in the note.
- **no effect**: it is accepted, and tuned something that torch now decides.
- **refused**: it raises an error that names the alternative."""


def render() -> str:
    """The whole page, as Markdown."""
    sections = [
        _INTRODUCTION,
        "## Names with a shim",
        _table(("Module", "Names"), ((_code(module), _code(*shims)) for module, shims in names.SHIMS.items())),
        "Some can be imported from other modules too.",
        _table(("Module", "Names"), ((_code(package), _code(*shims)) for package, shims in names.EXPORTS.items())),
        "## Old import paths",
        _table(("Path", "Is the same module as"), ((_code(old), _code(new)) for old, new in names.OLD_PATHS.items())),
        "## Names without a shim",
        "Importing one raises an ImportError with this advice. A module stands for all in it that has no shim.",
        _table(("Module or name", "Use"), ((_code(*paths), advice) for advice, paths in BY_REPLACEMENT.items())),
        "## From the shims to plain torch",
        "This is the advice of `audit`. A module stands for the shims inside it.",
        _table(("Shim", "Use"), ((_code(path), _with_recipe(*successor)) for path, successor in SUCCESSORS.items())),
        _table(("Method or attribute", "`audit` lists it", "Use"), _member_rows()),
        "## Arguments",
        _FATES,
    ]
    for owner, arguments in ARGUMENTS.items():
        rows = ((_code(name), _fate(argument), argument.note) for name, argument in arguments.items())
        sections += [f"### {owner}", _table(("Argument", "Fate", "Note"), rows)]
    return "\n\n".join(sections) + "\n"


def _member_rows() -> Iterator[tuple[str, ...]]:
    for member_names, _, rarity, replacement, recipe in members.ROWS:
        yield _code(*member_names.split()), rarity.value, _with_recipe(replacement, recipe)


def _with_recipe(replacement: str, recipe: str) -> str:
    return f"[{replacement}](examples/recipes/{recipe}.py)"


def _fate(argument: Argument) -> str:
    exceptions = " or ".join(_code(repr(value)) for value in argument.harmless)
    return f"{argument.fate.value}, unless {exceptions}" if exceptions else argument.fate.value


def _code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


if __name__ == "__main__":
    print(render(), end="")
