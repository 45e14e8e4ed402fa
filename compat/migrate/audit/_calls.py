"""Tell a wrapper's method from its namesakes by what the code does with it."""

import ast
import re
from typing import NamedTuple

from compat.migrate.scan.names import Names


class Arguments(NamedTuple):
    """The arguments of one call."""

    positional: list[ast.expr]
    keywords: set[str | None]


def arguments_given(user: ast.AST, method: ast.AST, names: Names) -> Arguments | None:
    """The arguments with which a node calls a method, or binds it by `partial`. It is None if it does neither."""
    if not isinstance(user, ast.Call):
        return None
    keywords = {keyword.arg for keyword in user.keywords}
    if user.func is method:
        return Arguments(user.args, keywords)
    if names.called_name(user) == "partial" and user.args[:1] == [method]:
        return Arguments(user.args[1:], keywords)
    return None


def calls_of(method: ast.expr, names: Names) -> list[Arguments]:
    calls = [arguments_given(user, holder, names) for user, holder in names.users_of(method)]
    return [call for call in calls if call is not None]


def is_used_as_setting(value: ast.expr, names: Names) -> bool:
    """Whether a value is put to any use besides being called, or tested for its presence."""
    for user, holder in names.users_of(value):
        is_identity = isinstance(user, ast.Compare) and isinstance(user.ops[0], ast.Is | ast.IsNot)
        is_condition = isinstance(user, ast.BoolOp | ast.UnaryOp) or getattr(user, "test", None) is holder
        is_tested = is_identity or is_condition or names.called_name(user) == "callable"
        if not is_tested and arguments_given(user, holder, names) is None:
            return True
    return False


def fits_fairscale(name: str, call: Arguments) -> bool:
    """Whether a call fits fairscale's method, and not torch's function or method of that name."""
    positional, keywords = call
    if name == "consolidate_state_dict":
        return "recipient_rank" in keywords
    if name == "summon_full_params":  # torch's takes the module
        return all(isinstance(argument, ast.Constant) for argument in positional) and "module" not in keywords
    if name == "no_sync":  # Accelerate's takes the model
        return not positional and not keywords
    # The others clip. torch's functions take the parameters ahead of the limit.
    has_two_operands = len(positional) > 1 or (bool(positional) and "max_norm" in keywords)
    takes_parameters = has_two_operands and re.search(r"param|grads", ast.unparse(positional[0])) is not None
    return not takes_parameters and "parameters" not in keywords
