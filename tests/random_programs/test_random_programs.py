"""A few dozen seeded programs, and the parts that report a failure. `scripts/random-programs` runs any range."""

import pytest

from tests.random_programs.generator import generate
from tests.random_programs.judge import Judge, Outcome, Verdict, decide
from tests.random_programs.program import Block, Program, Step
from tests.random_programs.ranks import HANG
from tests.random_programs.shrinking import explain_failure

_SECONDS_TO_SHRINK = 60


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 136), marks=pytest.mark.slow)], ids=str)
@pytest.mark.timeout(600)
def test_compat_computes_what_plain_torch_or_fairscale_does(seeds):
    passed = 0
    with Judge() as judge:
        for seed in seeds:
            program = generate(seed)
            verdict = judge(program)
            if verdict.outcome is Outcome.FAILED:
                script = explain_failure(program, verdict, judge, _SECONDS_TO_SHRINK)
                pytest.fail(f"seed {seed} fails, and so does this script:\n\n{script}", pytrace=False)
            passed += verdict.outcome is Outcome.PASSED
    assert passed >= 0.9 * len(seeds), "too few programs could be judged"


ONE, TWO, THREE = ({"loss": [value]} for value in (1.0, 2.0, 3.0))


@pytest.mark.parametrize(
    ("ours", "plain", "fairscales", "outcome"),
    [
        (ONE, ONE, TWO, Outcome.PASSED),
        (TWO, ONE, TWO, Outcome.PASSED),
        (THREE, ONE, TWO, Outcome.FAILED),
        ({"loss": [float("nan")]}, ONE, ONE, Outcome.FAILED),
        ({}, ONE, ONE, Outcome.FAILED),
        (TWO, ONE, "an error", Outcome.FAILED),
        ("an error", ONE, TWO, Outcome.FAILED),
        (HANG, ONE, "an error", Outcome.FAILED),
        ("an error", ONE, "an error", Outcome.UNDECIDED),
    ],
)
def test_the_verdict(ours, plain, fairscales, outcome):
    assert decide(ours, {"plain torch": plain, "fairscale": fairscales}, tolerance=1e-5).outcome is outcome


def test_a_failure_is_cut_down_to_a_script_that_builds_it_again():
    def judge(program):
        fails = program.does("gan") and any(block.recompute for block in program.blocks)
        return Verdict(Outcome.FAILED if fails else Outcome.PASSED, "other numbers")

    blocks = [Block("conv", {}), Block("gru", {"bucket_cap_mb": 0}, "inside")]
    large = Program("fsdp", 3, extras=["tie"], blocks=blocks, steps=[Step("write"), Step("gan", clip="2")])
    exec(explain_failure(large, judge(large), judge, _SECONDS_TO_SHRINK), scope := {"__name__": "script"})
    assert scope["program"] == Program("fsdp", blocks=[Block(recompute="inside")], steps=[Step("gan")])
