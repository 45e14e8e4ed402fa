"""Make a `Checkpoint` of a running model, and write it."""
