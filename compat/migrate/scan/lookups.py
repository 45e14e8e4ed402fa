"""Where Python code names fairscale or the shims in a string: look-ups by name, and commands that it runs."""

import ast
import re
from collections.abc import Iterator

from compat.migrate.scan.class_checks import is_compared_with_a_class
from compat.migrate.scan.mentions import Mention, MentionKind, is_path_of_code, names_in_text
from compat.migrate.scan.names import Names

# Frameworks wrap importlib in helpers of their own, such as `_is_package_available`.
_LOOKS_UP_PACKAGES = re.compile(
    r"import(?!_?(error|warning))|find_(spec|loader)|available|installed|version|distribution|metadata|require"
    r"|(load|get|has|run)_?module|module_?exists|lazy_?load|resolve_name|^locate$|^patch$|^setattr$",
    re.IGNORECASE,
)
_MODULE_OR_REQUIREMENT = re.compile(r"(fairscale([-_]compat)?|compat)(\.[\w.:{}%]*|:\w+|\s*[<>=!~]=?\s*\d.*)?")
_TAKES_NO_MODULE = ("print", "debug", "info", "warn", "warning", "error", "getLogger", "cast")
_EXECUTES_TEXT = (
    "Popen",
    "call",
    "check_call",
    "check_output",
    "exec",
    "install",
    "pip_install",
    "main",
    "run",
    "system",
)


def mentions_in_strings(names: Names) -> Iterator[Mention]:
    """The strings of a file that name one of the packages, and are looked up or run."""
    for node in names.nodes:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            continue
        for name in names_in_text(node.value):
            if _MODULE_OR_REQUIREMENT.fullmatch(node.value) and _stands_for_the_package(node, name, names):
                yield Mention(node.lineno, MentionKind.LOOKUP, name)
            elif _is_executed(node, names):
                yield Mention(node.lineno, MentionKind.TEXT, name)


def _stands_for_the_package(text: ast.expr, name: str, names: Names) -> bool:
    """Whether a string that spells a module's name is used as one, unlike the value of an option."""
    may_be_imported = is_path_of_code(name) and not _is_label(text, names)
    return may_be_imported or _is_looked_up(text, names) or is_compared_with_a_class(text, names)


def _is_label(text: ast.AST, names: Names) -> bool:
    """Whether a string is plainly no module to import: a docstring, a type, or something to show."""
    user = names.parent_of[text]
    while isinstance(user, ast.Subscript | ast.Tuple):
        text, user = user, names.parent_of[user]
    is_type = text in (getattr(user, "annotation", None), getattr(user, "returns", None))
    is_docstring = isinstance(user, ast.Expr) and isinstance(text, ast.Constant)
    return is_type or is_docstring or names.called_name(user) in _TAKES_NO_MODULE


def _is_executed(text: ast.AST, names: Names) -> bool:
    """Whether a string is in a command or in code that the program runs, as in `os.system("pip install fairscale")`."""
    user = names.parent_of[text]
    while _builds_a_command(user):
        user = names.parent_of[user]
    return names.called_name(user) in _EXECUTES_TEXT


def _builds_a_command(node: ast.AST) -> bool:
    """Whether a node puts strings together: as a list, an f-string, or with `+` or `%`."""
    is_joining = isinstance(getattr(node, "op", None), ast.Add | ast.Mod)
    return is_joining or isinstance(node, ast.List | ast.Tuple | ast.JoinedStr)


def _is_looked_up(text: ast.AST, names: Names) -> bool:
    """Whether a string reaches a look-up, also through formatting, lists, loops and variables."""
    pending, seen = [text], {text}
    while pending:
        value = pending.pop()
        user = names.parent_of[value]
        if _looks_up(user, names):
            return True
        carriers = set(_carriers(user, names)) - seen
        pending += carriers
        seen |= carriers
    return False


def _carriers(user: ast.AST, names: Names) -> list[ast.AST]:
    """The expressions that hold a value, or text made from it, after `user` took it."""
    formats = isinstance(user, ast.JoinedStr | ast.FormattedValue | ast.BinOp) or names.called_name(user) == "format"
    if formats or isinstance(user, ast.keyword | ast.Attribute | ast.List | ast.Tuple | ast.Set):
        return [user]
    targets = []
    if isinstance(user, ast.Assign):
        targets = user.targets
    elif isinstance(user, ast.AnnAssign | ast.For | ast.comprehension):
        targets = [user.target]
    uses: list[ast.AST] = []
    for target in targets:
        if isinstance(target, ast.Name):
            uses += names.uses(target)
    return uses


def _looks_up(user: ast.AST, names: Names) -> bool:
    """Whether a node hands what it gets to importlib, to a helper around it, or to `sys.modules`."""
    if isinstance(user, ast.Call):
        on_sys_modules = _is_sys_modules(getattr(user.func, "value", None))
        return on_sys_modules or bool(_LOOKS_UP_PACKAGES.search(names.called_name(user)))
    return isinstance(user, ast.Subscript | ast.Compare) and any(map(_is_sys_modules, ast.iter_child_nodes(user)))


def _is_sys_modules(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "modules" and getattr(node.value, "id", None) == "sys"
