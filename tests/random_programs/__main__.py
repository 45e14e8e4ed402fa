"""Run a range of seeded training programs on compat, beside plain torch and real fairscale.

Each program that fails is cut down, and printed as a script. The exit status is 1 if one fails, or if none passes.
"""

import argparse
import collections
import sys

from tests.random_programs.generator import generate
from tests.random_programs.judge import Judge, Outcome
from tests.random_programs.shrinking import explain_failure


def main():
    parser = argparse.ArgumentParser(prog="scripts/random-programs", description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--show", action="store_true", help="print every program with its verdict")
    parser.add_argument("--both", action="store_true", help="ask fairscale even where compat equals plain torch")
    parser.add_argument("--shrink-seconds", type=float, default=120, help="how long to cut down each failure")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="which all ranks share")
    options = parser.parse_args()
    counts = collections.Counter()
    with Judge(options.device, always_asks_fairscale=options.both) as judge:
        for seed in range(options.first_seed, options.first_seed + options.count):
            program = generate(seed)
            verdict = judge(program)
            counts[verdict.outcome] += 1
            if options.show:
                print(program)
            if options.show or verdict.outcome is not Outcome.PASSED:
                print(f"seed {seed} ({program.kind}) {verdict}", flush=True)
            if verdict.outcome is Outcome.FAILED:
                print(explain_failure(program, verdict, judge, options.shrink_seconds), end="\n\n", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome))
    return int(counts[Outcome.FAILED] > 0 or counts[Outcome.PASSED] == 0)


if __name__ == "__main__":
    sys.exit(main())
