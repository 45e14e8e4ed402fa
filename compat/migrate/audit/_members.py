"""Find the methods and attributes of fairscale's wrappers, which code uses without importing anything."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from compat._tables.members import MEMBERS, Rarity
from compat.migrate.audit._receivers import Receivers, wrapper_behind
from compat.migrate.scan.code_base import ScannedFile
from compat.migrate.scan.mentions import Mention
from compat.migrate.scan.names import Names

_ATTRIBUTE_IN_TEXT = re.compile(r"\.(\w+)")
_FSDP1 = re.compile(r"torch\.distributed\.fsdp\b.*\bFullyShardedDataParallel")


class MemberSearch:
    """Decides whether a member's name means fairscale's, by its receiver, its file and the rest of the code base."""

    def __init__(self, files: list[ScannedFile], mentions: dict[Path, list[Mention]]) -> None:
        self._wrappers_by_file = {}
        for file in files:
            self._wrappers_by_file[file.path] = {wrapper_behind(mention.name) for mention in mentions[file.path]}
        self._all_wrappers = set().union(*self._wrappers_by_file.values())
        self._has_namesake: set[str] = set()  # the members that something else in the code base has too
        for file in files:
            if file.names is not None:
                self._has_namesake.update(_defined_members(file.names))
                if _imports_fsdp1(file.names):
                    self._has_namesake.add("clip_grad_norm_")

    def uses_in(self, file: ScannedFile) -> Iterator[tuple[int, str]]:
        """The line and the name of each use of a member of fairscale's."""
        uses = self._in_text(file) if file.names is None else self._in_python(file, file.names)
        return ((line, name) for line, name in uses if line not in file.ignored_lines)

    def _in_text(self, file: ScannedFile) -> Iterator[tuple[int, str]]:
        for number, text in file.lines if file.path.suffix in (".ipynb", ".pyx") else []:
            for name in _ATTRIBUTE_IN_TEXT.findall(text):
                if _is_unique(name) and self._is_unrivalled(name):
                    yield number, name

    def _in_python(self, file: ScannedFile, names: Names) -> Iterator[tuple[int, str]]:
        wrappers_here = self._wrappers_by_file[file.path]
        receivers = Receivers(names)
        for node, receiver, name in _accesses(names):
            member = MEMBERS[name]
            if receivers.wrappers_of(receiver) & wrappers_here & set(member.owners):
                is_fairscales = True
            elif member.rarity is Rarity.UNIQUE:
                is_fairscales = self._is_unrivalled(name) and not receivers.has_its_own(receiver, name)
            elif member.rarity is Rarity.COMMON or receivers.is_foreign(receiver, name):
                is_fairscales = False
            elif member.rarity is Rarity.TOLD_BY_CALL and _has_fairscales_arguments(node, name, names):
                is_fairscales = self._is_unrivalled(name) and not (name == "clip_grad_norm_" and _imports_fsdp1(names))
            else:
                is_fairscales = not wrappers_here.isdisjoint(member.owners) and _may_be_member(node, name, names)
            if is_fairscales:
                yield (node.end_lineno or node.lineno) if isinstance(node, ast.Attribute) else node.lineno, name

    def _is_unrivalled(self, name: str) -> bool:
        """Whether a name can mean fairscale's member: nothing else here has it, or its wrapper is still in use."""
        return name not in self._has_namesake or not self._all_wrappers.isdisjoint(MEMBERS[name].owners)


def _accesses(names: Names) -> Iterator[tuple[ast.expr, ast.expr, str]]:
    """Each access to a member's name: its node, the object that it is asked of, and the name."""
    for node in names.nodes:
        if isinstance(node, ast.Attribute) and node.attr in MEMBERS:
            yield node, node.value, node.attr
        elif isinstance(node, ast.Call) and names.called_name(node) in ("getattr", "hasattr") and len(node.args) > 1:
            attribute = node.args[1]
            if isinstance(attribute, ast.Constant) and attribute.value in MEMBERS:
                yield attribute, node.args[0], str(attribute.value)


def _defined_members(names: Names) -> Iterator[str]:
    """The members' names that a file gives to functions or attributes of its own."""
    receivers = Receivers(names)
    for node in names.nodes:
        if isinstance(node, ast.FunctionDef) and node.name in MEMBERS:
            if not receivers.wrappers_of_class(names.parent_of[node]):
                yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_unique(node.attr):
            yield node.attr


def _is_unique(name: str) -> bool:
    return name in MEMBERS and MEMBERS[name].rarity is Rarity.UNIQUE


def _imports_fsdp1(names: Names) -> bool:
    imports = (node for node in names.nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return any(_FSDP1.search(ast.unparse(node)) for node in imports)


def _call_of(node: ast.expr, names: Names) -> ast.Call | None:
    user = names.parent_of[node]
    return user if isinstance(user, ast.Call) and user.func is node else None


def _has_fairscales_arguments(node: ast.expr, name: str, names: Names) -> bool:
    """Whether a call fits fairscale's method, and not torch's function or method of that name."""
    call = _call_of(node, names)
    if call is None:
        return False
    keywords = {keyword.arg for keyword in call.keywords}
    if name == "consolidate_state_dict":
        return "recipient_rank" in keywords
    if name == "summon_full_params":  # torch's takes the module
        return all(isinstance(argument, ast.Constant) for argument in call.args) and "module" not in keywords
    # The others clip. torch's functions take the parameters ahead of the limit.
    has_two_operands = len(call.args) > 1 or (bool(call.args) and "max_norm" in keywords)
    takes_parameters = has_two_operands and re.search(r"param|grads", ast.unparse(call.args[0])) is not None
    return not takes_parameters and "parameters" not in keywords


def _may_be_member(node: ast.expr, name: str, names: Names) -> bool:
    """Whether an access is not merely a setting with a method's name, such as `args.clip_grad_norm`."""
    if MEMBERS[name].rarity is not Rarity.TOLD_BY_CALL or isinstance(node, ast.Constant):
        return True
    return name == "consolidate_state_dict" and _call_of(node, names) is not None
