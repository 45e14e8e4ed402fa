"""The trainers whose checkpoints have a known form. Start at `trainer`, which has the record and an example.

To add one, write a `Trainer` and list it here. A record of a few lines goes into `of_torch` or `of_fairscale`.
"""

from collections.abc import Iterator

from compat.checkpoint.stores import Location
from compat.checkpoint.trainers import fairseq, of_fairscale, of_torch, torchtune, vissl
from compat.checkpoint.trainers.trainer import Arrangement, Trainer, Tree

__all__ = ["Arrangement", "Trainer", "folders_around", "named", "numbered_patterns", "recognise", "shared_file"]

# The first that fits counts.
TRAINERS = (fairseq.TRAINER, vissl.TRAINER, torchtune.TRAINER, *of_torch.TRAINERS, *of_fairscale.TRAINERS)

_ARRANGEMENTS = [arrangement for trainer in TRAINERS for arrangement in trainer.folders]
numbered_patterns = [pattern for arrangement in _ARRANGEMENTS for pattern in arrangement.numbered]


def named(name: str | None) -> Trainer | None:
    """The trainer of this name, if there is one."""
    return next((trainer for trainer in TRAINERS if trainer.name == name), None)


def recognise(tree: Tree) -> Trainer | None:
    """The trainer that wrote a file with this top-level dict."""
    return next((trainer for trainer in TRAINERS if trainer.recognise(tree)), None)


def folders_around(weights: Location) -> Iterator[tuple[Trainer, Arrangement, Location]]:
    """The trainers that name their weights like this file, each with its arrangement and the checkpoint's folder."""
    for trainer in TRAINERS:
        for arrangement in trainer.folders:
            if (folder := arrangement.around(weights)) is not None:
                yield trainer, arrangement, folder


def shared_file(path: Location) -> Location | None:
    """The file with the rest of the model, if this one is named as one rank's experts."""
    return next(filter(None, (trainer.shared_file(path) for trainer in TRAINERS)), None)
