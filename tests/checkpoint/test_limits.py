"""Limits on input: above real use, and stated in the guide."""

from pathlib import Path

from compat.checkpoint import limits

GUIDE = Path(__file__).parents[2] / "migration_guide"


def test_the_stated_limits_are_the_codes():
    page = (GUIDE / "input_limits.md").read_text()
    counts = (limits.PICKLE_INSTRUCTIONS, limits.PICKLE_CONTAINERS, limits.NESTING, limits.DIMENSIONS, limits.FILES)
    sizes = (f"{limits.PICKLE_BYTES >> 20} MiB", f"{limits.EXPANDED_TENSOR_BYTES >> 30} GiB")
    assert [text for text in (*(f"{count:,}" for count in counts), *sizes) if f"| {text} |" not in page] == []
