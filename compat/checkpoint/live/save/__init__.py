"""Make a `Checkpoint` of a running model, and write it. Start at `saving.py`.

Each rank says what it holds in `offers.py`, and `merging.py` decides who writes what. `rank_files.py` writes a dcp
folder, and `one_file.py` the other formats.
"""
