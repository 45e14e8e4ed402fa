"""Where Python code names fairscale in a string: dynamic imports, look-ups by name and commands that install it."""

import ast
import re
from collections.abc import Iterator

from compat.migrate.imports._installs import Line, installs
from compat.migrate.imports._names import Names
from compat.migrate.imports._source import Finding

# Frameworks wrap importlib in helpers of their own, such as `_is_package_available`.
_LOOKS_UP_PACKAGES = re.compile(
    r"import(?!_?(error|warning))|find_(spec|loader)|available|installed|version|distribution|metadata|require"
    r"|(load|get|has|run)_?module|module_?exists|lazy_?load|resolve_name|^locate$|^patch$|^setattr$",
    re.IGNORECASE,
)
_MODULE_OR_REQUIREMENT = re.compile(r"fairscale(\.[\w.:{}%]*|:\w+|\s*[<>=!~]=?\s*\d.*)?")

CLASS_KEYS = ("_target_", "class_path")  # Hydra and LightningCLI import what these name

IMPORT_IN_TEXT = re.compile(r"""(^|["';]|\\n)\s*(from\s+|import\s+([\w.]+(\s+as\s+\w+)?\s*,\s*)*)fairscale\b(?!-)""")
_RUNS_COMMANDS = ("Popen", "call", "check_call", "check_output", "main", "run", "system")
_RUNS_PIP = ("install", "pip_install")  # as nox's sessions do


def dynamic_imports(names: Names) -> Iterator[Finding]:
    for node in names.nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if _MODULE_OR_REQUIREMENT.fullmatch(node.value) and _is_looked_up(node, names):
                yield Finding(
                    node.lineno,
                    f"{node.value!r} is imported or looked up by name. Change it by hand: the package is compat, "
                    "and the distribution is fairscale-compat.",
                )
            elif IMPORT_IN_TEXT.search(node.value) and names.called_name(names.parent_of[node]) == "exec":
                yield Finding(node.lineno, "exec() imports fairscale here. Change it to compat by hand.")


def _is_looked_up(text: ast.AST, names: Names) -> bool:
    """Whether a string reaches a look-up, also through formatting, lists, loops and variables."""
    pending, seen = [text], {text}
    while pending:
        value = pending.pop()
        user = names.parent_of[value]
        if _looks_up(user, value, names):
            return True
        carriers = set(_carriers(user, value, names)) - seen
        pending += carriers
        seen |= carriers
    return False


def _carriers(user: ast.AST, value: ast.AST, names: Names) -> list[ast.AST]:
    """The expressions that hold `value`, or text made from it, after `user` took it."""
    formats = isinstance(user, ast.JoinedStr | ast.FormattedValue | ast.BinOp) or names.called_name(user) == "format"
    if formats or isinstance(user, ast.keyword | ast.Attribute | ast.List | ast.Tuple | ast.Set):
        return [user]
    targets = []
    if isinstance(user, ast.Assign):
        targets = user.targets
    elif isinstance(user, ast.AnnAssign | ast.For | ast.comprehension):
        targets = [user.target]
    return [use for target in targets if isinstance(target, ast.Name) for use in names.uses(target)]


def _looks_up(user: ast.AST, value: ast.AST, names: Names) -> bool:
    if isinstance(user, ast.Call):
        on_sys_modules = _is_sys_modules(getattr(user.func, "value", None))
        return on_sys_modules or bool(_LOOKS_UP_PACKAGES.search(names.called_name(user)))
    if isinstance(user, ast.Dict):
        pairs = zip(user.keys, user.values, strict=True)
        return any(item is value and getattr(key, "value", None) in CLASS_KEYS for key, item in pairs)
    if isinstance(user, ast.keyword):
        return user.arg in CLASS_KEYS
    return isinstance(user, ast.Subscript | ast.Compare) and any(map(_is_sys_modules, ast.iter_child_nodes(user)))


def _is_sys_modules(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "modules" and getattr(node.value, "id", None) == "sys"


def installs_in_calls(names: Names) -> Iterator[Finding]:
    """The findings in the commands that the program runs, such as `os.system("pip install fairscale")`."""
    for node in names.nodes:
        if isinstance(node, ast.Call) and (called := names.called_name(node)) in (*_RUNS_COMMANDS, *_RUNS_PIP):
            constants = [part for arg in node.args for part in ast.walk(arg) if isinstance(part, ast.Constant)]
            constants.sort(key=lambda part: (part.lineno, part.col_offset))
            lines = [Line(part.lineno, f"{part.value} \\") for part in constants if isinstance(part.value, str)]
            if called in _RUNS_PIP:
                lines.insert(0, Line(node.lineno, "pip install \\"))
            yield from installs(lines)
