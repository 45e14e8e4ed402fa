"""A training program as plain data. Its `repr` is Python that builds it again."""

import dataclasses
from dataclasses import dataclass, field


class _Terse:
    """A dataclass whose `repr` leaves out the fields that have their defaults."""

    def __repr__(self):
        defaults = defaults_of(self)
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if (name, value) not in defaults.items()]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(repr=False)
class Block(_Terse):
    """One residual block of the model."""

    layer: str = "linear"
    wrap: dict | None = None  # the arguments of its own FSDP wrapper. Without FSDP, {} flattens its parameters
    recompute: str | None = None  # by checkpoint_wrapper "inside" or "outside" that wrapper, or by torch
    output: str = "tensor"  # the container in which it returns its result
    frozen: bool = False


@dataclass(repr=False)
class Step(_Terse):
    """A training step, whose `do` names a function in `passes.py`, or else what happens between two."""

    do: str
    route: str = "all"  # which blocks run
    zero: str = "none"  # how the gradients are reset
    clip: str | None = None  # the type of the norm
    variant: int = 0


@dataclass(repr=False)
class Program(_Terse):
    kind: str
    ranks: int = 2
    seed: int = 0
    optimizer: str = "sgd"
    options: dict = field(default_factory=dict)  # the arguments of the outermost shim
    extras: list[str] = field(default_factory=list)
    output: str = "tensor"
    blocks: list[Block] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    move: tuple[str, str] | None = None  # the files through which training goes on, and the wrapping that it goes on in

    def does(self, *names):
        """Whether a step has one of these names."""
        return any(step.do in names for step in self.steps)

    def as_script(self):
        """A script that runs this program and prints its verdict."""
        lines = ["from tests.random_programs.judge import report"]
        lines += ["from tests.random_programs.program import Block, Program, Step", "", "program = Program("]
        defaults = defaults_of(self)
        for name, value in vars(self).items():
            if name in ("blocks", "steps") and value:
                lines += [f"    {name}=[", *(f"        {item!r}," for item in value), "    ],"]
            elif (name, value) not in defaults.items():
                lines.append(f"    {name}={value!r},")
        return "\n".join([*lines, ")", 'if __name__ == "__main__":', "    report(program)"])


def defaults_of(instance):
    """The default of each field that has one."""
    defaults = {}
    for entry in dataclasses.fields(instance):
        if entry.default is not dataclasses.MISSING:
            defaults[entry.name] = entry.default
        elif entry.default_factory is not dataclasses.MISSING:
            defaults[entry.name] = entry.default_factory()
    return defaults
