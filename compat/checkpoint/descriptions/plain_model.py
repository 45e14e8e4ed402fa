"""What a model tells about a checkpoint: names, shapes, ties and groups. It holds no tensor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ModelParameter(NamedTuple):
    """What a model tells about one of its parameters."""

    shape: tuple[int, ...]
    trainable: bool
    owner: str  # the first of its names


@dataclass(frozen=True)
class PlainModel:
    """The user's model without its wrappers, and the groups of its optimizer if that was given too."""

    parameters: dict[str, ModelParameter]  # in the model's order, under every tied name
    buffers: dict[str, tuple[int, ...]]  # the persistent ones
    order: list[str]  # the keys of its state dict
    groups: list[list[str]] | None = None
    group_settings: list[dict[str, Any]] = field(default_factory=list)
    must_match: bool = True  # False for a live model, which only helps to read and is compared afterwards
    description: str = "the model that was given"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def ties(self) -> dict[str, str]:
        """The owner of each later name of a tied parameter."""
        return {name: parameter.owner for name, parameter in self.parameters.items() if parameter.owner != name}

    @property
    def frozen(self) -> set[str]:
        """The names of the parameters that are not trained."""
        return {name for name, parameter in self.parameters.items() if not parameter.trainable}

    @property
    def owners(self) -> list[str]:
        """Each parameter once, under its first name."""
        return [name for name, parameter in self.parameters.items() if parameter.owner == name]
