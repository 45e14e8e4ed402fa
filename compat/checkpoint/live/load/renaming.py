"""With `rename=`, the live model can help to read the files only under the names that those have."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.options import Reading
from compat.checkpoint.transforms import naming
from compat.checkpoint.transforms.carry import Change, carried_model


class BeforeRenaming:
    """The inverse of a reading's `rename`, for one source. `saved` is that source under its own names."""

    def __init__(self, saved: Checkpoint, reading: Reading) -> None:
        self._positions = {name: position for position, name in enumerate(saved.state_dict())}
        chosen = naming.choose(saved, reading.include or (), reading.exclude or ())
        self._old_names = {naming.new_name(name, reading.rename or {}): name for name in chosen.state_dict()}

    def names(self, name: str) -> list[str]:
        """The name that a live tensor has in the source, as a list. It is empty if another tensor has that name."""
        if name in self._old_names:
            return [self._old_names[name]]
        return [] if name in self._positions else [name]

    def rules(self, live_rules: dict[str, Any]) -> dict[str, Any]:
        """Split rules by the names in the source, from those by the live names."""
        rules: dict[str, Any] = {}
        for name, rule in live_rules.items():
            rules |= dict.fromkeys(self.names(name), rule)
        return rules

    def model(self, live: PlainModel) -> PlainModel:
        """The live model as the saving run would have had it. State by position follows the order of that run."""
        model = carried_model(live, Change(names=self.names))
        held = [name for name in model.order if name in self._positions]
        if held == self._in_saved_order(held):
            return model
        groups = model.groups
        if groups is not None:
            places = {name: place for place, name in enumerate(model.parameters)}
            follow_the_model = all(group == sorted(group, key=places.__getitem__) for group in groups)
            groups = list(map(self._in_saved_order, groups)) if follow_the_model else None
        parameters = {name: model.parameters[name] for name in self._in_saved_order(list(model.parameters))}
        return replace(model, parameters=parameters, order=self._in_saved_order(model.order), groups=groups)

    def _in_saved_order(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: self._positions.get(name, len(self._positions)))
