"""Training programs that are drawn from seeds, and run on compat, in plain torch and on real fairscale.

    scripts/random-programs FIRST_SEED COUNT

A program is plain data (`program.py`), which `generator.py` draws. `training.py` interprets it for the data-parallel
shims, with the steps of `passes.py` and `interludes.py`, and `other_shims.py` for the rest. `judge.py` compares the
sides, each of which runs on the long-lived ranks of `ranks.py`. `shrinking.py` cuts down a program that fails.
"""
