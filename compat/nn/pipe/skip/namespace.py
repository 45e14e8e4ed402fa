"""What keeps skips of the same name apart."""

import uuid
from dataclasses import dataclass, field

from compat._imports import mirror_fairscale


@dataclass(frozen=True, order=True)
class Namespace:
    """A scope for the names of skips, which `isolate` gives to layers. Each new one differs, and a copy is the same."""

    id: uuid.UUID = field(default_factory=uuid.uuid4, init=False)


mirror_fairscale(__name__)
