"""Checkpoints and running programs: load into a model, and save from one."""
