"""Checkpoints and running programs: load into a model, and save from one.

`view/` describes a running model, whatever its wrapping, and both `load/` and `save/` work from that description.
Start at `view/model.py`, and then read `load/loading.py` or `save/saving.py`.
"""
