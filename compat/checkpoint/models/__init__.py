"""What the converter knows about architectures: how their parts are split, and how another tool wants them.

To add a family, write a module with a `Family`, and list it in `_ALL` below. `family.py` has the steps and an example.

    family.py            the description of one architecture
    llama/, llama4.py, mistral.py, opt/, fairseq/     the families; `family.py` has a whole example
    any_transformers/    a model of no family, which has the names of transformers already
    export.py            the steps that all translations share, and their result
    config*.py           the user's entries and the config that is written; `agreement.py` compares the two
    carried_files.py     side files that are only copied; `tokenizers/` rewrites the others
    borrowed_files.py    which folder each side file comes from; `generation.py` keeps the special tokens in step
    *_rules.py           how each tensor is split over tensor-parallel parts; `new_parts.py` cuts anew
"""

from collections.abc import Mapping

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError, UnsupportedError
from compat.checkpoint.models import (
    any_transformers,
    borrowed_files,
    config_files,
    config_keys,
    llama,
    llama4,
    mistral,
    opt,
)
from compat.checkpoint.models.config import GivenConfig
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.fairseq import bart, fsmt, m2m, roberta, xglm
from compat.checkpoint.models.family import Family
from compat.checkpoint.models.llama import translation as llama_translation
from compat.checkpoint.models.llama.names import EMBEDDING
from compat.checkpoint.models.split_rules import Shapes
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.stores import Location

# A translation takes the first family that recognises the names and fits the settings. So where several have the
# same names, the most general comes last. They are split alike, and that last one stands for all while reading.
_ALL = (
    llama4.FAMILY,
    mistral.FAMILY,
    llama.FAMILY,
    roberta.FAMILY,
    fsmt.FAMILY,
    bart.FAMILY,
    xglm.FAMILY,
    m2m.FAMILY,
    opt.FAMILY,
)
FAMILIES = {family.name: family for family in reversed(_ALL)}


def recognise(shapes: Shapes) -> Family | None:
    """The most general family that has these names. Only a translation needs to know more."""
    return next((family for family in FAMILIES.values() if family.recognise(shapes)), None)


def part_count(shapes: Shapes) -> int:
    """How many tensor-parallel parts there are, where a known model's shapes show it. Otherwise 1."""
    family = recognise(shapes)
    return (family.part_count(shapes) if family else None) or 1


def translator(checkpoint: Checkpoint, given: GivenConfig) -> Family | None:
    """The family that gives this model other names for transformers, and derives its config."""
    shapes = checkpoint.shapes
    return next((family for family in _ALL if family.recognise(shapes) and family.fits(checkpoint, given)), None)


def to_transformers(checkpoint: Checkpoint, given: GivenConfig, beside_config: Mapping[str, Location]) -> Export:
    """The model for `from_pretrained`. `beside_config` are the files in the folder of the user's config."""
    _refuse_adapters(checkpoint)
    _require_assumed_tie(checkpoint, given)
    checkpoint = borrowed_files.with_files_of_the_config(checkpoint, beside_config)
    family = translator(checkpoint, given)
    translate = any_transformers.to_transformers if family is None else family.to_transformers
    export = translate(checkpoint, given)
    return _with_known_keys(export, given, f"a model of type {export.config['model_type']}")


def to_meta(checkpoint: Checkpoint, given: GivenConfig, beside_config: Mapping[str, Location], parts: int) -> Export:
    """A whole Llama for Meta's code, ready to be cut into so many parts."""
    _refuse_adapters(checkpoint)
    checkpoint = borrowed_files.with_files_of_the_config(checkpoint, beside_config)
    if llama4.FAMILY.recognise(checkpoint.shapes):
        advice = f"Pass {option('format', 'transformers')}, or convert to safetensors."
        raise UnsupportedError("is a Llama 4, and Meta's format is written only for Llama 1 to 3", advice=advice)
    return _with_known_keys(llama_translation.to_meta(checkpoint, given, parts), given, "a Llama in Meta's code")


def _refuse_adapters(checkpoint: Checkpoint) -> None:
    if adapters := [name for name in checkpoint.weights if assumptions.ADAPTER.search(name)]:
        raise UnsupportedError(
            f"has LoRA or other adapters, such as {adapters[0]}, and without them the fine-tune would be lost",
            advice="Convert to safetensors, load that into the model with its adapters, merge them there, as with "
            "peft's merge_and_unload, and convert the result.",
        )


def _require_assumed_tie(checkpoint: Checkpoint, given: GivenConfig) -> None:
    """The base is read before the user's config, which may show that the run had no such tie."""
    if checkpoint.origin.is_head_tie_assumed and given.get("tie_word_embeddings") is False:
        raise MismatchError(
            "has only one of the head and the embedding, which the base ties and the given config does not",
            advice=f"Put the run's config.json beside its weights, or pass {option('model')}.",
        )


def _with_known_keys(export: Export, given: GivenConfig, owner: str) -> Export:
    """Refuse a typed entry that the architecture does not have, or that has a value of the wrong kind."""
    if export.settings is not None:
        config_keys.require_known(given, export.settings, owner)
        config_keys.require_same_kinds(given, export.settings)
    return export


def notice_next_step(checkpoint: Checkpoint) -> None:
    """For an output that keeps the source's names: say whose they are, and how to get the other tool's."""
    origin, family = checkpoint.origin, recognise(checkpoint.shapes)
    if not origin.files:
        return
    if family is not None and (origin.parts > 1 or config_files.PARAMS in origin.side_files):
        checkpoint.findings.notice(
            f"The output keeps {family.trained_by}'s names. For a transformers model, pass "
            f"{option('format', 'transformers')}."
        )
    elif EMBEDDING in checkpoint.weights and config_files.CONFIG in origin.side_files:
        checkpoint.findings.notice(
            "These are the names of transformers, and the output keeps them. For a Llama in Meta's parts, pass "
            f"{option('format', 'meta')}. For a folder with its config, pass {option('format', 'transformers')}."
        )
