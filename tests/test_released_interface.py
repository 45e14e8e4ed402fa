"""What was released stays: each public name with its arguments, each flag, and the keys of `--json`.

At a release, `python -m tests.test_released_interface` records the interface anew.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import pytest

from compat._tables.names import EXPORTS, OLD_PATHS, SHIMS
from compat.migrate.cli import main

RECORD = Path(__file__).parent / "fixtures" / "released_interface.json"
EXAMPLE = str(Path(__file__).parents[1] / "examples" / "fsdp_checkpoint")


def parameters_of(value):
    """Each parameter as its name, its kind and its default. Defaults that are not plain data only count as present."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []

    def default_of(parameter):
        if parameter.default is parameter.empty:
            return "required"
        return repr(parameter.default) if isinstance(parameter.default, int | float | str | None) else "optional"

    return [f"{parameter.name} {parameter.kind.name} {default_of(parameter)}" for parameter in parameters]


def members_of(path, value):
    """The signatures of a name and, for a class, of the public members that compat gives it."""
    signatures = {path: parameters_of(value)}
    for base in value.__mro__ if isinstance(value, type) else ():
        if base.__module__.startswith("compat."):
            own = (name for name in vars(base) if not name.startswith("_"))
            signatures |= {f"{path}.{name}": parameters_of(getattr(value, name)) for name in own}
    return signatures


def public_names():
    modules = {name: importlib.import_module(f"compat.{name}").__all__ for name in ("checkpoint", "testing", "run")}
    signatures = {}
    for module, names in [*modules.items(), *SHIMS.items()]:
        for name in names:
            signatures |= members_of(f"{module}:{name}", find(f"{module}:{name}"))
    aliases = [f"{module}:{name}" for module, names in EXPORTS.items() for name in names]
    aliases += [f"{old}:{name}" for old, today in OLD_PATHS.items() for name in SHIMS.get(today, ())]
    return {alias: [] for alias in aliases} | signatures


def find(path):
    module, _, names = path.partition(":")
    value = importlib.import_module(f"compat.{module}")
    for name in names.split("."):
        value = getattr(value, name)
    return value


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(list(arguments))
    return output.getvalue()


def flags():
    commands = ("inspect", "convert", "verify", "imports", "audit", "prove")
    helps = {command: printed(command, "--help") for command in commands}
    return {command: sorted(set(re.findall(r"(?<=[\s\[])--?[a-z][a-z-]*", text))) for command, text in helps.items()}


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "inspect": ["inspect", EXAMPLE],
            "convert": ["convert", EXAMPLE, "-o", f"{folder}/out.pt"],
            "verify": ["verify", EXAMPLE, f"{folder}/out.pt"],
            "refusal": ["inspect", f"{folder}/absent"],
        }
        reports = {name: json.loads(printed(*command, "--json")) for name, command in commands.items()}
    reports["optimizer"] = reports["inspect"]["optimizer"]
    reports["weight"] = next(iter(reports["inspect"]["weights"].values()))
    return {name: sorted(report) for name, report in reports.items()}


def accepts_released_calls(today, released):
    def positional(parameters):
        return [parameter for parameter in parameters if " POSITIONAL" in parameter]

    added = [parameter for parameter in today if parameter not in released and " VAR_" not in parameter]
    keeps_order = positional(today)[: len(positional(released))] == positional(released)
    return keeps_order and set(released) <= set(today) and not any(own.endswith(" required") for own in added)


def test_every_released_name_takes_its_arguments():
    released = json.loads(RECORD.read_text())["names"]
    today = {path: parameters_of(find(path)) for path in released}
    assert [path for path, own in released.items() if own and not accepts_released_calls(today[path], own)] == []


@pytest.mark.parametrize("part", [flags, json_keys])
def test_the_command_line_keeps_its(part):
    today = part()
    for name, released in json.loads(RECORD.read_text())[part.__name__].items():
        assert set(released) <= set(today[name]), name


@pytest.mark.parametrize(
    "changed", [lambda a: None, lambda b=1, a=0: None, lambda a, b=2: None, lambda a, b=1, *, c: None]
)
def test_the_check_sees_a_changed_signature(changed):
    assert not accepts_released_calls(parameters_of(changed), parameters_of(lambda a, b=1: None))


if __name__ == "__main__":
    parts = {"names": public_names(), "flags": flags(), "json_keys": json_keys()}
    sections = (",\n".join(f"{json.dumps(key)}: {json.dumps(own)}" for key, own in p.items()) for p in parts.values())
    RECORD.write_text("{" + ",\n".join(f'"{n}": {{\n{s}\n}}' for n, s in zip(parts, sections, strict=True)) + "}\n")
