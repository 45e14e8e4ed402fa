"""Weights that every rank holds whole, and the optimizer state that goes with them: plain, or divided by OSS."""
