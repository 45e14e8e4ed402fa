import re
from pathlib import Path

import torch

from compat._tables import reference
from compat.testing import run_ranks

GUIDE = Path(__file__).parents[2] / "migration_guide"


def test_the_reference_is_generated_from_the_tables():
    advice = "run: python -m compat._tables.reference > migration_guide/reference.md"
    assert (GUIDE / "reference.md").read_text(encoding="utf-8") == reference.render(), advice


def test_the_example_trains_and_resumes(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (GUIDE / "swapping.md").read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    for steps in (10, 20):
        run_ranks(lambda rank: exec(example, {}), 2)
        state = torch.load("last.pt")["optimizer"]["state"]
        assert [entry["step"] for entry in state.values()] == [steps, steps]
