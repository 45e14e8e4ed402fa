"""fairseq, its mixture-of-experts branches, and metaseq, which is a fork of it."""

import re

from compat.checkpoint.stores import Location
from compat.checkpoint.trainers.trainer import Trainer, Tree

_EXPERT_FILE = re.compile(r"(.*)-rank-[0-9]+(-shard[0-9]+)?(\.pt)")


def _shared_file(path: Location) -> Location | None:
    match = _EXPERT_FILE.fullmatch(path.name)
    return path.with_name(f"{match[1]}-shared{'-shard0' if match[2] else ''}{match[3]}") if match else None


def _ties(settings: Tree) -> dict[str, str]:
    """Encoder and decoder hold one module, and the metadata lists a module only under its first name."""
    is_shared = settings.get("share_all_embeddings") is True
    return {"decoder.embed_tokens.weight": "encoder.embed_tokens.weight"} if is_shared else {}


def _expert_count(settings: Tree) -> int | None:
    count = settings.get("moe_expert_count")
    return count if type(count) is int and count > 0 else None


TRAINER = Trainer(
    name="fairseq or metaseq",
    recognise=lambda tree: "model" in tree and ("optimizer_history" in tree or "last_optimizer_state" in tree),
    weights_at=("model",),
    criterion_at=("criterion",),
    shared_file=_shared_file,
    settings_at=(("cfg", "model"), ("args",)),
    ties=_ties,
    expert_count=_expert_count,
    gathers_optimizer=True,
    without_fairscale="fairseq reads this file as it is: drop --zero-sharding, and use another --ddp-backend than "
    "fully_sharded, or run it through `python -m compat.run`.",
)
