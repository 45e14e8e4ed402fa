"""What a code base shows of the objects whose methods it calls."""

import ast
from collections.abc import Iterator

from compat._tables.members import OWNERS
from compat.migrate.scan.code_base import ScannedFile
from compat.migrate.scan.mentions import COMPAT, FAIRSCALE
from compat.migrate.scan.names import Names, imported_path

_GIVE_FSDP = ("wrap", "auto_wrap", "enable_wrap")
_RETURN_THEIR_MODULE = ("to", "cuda", "half", "train", "eval")
_HAVE_NAMESAKES = ("torch", "accelerate", "deepspeed", "lightning")

# The wrappers that a function, class or variable gives, by the last two parts of its path, such as "build.shard".
Exports = dict[str, set[str | None]]


def wrapper_behind(dotted: str) -> str | None:
    """The wrapper that a class or function of fairscale or the shims makes, if it is one with members to look for."""
    package, _, path = dotted.partition(".")
    if package not in (FAIRSCALE, COMPAT):
        return None
    parts = path.split(".")
    if parts[-1] in _GIVE_FSDP:
        return "FullyShardedDataParallel"
    return next((part for part in parts if part in OWNERS), None)


def exported_wrappers(files: list[ScannedFile]) -> Exports:
    """What other files can import from these to get a wrapper, through any number of modules."""
    exports: Exports = {}
    modules = []
    for file in files:
        if file.names is not None:
            module = file.path.absolute().parent.name if file.path.stem == "__init__" else file.path.stem
            modules.append((module, Receivers(file.names, exports)))
    has_grown = True
    while has_grown:
        has_grown = False
        for module, receivers in modules:
            for name, wrappers in receivers.wrappers_by_global():
                if not wrappers <= exports.get(f"{module}.{name}", set()):
                    exports.setdefault(f"{module}.{name}", set()).update(wrappers)
                    has_grown = True
    return exports


class Receivers:
    """Follows assignments, annotations, returns and subclasses within a file, in whatever order they run."""

    def __init__(self, names: Names, exports: Exports) -> None:
        self.names, self._exports = names, exports
        self._returned: dict[ast.AST, list[ast.AST]] = {}  # by function
        self._assigned: dict[str, list[ast.expr]] = {}  # by the text of an attribute such as `self.model`
        for node in names.nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._assigned.setdefault(ast.unparse(node), []).extend(self._given_to(node))
            elif isinstance(node, ast.Return) and node.value is not None:
                self._returned.setdefault(names.scope_of[node].node, []).append(node.value)

    def wrappers_of(self, receiver: ast.AST) -> set[str | None]:
        """The wrappers that an object may be, or be an instance of."""
        return set().union(*map(self._wrappers_behind, self._makers(receiver, set())))

    def wrappers_by_global(self) -> Iterator[tuple[str, set[str | None]]]:
        """Each global name of the file, with the wrappers that it may give."""
        for name, binders in self.names.module.binders.items():
            for binder in binders:
                if isinstance(binder, ast.alias):
                    yield name, self._wrappers_behind(imported_path(self.names.parent_of[binder], binder))
                for source in self._bound_to(binder):
                    yield name, self.wrappers_of(source)

    def _wrappers_behind(self, dotted: str) -> set[str | None]:
        if wrapper := wrapper_behind(dotted):
            return {wrapper}
        if dotted.partition(".")[0] in _HAVE_NAMESAKES:
            return set()
        return self._exports.get(".".join(dotted.split(".")[-2:]), set())

    def wrappers_of_class(self, node: ast.AST) -> set[str | None]:
        """The wrappers from which a class derives. Any other node has none."""
        return set().union(*map(self.wrappers_of, node.bases)) if isinstance(node, ast.ClassDef) else set()

    def is_foreign(self, receiver: ast.expr, member: str) -> bool:
        """Whether a member is no wrapper's: its object is imported, is from another library, or defines it."""
        is_from_library = any(path.partition(".")[0] in _HAVE_NAMESAKES for path in self._makers(receiver, set()))
        return bool(self.names.origins(receiver)) or is_from_library or self.defines_member(receiver, member)

    def defines_member(self, receiver: ast.expr, member: str) -> bool:
        """Whether an object is of a class in this file that defines the member itself."""
        for maker in self._definitions(receiver, set()):
            if isinstance(maker, ast.ClassDef):
                for node in ast.walk(maker):
                    is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                    if getattr(node, "attr" if is_assigned else "name", None) == member:
                        return True
        return False

    def _makers(self, expression: ast.AST, seen: set[ast.AST]) -> Iterator[str]:
        """The imported classes and functions that may have made an object, and the bases of its class."""
        for definition in self._definitions(expression, seen):
            if isinstance(definition, ast.ClassDef):
                for base in definition.bases:
                    yield from self._makers(base, seen)
            else:
                yield from self.names.origins(definition)

    def _definitions(self, node: ast.AST, seen: set[ast.AST]) -> Iterator[ast.AST]:
        """The imported names and the classes to which an expression leads back."""
        if node in seen:
            return
        seen.add(node)
        if isinstance(node, ast.ClassDef) or self.names.origins(node):
            yield node
        for source in self._sources(node):
            yield from self._definitions(source, seen)

    def _sources(self, node: ast.AST) -> list[ast.AST]:
        """The nodes from which an expression takes its value or its class, one step back."""
        if isinstance(node, ast.Name):
            sources: list[ast.AST] = []
            for binder in self.names.visible_binders(node):
                sources += self._bound_to(binder)
            if node.id in ("self", "super"):
                sources += self._enclosing_class(node)
            return sources
        if isinstance(node, ast.Attribute):
            return list(self._assigned.get(ast.unparse(node), []))
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute) and node.func.attr in _RETURN_THEIR_MODULE:
                return [node.func.value]
            return [node.func]
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        return []

    def _bound_to(self, binder: ast.AST) -> list[ast.AST]:
        """What a name gets from a node that binds it. A function stands for what it returns."""
        if isinstance(binder, ast.FunctionDef):
            return self._returned.get(binder, [])
        return [binder] if isinstance(binder, ast.ClassDef) else list(self._given_to(binder))

    def _given_to(self, target: ast.AST) -> list[ast.expr]:
        """The value and the annotation that a variable, an attribute or an argument gets."""
        statement = target if isinstance(target, ast.arg) else self.names.parent_of[target]
        if not isinstance(statement, ast.arg | ast.Assign | ast.AnnAssign):
            return []
        return [node for node in (getattr(statement, "value", None), getattr(statement, "annotation", None)) if node]

    def _enclosing_class(self, node: ast.AST | None) -> list[ast.AST]:
        while node is not None and not isinstance(node, ast.ClassDef):
            node = self.names.parent_of.get(node)
        return [] if node is None else [node]
