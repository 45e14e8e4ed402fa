"""The trainers whose checkpoints have a known form. To add one, write a `Trainer` record, and list it here."""

from collections.abc import Iterator

from compat.checkpoint.stores import Location
from compat.checkpoint.trainers import fairseq, of_fairscale, of_torch, torchtune, vissl
from compat.checkpoint.trainers.trainer import Folder, Trainer, Tree

__all__ = ["Folder", "Trainer", "folders_around", "named", "numbered_patterns", "recognise", "shared_file"]

# The first that fits counts.
TRAINERS = (fairseq.TRAINER, vissl.TRAINER, torchtune.TRAINER, *of_torch.TRAINERS, *of_fairscale.TRAINERS)

numbered_patterns = [pattern for trainer in TRAINERS for layout in trainer.folders for pattern in layout.numbered]


def named(name: str | None) -> Trainer | None:
    return next((trainer for trainer in TRAINERS if trainer.name == name), None)


def recognise(tree: Tree) -> Trainer | None:
    """The trainer that wrote a file with this top-level dict."""
    return next((trainer for trainer in TRAINERS if trainer.recognise(tree)), None)


def folders_around(weights: Location) -> Iterator[tuple[Trainer, Folder, Location]]:
    """The trainers that name their weights like this file, each with its layout and the checkpoint's folder."""
    for trainer in TRAINERS:
        for layout in trainer.folders:
            if (folder := layout.around(weights)) is not None:
                yield trainer, layout, folder


def shared_file(path: Location) -> Location | None:
    """The file with the rest of the model, if this one is named as one rank's experts."""
    return next(filter(None, (trainer.shared_file(path) for trainer in TRAINERS)), None)
