"""Refusals of the checkpoint methods. Each is also of the type that fairscale's callers expect."""

from compat.checkpoint.errors import MismatchError, MissingError, UnsupportedError

CONVERT_ADVICE = (
    "Merge the files of all ranks with `python -m compat.migrate convert SOURCE -o whole.pt`, "
    'and give its "model" entry to load_state_dict().'
)


class DoesNotFitError(MismatchError, RuntimeError):
    """Saved state is not that of this model, this wrapping or this world size."""


class MissingKeyError(MissingError, KeyError):
    """A rank's state dict lacks a shard that its metadata describes."""


class NotGatherableError(UnsupportedError, NotImplementedError):
    """Optimizer state has a form that fairscale's gathered dict cannot hold."""

    default_advice = (
        "Save each rank's optimizer.state_dict(), local_state_dict() and local_metadata_dict(), "
        "and merge them with `python -m compat.migrate convert`."
    )
