"""Lazy functions from one `Checkpoint` to another. They rearrange tensors, and read no values.

To add one, describe it as a `carry.Change`. One that a reading option asks for is listed in `as_asked`.
"""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.options import Reading
from compat.checkpoint.transforms import naming
from compat.checkpoint.transforms.casting import cast


def as_asked(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Apply the transforms that the reading options ask for."""
    if reading.include or reading.exclude:
        checkpoint = naming.choose(checkpoint, reading.include or (), reading.exclude or ())
    if reading.rename:
        checkpoint = naming.rename(checkpoint, reading.rename)
    naming.notice_pipe(checkpoint)
    if reading.dtype is not None:
        checkpoint = cast(checkpoint, reading.dtype)
    return checkpoint
