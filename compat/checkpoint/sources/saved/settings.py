"""The model's settings, where a trainer saves them with the weights."""

from typing import Any

from compat.checkpoint.containers.objects import as_dict
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.plain_data import PlainData


def settings_of(envelope: Envelope) -> dict[Any, Any]:
    """The settings as plain data. Empty where the file has none."""
    for first, *rest in envelope.trainer.settings_at if envelope.trainer else ():
        settings = PlainData(Findings()).convert((as_dict(envelope.tree) or {}).get(first), ())
        for key in rest:
            settings = settings.get(key) if isinstance(settings, dict) else None
        if isinstance(settings, dict) and settings:
            return settings
    return {}
