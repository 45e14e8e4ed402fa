"""The edits that turn `fairscale` into `compat`. Old module paths stay, because compat answers to them too."""

import ast
import re
from collections.abc import Iterator
from typing import TypeGuard

from compat.migrate.scan.mentions import is_within
from compat.migrate.scan.names import Names, Scope
from compat.migrate.scan.source import Edit, Source

_GAP = r"(?:[ \t\f]|\\(?:\r\n|\r|\n))*"
_FROM = re.compile(f"from{_GAP}")
_DOTTED = re.compile(rf"\w+(?:{_GAP}\.{_GAP}\w+)*")
_NAMESPACES = ("dir", "globals", "locals", "vars")


def rewrite(source: Source, names: Names, *, keep_name: bool) -> Source | None:
    """The file with compat's imports, or None if the edits cannot be placed.

    `import fairscale` becomes `import compat`, and its uses follow. Where that could change what the program means,
    it becomes `import compat as fairscale`.
    """
    edits, bare = _plain_swaps(source, names)
    if bare and not keep_name and _can_rename(names, bare):
        renames: list[ast.alias | ast.Name] = [*bare, *filter(_is_use, names.nodes)]
        renamed = source.edited([*edits, *(_swap(source.offset(node)) for node in renames)])
        # Before Python 3.12, positions inside f-strings can be wrong. And f"{name=}" prints the name.
        if renamed and _constants(renamed) == _constants(source) and not any(map(_is_use, ast.walk(renamed.tree))):
            return renamed
    # The rest of a dotted path can go, because compat loads submodules on first use.
    edits += [Edit(source.offset(alias), _matched(_DOTTED, source, alias), "compat as fairscale") for alias in bare]
    return source.edited(edits)


def _plain_swaps(source: Source, names: Names) -> tuple[list[Edit], list[ast.alias]]:
    """The edits of the imports that do not bind the name `fairscale`, and the imports that do."""
    edits: list[Edit] = []
    bare: list[ast.alias] = []
    for node in names.nodes:
        if isinstance(node, ast.ImportFrom) and node.level == 0 and is_within("fairscale", node.module):
            edits.append(_swap(source.offset(node) + len(_matched(_FROM, source, node))))
        elif isinstance(node, ast.Import):
            aliases = [alias for alias in node.names if is_within("fairscale", alias.name)]
            edits += [_swap(source.offset(alias)) for alias in aliases if alias.asname]
            bare += [alias for alias in aliases if not alias.asname]
    return edits, bare


def _swap(start: int) -> Edit:
    return Edit(start, "fairscale", "compat")


def _matched(pattern: re.Pattern[str], source: Source, node: ast.stmt | ast.alias) -> str:
    match = pattern.match(source.text, source.offset(node))
    assert match is not None
    return match[0]


def _is_use(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and node.id == "fairscale"


def _constants(source: Source) -> list[object]:
    return [node.value for node in ast.walk(source.tree) if isinstance(node, ast.Constant)]


def _can_rename(names: Names, bare: list[ast.alias]) -> bool:
    """Whether the variable `fairscale`, which the `bare` imports bind, can be called `compat` in all of a file."""
    scopes = {names.scope_of[alias] for alias in bare}
    if _is_compat_taken(names, scopes) or any(isinstance(scope.node, ast.ClassDef) for scope in scopes):
        return False
    for binder in names.binders("fairscale"):
        is_fallback = isinstance(binder, ast.Name) and names.scope_of[binder] in scopes  # as in `fairscale = None`
        if binder not in bare and not is_fallback:
            return False
    return not any(re.search(r"\bfairscale\b", text) for text in _strings_that_name_variables(names))


def _is_compat_taken(names: Names, importing_scopes: set[Scope]) -> bool:
    """Whether the name `compat` means anything in a file but the package, or would after a second import."""
    binders = names.binders("compat")
    if not binders:  # it may still come from a star import
        return any(isinstance(node, ast.Name) and node.id == "compat" for node in names.nodes)
    # A second `import compat`, inside a function, would hide the first from the lines above it.
    return importing_scopes != {names.module} or not all(_is_bare_import(binder, names) for binder in binders)


def _is_bare_import(binder: ast.AST, names: Names) -> bool:
    return isinstance(binder, ast.alias) and isinstance(names.parent_of[binder], ast.Import) and not binder.asname


def _strings_that_name_variables(names: Names) -> Iterator[str]:
    """The strings in annotations, casts and `__all__`, in what `eval` and `exec` get, and in keys of `globals()`."""
    for node in names.nodes:
        holders = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.Name) and node.id in ("__all__", "cast", "eval", "exec", *_NAMESPACES):
            user = names.parent_of[node]
            if node.id in _NAMESPACES and isinstance(user, ast.Call):
                user = names.parent_of[user]
            holders.append(names.parent_of[user] if isinstance(user, ast.Attribute) else user)
        for holder in filter(None, holders):
            for part in ast.walk(holder):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    yield part.value
