"""Limits on untrusted input. They sit far above real use, and make a hostile or broken file a quick refusal."""

from compat.checkpoint.errors import UnsupportedError

PICKLE_BYTES = 256 * 2**20
PICKLE_INSTRUCTIONS = 16_000_000
PICKLE_CONTAINERS = 3_000_000
ZIP_RECORDS = 500_000  # a tensor takes at least six containers, so no more would fit a pickle
NESTING = 100
DIMENSIONS = 32
EXPANDED_TENSOR_BYTES = 16 * 2**30  # of a tensor that repeats its storage, as `expand` makes one
FILES = 100_000
RUN_FILES = 1_000_000  # of all checkpoints under a source together
RANKS = 65_536
KEY_VALUES = 1000  # in a tuple that is the key of a dict

# Llama 70B with Adam from 1,024 ranks has 2.2 million chunks, and up to 600 MiB of metadata.
DCP_METADATA_BYTES = 2 * 2**30
DCP_CHUNKS = 8_000_000

_LIMIT_ADVICE = "If you trust it, load it in torch and save its state dicts alone, or in several smaller checkpoints."


def past_limit(what: str) -> UnsupportedError:
    return UnsupportedError(f"is past the limit of {what}", advice=_LIMIT_ADVICE)
