"""The forms in which ranks save optimizer state, and how each is joined."""
