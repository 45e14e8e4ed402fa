"""What the names in a file stand for, scope by scope."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from compat._tables.names import has_shim
from compat._tables.replacements import REPLACEMENTS
from compat.migrate.scan.mentions import COMPAT, FAIRSCALE

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BINDING_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.ClassDef, ast.FunctionDef)


@dataclass(eq=False)
class Scope:
    """A module, class, function or comprehension, with the nodes that bind each name in it."""

    node: ast.AST
    parent: "Scope | None"
    binders: dict[str, list[ast.AST]] = field(default_factory=dict)


class Names:
    """The nodes of one file, with their parents and scopes."""

    def __init__(self, tree: ast.Module) -> None:
        self.module = Scope(tree, None)
        self.scope_of: dict[ast.AST, Scope] = {}
        self.parent_of: dict[ast.AST, ast.AST] = {}
        pending: list[tuple[ast.AST, Scope]] = [(tree, self.module)]
        while pending:  # not recursive, because long expressions nest deeply
            node, scope = pending.pop()
            self.scope_of[node] = scope
            for child, child_scope in _children(node, scope):
                self.parent_of[child] = node
                pending.append((child, child_scope))
        self.nodes = list(self.scope_of)
        for node in self.nodes:
            for name in _bound_by(node):
                self.scope_of[node].binders.setdefault(name, []).append(node)
        for node in self.nodes:
            if isinstance(node, ast.Global):
                for name in node.names:
                    binders = self.scope_of[node].binders.pop(name, [])
                    self.module.binders.setdefault(name, []).extend(binders)

    def binders(self, name: str) -> list[ast.AST]:
        """Every node that binds this name, in any scope."""
        return [node for node in self.nodes if name in _bound_by(node)]

    def is_bound(self, name: ast.Name) -> bool:
        return bool(self.visible_binders(name))

    def origins(self, expression: ast.AST, _seen: tuple[ast.AST, ...] = ()) -> set[str]:
        """The dotted paths of imported things that a name, or a chain of attributes, may stand for."""
        suffix = ""
        while isinstance(expression, ast.Attribute):
            suffix = f".{expression.attr}{suffix}"
            expression = expression.value
        if not isinstance(expression, ast.Name):
            return set()
        paths = set()
        binders = self.visible_binders(expression)
        for binder in self._in_force(binders, expression):
            statement = self.parent_of[binder]
            if isinstance(binder, ast.alias):
                paths.add(imported_path(statement, binder))
            elif isinstance(statement, ast.Assign) and binder not in _seen:
                paths |= self.origins(statement.value, (*_seen, *binders))
        if not binders:
            paths = self._starred(expression.id)
        return {path + suffix for path in paths}

    def uses(self, binder: ast.Name) -> list[ast.Name]:
        """The places that may read what was bound here."""
        namesakes = (node for node in self.nodes if isinstance(node, ast.Name) and node.id == binder.id)
        return [node for node in namesakes if isinstance(node.ctx, ast.Load) and binder in self.visible_binders(node)]

    def users_of(self, value: ast.expr) -> list[tuple[ast.AST, ast.AST]]:
        """Each node that uses a value, at once or through a variable, with its child that holds the value."""
        user = self.parent_of[value]
        target = user.targets[0] if isinstance(user, ast.Assign) else None
        holders = self.uses(target) if isinstance(target, ast.Name) else [value]
        return [(self.parent_of[holder], holder) for holder in holders]

    def defined_name(self, name: ast.Name) -> str:
        """The name before an import changed it: `a` for the `b` of `from module import a as b`."""
        return next((binder.name for binder in self.visible_binders(name) if isinstance(binder, ast.alias)), name.id)

    def called_name(self, node: ast.AST | None) -> str:
        """The last part of the name of the function that a node calls. It is empty if the node is no call."""
        if not isinstance(node, ast.Call):
            return ""
        return self.defined_name(node.func) if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")

    def _in_force(self, binders: list[ast.AST], name: ast.Name) -> list[ast.AST]:
        """The binders that can reach a use. One that always runs ends those above it, and reaches no line above it."""
        first, last = 0, sys.maxsize
        for binder in binders:
            scope = self.scope_of[binder]
            statement = self.parent_of[binder] if isinstance(binder, ast.alias | ast.Name) else binder
            if not isinstance(statement, _BINDING_STATEMENTS) or self.parent_of[statement] is not scope.node:
                continue
            # A function reads the module's names when it is called, which is usually after the last line.
            if (statement.end_lineno or 0) < name.lineno or (scope is self.module and self._is_in_function(name)):
                first = max(first, statement.lineno)
            elif statement.lineno > name.lineno and scope is self.scope_of[name]:
                last = min(last, statement.lineno)
        # What a function binds with `global` can arrive at any time.
        return [node for node in binders if first <= getattr(node, "lineno", first) < last or self._is_global(node)]

    def _is_global(self, binder: ast.AST) -> bool:
        """Whether a `global` statement has moved a binder out of its own scope."""
        return not any(binder in self.scope_of[binder].binders.get(name, ()) for name in _bound_by(binder))

    def _is_in_function(self, node: ast.AST) -> bool:
        return isinstance(self.scope_of[node].node, _FUNCTIONS)

    def visible_binders(self, name: ast.Name) -> list[ast.AST]:
        """The nodes that bind a name in the innermost scope that has any."""
        scope: Scope | None = self.scope_of[name]
        while scope is not None:
            if name.id in scope.binders and (scope is self.scope_of[name] or not isinstance(scope.node, ast.ClassDef)):
                return scope.binders[name.id]
            scope = scope.parent
        return []

    def _starred(self, name: str) -> set[str]:
        """The paths in fairscale and the shims from which a star import may have brought a name."""
        paths = set()
        for star in self.module.binders.get("*", []):
            if isinstance(star, ast.alias):
                path = imported_path(self.parent_of[star], star).removesuffix("*") + name
                package, _, inner_path = path.partition(".")
                if package in (FAIRSCALE, COMPAT) and (has_shim(inner_path) or inner_path in REPLACEMENTS):
                    paths.add(path)
        return paths


def imported_path(statement: ast.AST, alias: ast.alias) -> str:
    """The dotted path behind the name that an import binds: `a.b` for `from a import b`, and `a` for `import a.b`."""
    if isinstance(statement, ast.ImportFrom):
        return f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
    return alias.name if alias.asname else alias.name.partition(".")[0]


def _children(node: ast.AST, scope: Scope) -> Iterator[tuple[ast.AST, Scope]]:
    """A node's children, each with the scope in which Python evaluates it."""
    opens_scope = isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef))
    inner = Scope(node, scope) if opens_scope else scope
    for name, value in ast.iter_fields(node):
        if isinstance(node, ast.arguments) and name.endswith("defaults"):
            child_scope = scope.parent or scope
        else:
            child_scope = scope if name in ("decorator_list", "bases", "keywords", "returns") else inner
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield child, child_scope


def _bound_by(node: ast.AST) -> list[str]:
    """The names that a node binds."""
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.arg):
        return [node.arg]
    if isinstance(node, ast.Global | ast.Nonlocal):
        return node.names
    # Definitions, `except ... as`, patterns and type parameters.
    name = getattr(node, "name", None) or getattr(node, "rest", None)
    return [name] if isinstance(name, str) else []
