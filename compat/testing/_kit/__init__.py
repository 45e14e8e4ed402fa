"""`assert_same_training`, which runs a user's `build` and `step` on ranks. Start at `training.py`, then `proof.py`.

`runs.py` and `native_runs.py` are what a rank does. `recordings.py` keeps fairscale's run in a file.
"""
