"""Pick one of the state dicts that a trainer saves apart and that are read as one, such as VISSL's trunk."""

from dataclasses import replace
from typing import Any, NamedTuple

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.containers.trees import with_value
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Member, Unit
from compat.checkpoint.options import Reading, option
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.keys import normalised
from compat.checkpoint.sources.saved.plain_data import KeyPath, dotted


class Child(NamedTuple):
    """One of the state dicts that together are a trainer's model."""

    weights_at: KeyPath  # of the whole model
    path: str  # in that model

    def holds(self, name: str) -> bool:
        return names.is_within(name, self.path)

    def local(self, name: str) -> str:
        """A name of the model as the child has it."""
        return name[len(self.path) + 1 :]

    def items(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """The items that are the child's, under its names for them."""
        return {self.local(name): value for name, value in by_name.items() if self.holds(name)}


def chosen_child(envelope: Envelope, key: str | None) -> Child | None:
    """The child that a key leads to, by its path in the file."""
    trainer = envelope.trainer
    if key is None or trainer is None or (at := trainer.weights_at or ()) not in envelope.weights:
        return None
    head, _, path = normalised(key).partition(f"{dotted(at)}.")
    child = Child(at, path)
    is_there = not head and path.partition(".")[0] in trainer.children and child.items(envelope.weights[at].tensors)
    return child if is_there else None


def only_child(envelopes: Ranked[Envelope], child: Child, reading: Reading, findings: Findings) -> Ranked[Envelope]:
    """The envelopes as if the child were the model."""
    if not reading.weights_only and any(envelope.optimizers for envelope in envelopes.values):
        cause = f"has one optimizer for the whole model, of which {child.path} is only a child"
        raise UnsupportedError(cause, file=envelopes.files[0], advice=f"Pass {option('weights_only')}.")
    if others := [name for name in envelopes.first.weights[child.weights_at].tensors if not child.holds(name)]:
        findings.drop(listing(others, None), f"only {child.path} was asked for", in_any_envelope=True)
    return envelopes.map(lambda envelope: _narrowed(envelope, child))


def _narrowed(envelope: Envelope, child: Child) -> Envelope:
    if child.weights_at not in envelope.weights:
        return envelope
    whole = envelope.weights[child.weights_at]
    modules = tuple(child.items(dict.fromkeys(whole.modules or ()))) or None
    tensors, others = child.items(whole.tensors), child.items(whole.others)
    narrowed = replace(whole, tensors=tensors, others=others, modules=modules, versions=child.items(whole.versions))
    return replace(
        envelope,
        tree=None if envelope.is_slim else with_value(envelope.tree, child.weights_at, tensors | others),
        weights={**envelope.weights, child.weights_at: narrowed},
        layouts={path: _narrowed_layout(layout, child) for path, layout in envelope.layouts.items()},
    )


def _narrowed_layout(layout: Layout, child: Child) -> Layout:
    wrappers = []
    for wrapper in (wrapper for wrapper in layout.wrappers if child.holds(wrapper.path)):
        units = tuple(_narrowed_unit(unit, child) for unit in wrapper.units)
        ties = tuple((child.local(owner), child.local(alias)) for owner, alias in wrapper.ties)
        wrappers.append(replace(wrapper, path=child.local(wrapper.path), units=units, ties=ties))
    buffer_names = tuple(child.items(dict.fromkeys(layout.buffer_names)))
    return replace(layout, wrappers=tuple(wrappers), buffer_names=buffer_names)


def _narrowed_unit(unit: Unit, child: Child) -> Unit:
    members = tuple(Member(child.local(member.name), member.shape) for member in unit.members)
    return replace(unit, key=child.local(unit.key), members=members)
