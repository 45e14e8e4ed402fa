"""Copies of one rank's training state, as plain data. `format.py` says what a snapshot holds.

`local.py` copies a run on fairscale or the shims as each rank holds it, and `whole.py` a run on plain torch.
"""
