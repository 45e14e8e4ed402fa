"""The messages, limits and tables that the guide takes from the code are still the code's."""

import ast
import re

from compat._tables import reference
from compat.checkpoint.policy import limits
from tests.guide.pages import ROOT, text_of


def test_the_reference_is_generated_from_the_tables():
    advice = "run: python -m compat._tables.reference > migration_guide/reference.md"
    assert text_of("reference.md") == reference.render(), advice


def test_every_quoted_refusal_is_in_the_code():
    constants = []
    for path in (ROOT / "compat/checkpoint").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        constants += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    messages = "\n".join(constants)
    first_cells = re.findall(r"^\| (`.*?) \|", text_of("refusals.md"), re.MULTILINE)
    quoted = re.findall("`(.*?)`", " ".join(first_cells))
    assert len(quoted) > 50
    assert [words for words in quoted if words not in messages] == []


def test_the_stated_limits_are_the_codes():
    page = text_of("limits.md", "Limits on input")
    counts = [limits.PICKLE_INSTRUCTIONS, limits.PICKLE_CONTAINERS, limits.NESTING, limits.DIMENSIONS, limits.FILES]
    counts += [limits.ZIP_RECORDS, limits.KEY_VALUES, limits.DCP_CHUNKS]
    stated = [f"{count:,}" for count in counts]
    stated += [f"{limits.PICKLE_BYTES >> 20} MiB"]
    stated += [f"{size >> 30} GiB" for size in (limits.EXPANDED_TENSOR_BYTES, limits.DCP_METADATA_BYTES)]
    assert [text for text in stated if f"| {text} |" not in page] == []
