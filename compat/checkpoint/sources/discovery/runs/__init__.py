"""The checkpoints of a whole run: which files make each, and what it is called."""
