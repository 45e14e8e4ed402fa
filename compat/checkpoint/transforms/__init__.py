"""Lazy functions from one `Checkpoint` to another. They rearrange tensors, and read no values."""
