"""Helpers that know nothing of checkpoints: threads, progress bars, sizes as text, and Python's garbage collector."""
