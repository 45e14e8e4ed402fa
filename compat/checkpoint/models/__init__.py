"""Architectures. To add one, write a module with a `Family`, and list it here."""

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.models import any_transformers, config_files, fairseq, fairseq_settings, llama, opt
from compat.checkpoint.models.config import Entries
from compat.checkpoint.models.config_files import PARAMS
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.family import Family
from compat.checkpoint.models.llama.names import EMBEDDING
from compat.checkpoint.models.split_rules import Shapes
from compat.checkpoint.options import option

# The first that recognises a model counts.
FAMILIES = {family.name: family for family in (llama.FAMILY, fairseq.FAMILY, opt.FAMILY)}


def recognise(shapes: Shapes) -> Family | None:
    return next((family for family in FAMILIES.values() if family.recognise(shapes)), None)


def part_count(shapes: Shapes) -> int:
    """How many tensor-parallel parts there are, where a known model's shapes show it. Otherwise 1."""
    family = recognise(shapes)
    return (family.part_count(shapes) if family else None) or 1


def translates(checkpoint: Checkpoint) -> bool:
    """Whether a family gives this model other names for transformers, and derives its config."""
    family = recognise(checkpoint.shapes)
    return family is llama.FAMILY or (family is not None and fairseq_settings.has_fairseqs_names(checkpoint))


def to_transformers(checkpoint: Checkpoint, given: Entries) -> Export:
    family = recognise(checkpoint.shapes)
    export = None if family is None else family.to_transformers(checkpoint, given)
    return export or any_transformers.to_transformers(checkpoint, given)


def notice_next_step(checkpoint: Checkpoint) -> None:
    """For an output that keeps the source's names: say whose they are, and how to get the other tool's."""
    origin, family = checkpoint.origin, recognise(checkpoint.shapes)
    if not origin.files:
        return
    if family is not None and (origin.parts > 1 or origin.side_files.get(PARAMS)):
        checkpoint.findings.notice(
            f"The output keeps {family.trained_by}'s names. For a transformers model, pass "
            f"{option('format', 'transformers')}."
        )
    elif EMBEDDING in checkpoint.weights and origin.side_files.get(config_files.CONFIG):
        checkpoint.findings.notice(
            "These are the names of transformers, and the output keeps them. For a Llama in Meta's parts, pass "
            f"{option('format', 'meta')}. For a folder with its config, pass {option('format', 'transformers')}."
        )
