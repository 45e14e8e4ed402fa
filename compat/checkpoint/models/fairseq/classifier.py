"""The head that fairseq adds to RoBERTa and BART for classifying sentences."""

from typing import NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import AmbiguousError, listing
from compat.checkpoint.models.config import Config, unsupported
from compat.checkpoint.models.export import Shapes, linear, require_tensors, rows_of, within
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.options import option

_HEADS = "classification_heads"


class Classifier(NamedTuple):
    """A classification head: its module's name, and the shapes that its tensors must have."""

    path: str  # in fairseq's model
    shapes: Shapes


def classifier_of(checkpoint: Checkpoint, config: Config, settings: Settings, width: int) -> Classifier | None:
    """The model's one head, if it has any. Its labels go into the config."""
    names = list(dict.fromkeys(name.split(".")[1] for name in checkpoint.weights if name.startswith(f"{_HEADS}.")))
    if not names:
        return None
    if len(names) > 1:
        advice = f"Leave out all but one, as with {option('exclude', [f'{_HEADS}.{names[-1]}.*'])}."
        raise AmbiguousError(f"has several classification heads, {listing(names)}, and transformers one", advice=advice)
    if settings.get("pooler_activation_fn", "tanh") != "tanh":
        raise unsupported("pooler_activation_fn", settings["pooler_activation_fn"], "transformers")
    path = f"{_HEADS}.{names[0]}"
    require_tensors(checkpoint, [f"{path}.out_proj.weight"], "a classifier")
    labels = [f"LABEL_{number}" for number in range(rows_of(checkpoint, f"{path}.out_proj.weight") or 0)]
    config.derive(id2label={str(number): label for number, label in enumerate(labels)})
    return Classifier(path, within(path, linear("dense", width, width) | linear("out_proj", len(labels), width)))
