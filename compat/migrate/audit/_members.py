"""Find the methods and attributes of fairscale's wrappers, which code uses without importing anything."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compat._tables.members import MEMBERS, Rarity
from compat.migrate.audit._calls import calls_of, fits_fairscale, is_used_as_setting
from compat.migrate.audit._receivers import Receivers, exported_wrappers, wrapper_behind
from compat.migrate.scan.code_base import ScannedFile
from compat.migrate.scan.mentions import Mention
from compat.migrate.scan.names import Names

_ATTRIBUTE_IN_TEXT = re.compile(r"\.(\w+)")
_FSDP1 = re.compile(r"torch\.distributed\.fsdp\b.*\bFullyShardedDataParallel")
_OF_FSDP1_TOO = ("clip_grad_norm_", "no_sync", "summon_full_params")
_ALSO_SETTINGS = ("clip_grad_norm", "sync_buffers")  # methods whose names programs give to their options


class _Access(NamedTuple):
    """A place that asks an object for a member's name: by a dot, or by `getattr` or `hasattr`."""

    node: ast.Attribute | ast.Call
    receiver: ast.expr
    name: str
    line: int


class MemberSearch:
    """Decides whether a member's name means fairscale's, by its receiver, its file and the rest of the code base."""

    def __init__(self, files: list[ScannedFile], mentions: dict[Path, list[Mention]]) -> None:
        self._wrappers_by_file = {}
        for file in files:
            self._wrappers_by_file[file.path] = {wrapper_behind(mention.name) for mention in mentions[file.path]}
        self.wrappers_in_use = set().union(*self._wrappers_by_file.values())
        self._exports = exported_wrappers(files)
        self._has_namesake: set[str] = set()  # the members that something else in the code base has too
        for file in files:
            if file.names is not None:
                self._has_namesake.update(_defined_members(file.names))
                if _imports_fsdp1(file.names):
                    self._has_namesake.add("clip_grad_norm_")

    def uses_in(self, file: ScannedFile) -> Iterator[tuple[int, str, str]]:
        """The line, the name and the advice for each use of a member of fairscale's."""
        uses = self._in_text(file) if file.names is None else self._in_python(file, file.names)
        for line, name in uses:
            if line not in file.ignored_lines:
                member = MEMBERS["consolidate_state_dict" if name == "all_ranks" else name]
                yield line, name, member.successor.advice

    def _in_text(self, file: ScannedFile) -> Iterator[tuple[int, str]]:
        """The members that only fairscale has, in code that is searched as text: notebooks and Cython."""
        if file.path.suffix not in (".ipynb", ".pyx"):
            return
        for number, text in file.lines:
            for name in _ATTRIBUTE_IN_TEXT.findall(text):
                if _is_unique(name) and self._is_unrivalled(name):
                    yield number, name

    def _in_python(self, file: ScannedFile, names: Names) -> Iterator[tuple[int, str]]:
        receivers, accesses = Receivers(names, self._exports), list(_accesses(names))
        for access in accesses:
            possible_wrappers = receivers.wrappers_of(access.receiver) & self.wrappers_in_use
            is_fairscales = not possible_wrappers.isdisjoint(MEMBERS[access.name].owners)
            if not is_fairscales and not _is_setting(access, accesses, names):
                is_fairscales = self._counts_on_any_object(access, file, receivers)
            if is_fairscales:
                yield access.line, access.name
        for node in names.nodes:
            if isinstance(node, ast.Call) and names.called_name(node) == "state_dict":  # of OSS
                yield from ((keyword.lineno, "all_ranks") for keyword in node.keywords if keyword.arg == "all_ranks")

    def _counts_on_any_object(self, access: _Access, file: ScannedFile, receivers: Receivers) -> bool:
        """Whether an access means fairscale's member, although its object is not known to be a wrapper."""
        names, name, member = receivers.names, access.name, MEMBERS[access.name]
        if member.rarity is Rarity.UNIQUE:
            return self._is_unrivalled(name) and not receivers.defines_member(access.receiver, name)
        if member.rarity is Rarity.COMMON or receivers.is_foreign(access.receiver, name):
            return False
        calls = calls_of(access.node, names)
        has_its_class = not self._wrappers_by_file[file.path].isdisjoint(member.owners)
        if has_its_class and (member.rarity is Rarity.SHARED or name == "consolidate_state_dict"):
            return True
        fits = any(fits_fairscale(name, call) for call in calls) if calls else name != "consolidate_state_dict"
        if not fits or (name in _OF_FSDP1_TOO and _imports_fsdp1(names)):
            return False
        if name == "no_sync":  # DistributedDataParallel has it too, and so stands in for ShardedDataParallel
            return "FullyShardedDataParallel" in self.wrappers_in_use
        return member.rarity is Rarity.TOLD_BY_CALL and self._is_unrivalled(name)

    def _is_unrivalled(self, name: str) -> bool:
        """Whether a name can mean fairscale's member: nothing else here has it, or its wrapper is still in use."""
        return name not in self._has_namesake or not self.wrappers_in_use.isdisjoint(MEMBERS[name].owners)


def _accesses(names: Names) -> Iterator[_Access]:
    """Each place in a file that asks any object for a name that a wrapper's member has."""
    for node in names.nodes:
        if isinstance(node, ast.Attribute) and node.attr in MEMBERS:
            yield _Access(node, node.value, node.attr, node.end_lineno or node.lineno)
        elif isinstance(node, ast.Call) and names.called_name(node) in ("getattr", "hasattr") and len(node.args) > 1:
            attribute = node.args[1]
            if isinstance(attribute, ast.Constant) and attribute.value in MEMBERS:
                yield _Access(node, node.args[0], str(attribute.value), attribute.lineno)


def _is_setting(access: _Access, accesses: list[_Access], names: Names) -> bool:
    """Whether an access is to an option with a method's name, such as `args.clip_grad_norm`."""
    if access.name not in _ALSO_SETTINGS or calls_of(access.node, names):
        return False
    if isinstance(access.node, ast.Attribute):
        return True
    if any(isinstance(default, ast.Constant) and default.value is not None for default in access.node.args[2:]):
        return True
    # Then the program looks for the name, and what it does with it elsewhere has to tell.
    for other in accesses:
        is_same = other.name == access.name and ast.unparse(other.receiver) == ast.unparse(access.receiver)
        if is_same and names.called_name(other.node) != "hasattr" and is_used_as_setting(other.node, names):
            return True
    return False


def _defined_members(names: Names) -> Iterator[str]:
    """The members' names that a file gives to functions or attributes of its own."""
    receivers = Receivers(names, {})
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
