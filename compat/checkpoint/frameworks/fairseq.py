"""fairseq, its mixture-of-experts branches, and metaseq, which is a fork of it."""

import re

from compat.checkpoint.frameworks.framework import Framework
from compat.checkpoint.stores import Location

_EXPERT_FILE = re.compile(r"(.*)-rank-0(-shard0)?(\.pt)")


def _shared_file(path: Location) -> Location | None:
    match = _EXPERT_FILE.fullmatch(path.name)
    return path.with_name(f"{match[1]}-shared{match[2] or ''}{match[3]}") if match else None


FRAMEWORKS = [
    Framework(
        name="fairseq or metaseq",
        recognise=lambda tree: "model" in tree and ("optimizer_history" in tree or "last_optimizer_state" in tree),
        weights_at=("model",),
        criterion_at=("criterion",),
        main_file=_shared_file,
        gathers_optimizer=True,
        without_fairscale="fairseq reads this file as it is: drop --zero-sharding, and use another --ddp-backend than "
        "fully_sharded, or run it through `python -m compat.run`.",
    )
]
