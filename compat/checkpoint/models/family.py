"""The description of one architecture, and how to write a new one.

A family says how to recognise its tensors, how to translate the whole model for transformers and, if it is saved in
tensor-parallel parts, how those split it. One that resembles another starts as `dataclasses.replace` of that, as in
`mistral.py`. Otherwise:

    def _for_conv1d(name: str, tensor: LazyTensor) -> list[LazyTensor]:
        return [Transposed(tensor) if name == "mix.weight" else tensor]  # `tensors/lazy.py` has the other views

    def _to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
        settings = checkpoint.origin.settings
        config = Config(given, checkpoint.findings)
        config.derive(model_type="tiny", architectures=["TinyForCausalLM"])
        config.derive(vocab_size=rows_of(checkpoint, "tokens.weight"), hidden_size=settings.get("width"))
        config.require("num_attention_heads", settings.get("heads"), "heads")  # refuses if nobody states it
        config.require_whole_heads("hidden_size", "num_attention_heads")
        config.assume("max_position_embeddings", 2048, "as in the published model")  # the report says so
        vocabulary, width = config.size("vocab_size"), config.size("hidden_size")
        require_shapes(checkpoint, {"tokens.weight": (vocabulary, width), **linear("mix", width, width)}, "a Tiny")
        checkpoint = carried(checkpoint, Change(values=_for_conv1d))
        checkpoint = naming.renamed(checkpoint, lambda name: f"model.{name}")
        checkpoint = tie_head(checkpoint, config, "model.tokens.weight")
        files = carried_files.tokenizer(checkpoint, config, vocabulary)
        files |= carried_files.for_translated(checkpoint, config, vocabulary)
        return translated(checkpoint, config, files, more_keys=["dropout"])

    FAMILY = Family(
        name="tiny",
        trained_by="tinyseq",
        recognise=lambda shapes: "tokens.weight" in shapes and "mix.weight" in shapes,
        to_transformers=_to_transformers,
        split_rules=SplitRules("tiny", {"tokens.weight": Split(0), "mix.weight": Split(1), "*": REPLICATED}),
        part_count=lambda shapes: parts_of_square(shape_of(shapes, "mix.weight")),
    )

- `origin.settings` is empty unless a `Trainer` has both `recognise` and `settings_at`. Without that, read a file of
  `origin.side_files`, or let the user pass `--config`.
- Set each entry that changes the logits, and that no shape shows, with `config.require`. Refuse one that transformers
  lacks with `unsupported`.
- An entry that is not set takes transformers' default, so derive the ids of the special tokens too, if only as None.
- `more_keys` are all other keys of the architecture's config. Any further one in `--config` is refused as misspelt.
- `Config` and `unsupported` are in `config.py`, `naming` in `transforms`, `carried` and `Change` in
  `transforms/carry.py`, and `Split` in `layouts/splits.py`. `export.py` has the other helpers, such as `layer_norm`
  and `within`.

Then list the family in `__init__.py`, and add a tiny checkpoint as `tests/checkpoint/models/test_original_logits.py`
describes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts.splits import Rule
from compat.checkpoint.models.config import GivenConfig
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.split_rules import Shapes, SplitRules
from compat.checkpoint.stores import Location


class FlatPart(NamedTuple):
    """What the files show of a tensor-parallel part whose weights are flat, and have no metadata."""

    settings: dict[Any, Any]
    lengths: dict[str, int]  # of each flat parameter, on one rank
    modules: tuple[str, ...]  # as far as the state dict records them
    ranks: int
    parts: Ranked[Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """An architecture under the names of the code that trained it. Most fields with a default are about parts."""

    name: str  # which `--tensor-parallel` takes
    trained_by: str  # whose names these are, for messages

    # For reading. `Shapes` maps each name to its shape, in one part or in the whole model.

    # Whether tensors with these names are this family's.
    recognise: Callable[[Shapes], bool]
    # How the parts hold each tensor, by patterns of names. Parts with a tensor that has no rule are refused.
    split_rules: SplitRules = field(default_factory=lambda: SplitRules("this model", {}))
    # The number of parts that one part's shapes show, so that a missing file is noticed. None if they do not.
    part_count: Callable[[Shapes], int | None] = lambda shapes: None
    # The same, as far as the side files state it.
    stated_part_count: Callable[[Shapes, Mapping[str, Location]], int | None] = lambda shapes, side_files: None
    # Refuses a first part whose weights are not what they seem, such as quantised ones without their scales.
    review: Callable[[Checkpoint], None] = lambda checkpoint: None
    # The model of a flat part, from the saved settings. None if those are not this family's.
    model_of_flat: Callable[[FlatPart], PlainModel | None] = lambda part: None
    # Why a model that the user gave cannot be the one of these saved settings. None if nothing shows that.
    contradiction: Callable[[dict[Any, Any], PlainModel], str | None] = lambda settings, model: None
    # How the names end of tensors that old files hold, and that a running model computes for itself.
    derived: tuple[str, ...] = ()

    # For cutting a whole model into new parts.

    # The numbers of attention heads that the files state. No part may cut inside a head.
    head_counts: Callable[[Checkpoint], list[int]] = lambda checkpoint: []
    # The rules, by name, that depend on more than shapes, for a source that was never split.
    rules_for_whole: Callable[[Checkpoint], dict[str, Rule]] = lambda checkpoint: {}

    # For `--format transformers`.

    # Tells apart families that have the same names, by the saved settings and the user's entries.
    fits: Callable[[Checkpoint, GivenConfig], bool] = lambda checkpoint, given: True
    # The whole model under transformers' names, with its config and tokenizer. It ends in `export.translated`.
    to_transformers: Callable[[Checkpoint, GivenConfig], Export]


def shape_of(shapes: Shapes, suffix: str) -> tuple[int, ...] | None:
    """The shape of the first tensor whose name is `suffix`, or ends in it."""
    return next((shape for name, shape in shapes.items() if f".{name}".endswith(f".{suffix}")), None)


def parts_of_square(shape: tuple[int, ...] | None) -> int | None:
    """The number of parts, from one part's share of a square matrix that was split on dim 1."""
    if shape is None or len(shape) != 2 or not shape[1] or shape[0] % shape[1]:
        return None
    return shape[0] // shape[1]
