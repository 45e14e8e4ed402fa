"""Cutting a program that fails down to a small one that still does."""

import dataclasses
import re
import time

from tests.random_programs.program import defaults_of


def explain_failure(program, verdict, judge, seconds):
    """A script with a small program that fails in the same way, and its verdict as a comment."""
    verdicts = {repr(program): verdict}

    def still_fails(candidate):
        verdicts[repr(candidate)] = judge(candidate)
        return _kind_of(verdicts[repr(candidate)]) == _kind_of(verdict)

    small = shrink(program, still_fails, seconds)
    return f"# {verdicts[repr(small)]}\n{small.as_script()}"


def _kind_of(verdict):
    """The words of a verdict before it goes into details."""
    return verdict.outcome, re.split("[;:]", verdict.reason)[0]


def shrink(program, still_fails, seconds):
    """The smallest program that removing one thing after another leads to, within `seconds`."""
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for candidate in _smaller(program):
            if time.monotonic() > deadline:
                return program
            if repr(candidate) not in tried:
                tried.add(repr(candidate))
                if still_fails(candidate):
                    program = candidate
                    break
        else:
            return program


def _smaller(value):
    """Each value that has one part less, or one part back at its default. Large parts come first."""
    if dataclasses.is_dataclass(value):
        defaults = defaults_of(value)
        for name, part in reversed(vars(value).items()):
            for simpler in _smaller(part):
                if simpler or name not in ("blocks", "steps"):
                    yield dataclasses.replace(value, **{name: simpler})
            if name in defaults and part != defaults[name] and name not in ("blocks", "steps"):
                yield dataclasses.replace(value, **{name: defaults[name]})
    elif isinstance(value, list):
        for index in reversed(range(len(value))):
            yield [*value[:index], *value[index + 1 :]]
        for index, item in enumerate(value):
            for simpler in _smaller(item):
                yield [*value[:index], simpler, *value[index + 1 :]]
    elif isinstance(value, dict):
        for removed in value:
            yield {key: item for key, item in value.items() if key != removed}
