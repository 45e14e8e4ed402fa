"""What became of fairscale's names and arguments. Plain data for the shims, the import rewriter and the guide.

Start with `names.py` and `arguments.py`. `replacements.py`, `successors.py` and `members.py` say what to use in plain
torch, and `reference.py` prints it all for the guide. Nothing in this package imports torch.
"""
