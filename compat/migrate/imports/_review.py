"""The uses of fairscale that would fail on compat: names without a shim, and refused arguments."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import compat
from compat._tables.arguments import ARGUMENTS, refusal
from compat._tables.fates import Fate
from compat._tables.names import EXPORTS, SHIMS, explain_absence, has_shim, todays_path
from compat.migrate.scan.mentions import is_within, within_package
from compat.migrate.scan.names import Names

_MODULE_ATTRIBUTES = ("__dict__", "__doc__", "__file__", "__name__", "__package__", "__path__", "__spec__")
# These hand their other keywords to `wrapper_cls`.
_WRAPPING_FUNCTIONS = ("auto_wrap", "enable_wrap", "wrap")
_KEYWORDS_OF_WRAPPING = ("auto_wrap_policy", "module", "wrapper_cls")


class ImportFinding(NamedTuple):
    """A place in a file that needs a person."""

    line: int
    message: str


def obstacles(names: Names) -> set[ImportFinding]:
    """All uses of fairscale in a file that would fail on compat."""
    findings: set[ImportFinding] = set()
    for node in names.nodes:
        if isinstance(node, ast.Call):
            findings.update(_refused_arguments(node, names))
        elif isinstance(node, ast.alias | ast.Attribute | ast.Name):
            findings.update(ImportFinding(node.lineno, _explanation(path)) for path in _missing_paths(node, names))
    return findings


def _explanation(path: str) -> str:
    return explain_absence(path) or f"compat has no shim for fairscale.{path}. Replace it, or copy it into your code."


def _missing_paths(node: ast.alias | ast.Attribute | ast.Name, names: Names) -> list[str]:
    """The paths in fairscale that a node imports or uses, and that have no shim."""
    parent = names.parent_of[node]
    if isinstance(node, ast.alias):
        return [path for path in _imported_paths(node, parent) if not _exists(path)]
    rest = ""  # it makes the advice more exact
    while isinstance(parent, ast.Attribute):
        rest += f".{parent.attr}"
        parent = names.parent_of[parent]
    return [path + rest for path in _used_paths(node, names) if not _exists(path)]


def _imported_paths(alias: ast.alias, statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        imported = f"{statement.module}.{alias.name}".removesuffix(".*")
        return [within_package(imported)] if statement.level == 0 and is_within("fairscale", imported) else []
    return [within_package(alias.name)] if is_within("fairscale", alias.name) else []


def _used_paths(node: ast.Attribute | ast.Name, names: Names) -> set[str]:
    if isinstance(node, ast.Name):  # an imported name is reported at its import, unless a star brought it
        return set() if names.is_bound(node) else _paths_in_fairscale(node, names)
    # A chain is reported once, at the first link that is missing.
    owners = [path for path in _paths_in_fairscale(node.value, names) if _is_module(path)]
    return {f"{owner}.{node.attr}".removeprefix(".") for owner in owners}


def _paths_in_fairscale(expression: ast.expr, names: Names) -> set[str]:
    return {within_package(path) for path in names.origins(expression) if is_within("fairscale", path)}


def _exists(path: str) -> bool:
    """Whether compat has something at a path of fairscale's, such as `nn.Pipe`."""
    module, _, name = path.rpartition(".")
    if name in _MODULE_ATTRIBUTES:
        return _exists(module)
    return path in ("", "__version__") or has_shim(path) or name in _globals_of(todays_path(module))


@functools.cache
def _globals_of(module: str) -> set[str]:
    """All names in a shim's module. Code also imports private and imported ones, which the tables do not list."""
    if module not in SHIMS:
        return set()
    source = Path(compat.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    return set(Names(ast.parse(source.read_bytes())).module.binders)


def _is_module(path: str) -> bool:
    module, _, name = todays_path(path).rpartition(".")
    return has_shim(path) and name not in (*SHIMS.get(module, ()), *EXPORTS.get(module, ()))


def _refused_arguments(call: ast.Call, names: Names) -> Iterator[ImportFinding]:
    """The arguments of a call that the shim behind it would refuse."""
    callees, positional = _callees(call, names)
    for callee in callees:
        given = list(_keywords(call.keywords))
        for name, value in zip(ARGUMENTS.get(callee, ()), positional, strict=False):
            if isinstance(value, ast.Starred):
                break
            given.append((name, value))
        for name, value in given:
            owners = {callee}
            if name not in _KEYWORDS_OF_WRAPPING:
                owners |= _wrappers(callee, given, names)
            for owner in owners:
                if message := _refusal(owner, name, value):
                    yield ImportFinding(value.lineno, message)


def _callees(call: ast.Call, names: Names) -> tuple[set[str], list[ast.expr]]:
    """The shims that get this call's arguments, and the positional ones among those."""
    function, positional = call.func, call.args
    if getattr(function, "attr", getattr(function, "id", None)) == "partial" and positional:
        function, positional = positional[0], positional[1:]
    elif isinstance(function, ast.Attribute) and function.attr == "__init__":
        if isinstance(function.value, ast.Call) and getattr(function.value.func, "id", None) == "super":
            bases = _enclosing_bases(call, names)  # a later one gets only what the first passes on
            return (_shims(bases[0], names) if bases else set()), positional
        function, positional = function.value, positional[1:]
    return _shims(function, names), positional


def _shims(expression: ast.expr, names: Names) -> set[str]:
    return {path.rpartition(".")[2] for path in _paths_in_fairscale(expression, names) if has_shim(path)}


def _enclosing_bases(node: ast.AST | None, names: Names) -> list[ast.expr]:
    while node is not None and not isinstance(node, ast.ClassDef):
        node = names.parent_of.get(node)
    return [] if node is None else node.bases


def _wrappers(callee: str, given: list[tuple[str, ast.expr]], names: Names) -> set[str]:
    """The shims to which `wrap` and its relatives hand their other keywords."""
    if callee not in _WRAPPING_FUNCTIONS:
        return set()
    named = dict(given).get("wrapper_cls")
    return set() if named is None else _shims(named, names)


def _keywords(keywords: list[ast.keyword]) -> Iterator[tuple[str, ast.expr]]:
    """A call's keywords with their values, also those in a `**{...}` or a `**dict(...)`."""
    for keyword in keywords:
        value = keyword.value
        if keyword.arg is not None:
            yield keyword.arg, value
        elif isinstance(value, ast.Dict):
            pairs = zip(value.keys, value.values, strict=True)
            yield from ((str(key.value), item) for key, item in pairs if isinstance(key, ast.Constant))
        elif isinstance(value, ast.Call) and getattr(value.func, "id", None) == "dict":
            yield from _keywords(value.keywords)


def _refusal(owner: str, name: str, value: ast.expr) -> str | None:
    """The message with which a shim would refuse an argument, or None if it takes it."""
    argument = ARGUMENTS.get(owner, {}).get(name)
    # OSS hands unknown keywords to its optimizer.
    if argument is None and owner in ARGUMENTS and owner not in ("OSS", *_WRAPPING_FUNCTIONS):
        return f"{owner} takes no argument {name!r}. Remove it; migration_guide/reference.md lists those that it takes."
    if argument is None or argument.fate is not Fate.REFUSED:
        return None
    try:
        return refusal(owner, name, ast.literal_eval(value))
    except (ValueError, TypeError):  # the value is known only when the program runs
        harmless = " or ".join(map(repr, argument.harmless))
        exception = f", unless it is {harmless}" if harmless else ""
        return f"{owner} does not support {name}{exception}. {argument.note}"
