"""The next steps that several refusals share."""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.options import option

ONE_SAVE = "Use the files of one save: restore this one from the same run and step as the others."


def or_weights_only() -> str:
    return f"Or pass {option('weights_only')} to convert the weights alone."


def ask_for_model(checkpoint: Checkpoint) -> str:
    """The next step where optimizer state cannot be paired with parameters."""
    if checkpoint.model is not None and checkpoint.model.groups is not None:
        return f"Check that the model and the optimizer are built as in the saving run. {or_weights_only()}"
    return (
        f"Pass {option('model')} with a callable that returns (model, optimizer) as the saving run built them. "
        + or_weights_only()
    )
