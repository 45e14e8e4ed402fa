"""The text and the examples of the guide's pages."""

import re
import shlex
from pathlib import Path

from compat.migrate.cli import main

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "migration_guide"
PAGES = [ROOT / "README.md", *sorted(GUIDE.glob("*.md"))]
MIGRATE = "python -m compat.migrate "
_CONVERTER_COMMAND = re.compile(f"{MIGRATE}(convert|inspect|verify)")


def text_of(page, section=None):
    """The text of a page, or of its section with this second-level heading."""
    text = (GUIDE / page).read_text(encoding="utf-8")
    if section is None:
        return text
    _, body = text.split(f"\n## {section}\n")
    return body.partition("\n## ")[0]


def blocks_in(text, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def block_named(page, name):
    """The Python block whose first line is the comment `name`."""
    (block,) = [block for block in blocks_in(text_of(page)) if block.startswith(f"# {name}\n")]
    return block


def run_examples(text):
    """Run the converter's commands and the Python in a text, from top to bottom, and return how many there were."""
    count = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "json":
            Path("plan.json").write_text(block)
        elif language == "python":
            exec(block, {})
            count += 1
        elif language == "sh":
            for line in filter(_CONVERTER_COMMAND.search, block.splitlines()):
                assert main(shlex.split(line.partition(MIGRATE)[2], comments=True)) == 0, line
                count += 1
    return count
