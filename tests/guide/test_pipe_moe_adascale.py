"""The examples of the guide's page on Pipe, experts and AdaScale."""

import re
from pathlib import Path

from compat.testing import run_ranks

PAGE = Path(__file__).parents[2] / "migration_guide" / "pipe_moe_adascale.md"
PIPE, SKIPS, EXPERTS, ADASCALE = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


def has_all_gradients(example):
    exec(example, scope := {})
    return all(parameter.grad is not None for parameter in scope["model"].parameters())


def test_the_examples_train():
    assert has_all_gradients(PIPE) and has_all_gradients(SKIPS) and has_all_gradients(ADASCALE)
    assert run_ranks(lambda rank: has_all_gradients(EXPERTS), 2) == [True, True]
