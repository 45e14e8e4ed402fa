"""Layers that hand tensors past their neighbours, and the check that each such tensor arrives once."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat.nn.pipe.skip.namespace import Namespace
from compat.nn.pipe.skip.tracker import SkipName, current_skip_tracker

__all__ = ["pop", "skippable", "stash", "verify_skippables"]

_Layer = TypeVar("_Layer", bound="Skippable")
_ByName = dict[str, torch.Tensor | None]


@dataclass(eq=False)
class stash:
    """`yield stash(name, tensor)` in a skippable layer's `forward` keeps a tensor, or None, for a later layer."""

    name: str
    tensor: torch.Tensor | None


@dataclass(eq=False)
class pop:
    """`tensor = yield pop(name)` in a skippable layer's `forward` takes what an earlier layer has stashed."""

    name: str


class Skippable(nn.Module):
    """The base of the classes that `skippable` makes. The decorated layer is its child `module`, as its keys show."""

    module_cls: ClassVar[type[nn.Module]]
    stashable_names: ClassVar[frozenset[str]]
    poppable_names: ClassVar[frozenset[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.module_cls(*args, **kwargs)
        self.namespaces: dict[str, Namespace] = {}

    def __repr__(self) -> str:
        return f"@skippable({self.module})"

    def isolate(self: _Layer, ns: Namespace, *, only: Iterable[str] | None = None) -> _Layer:
        """Put this layer's skips, or `only` some, into a namespace, and return the layer."""
        names = self.stashable_names | self.poppable_names if only is None else only
        self.namespaces.update(dict.fromkeys(names, ns))
        return self

    def namespaced(self, name: str) -> SkipName:
        """A skip's name together with its namespace, which is None unless it was isolated."""
        return self.namespaces.get(name), name

    def stashable(self) -> list[SkipName]:
        """The skips that this layer stashes."""
        return [self.namespaced(name) for name in sorted(self.stashable_names)]

    def poppable(self) -> list[SkipName]:
        """The skips that this layer pops."""
        return [self.namespaced(name) for name in sorted(self.poppable_names)]

    def forward(self, input: Any) -> Any:
        """Call the decorated layer, and carry out its commands with the current tracker."""
        waiting = current_skip_tracker().tensors
        to_pop: _ByName = {}
        for namespace, name in self.poppable():
            if (namespace, name) not in waiting:
                raise RuntimeError(f"{name!r} has not been stashed. An earlier layer of this namespace must stash it.")
            to_pop[name] = waiting.pop((namespace, name))

        stashed: _ByName = {}
        output = self.module(input)
        if isinstance(output, Generator):
            output = self._follow_commands(output, to_pop, stashed)

        if forgotten := self.stashable_names - stashed.keys():
            raise RuntimeError(f"{type(self).__name__} did not stash {_quoted(forgotten)}, which must be stashed.")
        if to_pop:
            raise RuntimeError(f"{type(self).__name__} did not pop {_quoted(to_pop)}, which must be popped.")
        for name, tensor in stashed.items():
            waiting[self.namespaced(name)] = tensor
        return output

    def _follow_commands(self, commands: Generator[Any, Any, Any], to_pop: _ByName, stashed: _ByName) -> Any:
        """Run the layer's `forward` to its end, and return its output."""
        answer = None
        while True:
            try:
                command = commands.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(command, stash):
                if command.name not in self.stashable_names:
                    raise RuntimeError(f"{command.name!r} has not been declared as stashable. Add it to stash=[...].")
                stashed[command.name], answer = command.tensor, None
            elif isinstance(command, pop):
                if command.name not in self.poppable_names:
                    raise RuntimeError(f"{command.name!r} has not been declared as poppable. Add it to pop=[...].")
                if command.name not in to_pop:
                    raise RuntimeError(f"{command.name!r} was popped already. Keep the tensor from the first pop.")
                answer = to_pop.pop(command.name)
            else:
                raise TypeError(f"A skippable layer may yield only stash(...) or pop(...), and yielded {command!r}.")


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[nn.Module]], type[Skippable]]:
    """A class decorator for a layer whose `forward` yields `stash` and `pop` commands, once for each of these names."""
    names = {"stashable_names": frozenset(stash), "poppable_names": frozenset(pop)}

    def decorate(module_cls: type[nn.Module]) -> type[Skippable]:
        origin = {"__module__": module_cls.__module__, "__doc__": module_cls.__doc__}
        return type(module_cls.__name__, (Skippable,), {"module_cls": module_cls, **names, **origin})

    return decorate


def verify_skippables(module: nn.Sequential) -> None:
    """Raise a TypeError unless each skip is stashed by one of the Sequential's layers, and popped by a later one."""
    stashed: list[SkipName] = []
    popped: list[SkipName] = []
    problems = []  # in the words that fairscale's users know
    for layer_name, layer in module.named_children():
        if not isinstance(layer, Skippable):
            continue
        in_both = layer.stashable_names & layer.poppable_names
        for name in sorted(in_both):
            problems.append(f"{layer_name!r} declared {name!r} both as stashable and as poppable")
        for name in sorted((layer.stashable_names | layer.poppable_names) - in_both):
            skip = layer.namespaced(name)
            role, seen = ("stashable", stashed) if name in layer.stashable_names else ("poppable", popped)
            if skip in seen:
                problems.append(f"{layer_name!r} redeclared {name!r} as {role} but not isolated by namespace")
            elif role == "poppable" and skip not in stashed:
                problems.append(f"{layer_name!r} declared {name!r} as poppable but it was not stashed")
            else:
                seen.append(skip)
    for skip in stashed:
        if skip not in popped:
            problems.append(f"no module declared {skip[1]!r} as poppable but stashed")
    if problems:
        advice = "Each skip needs one layer that stashes it, and one later layer that pops it."
        raise TypeError("\n* ".join([advice, *problems]))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


mirror_fairscale(__name__)
