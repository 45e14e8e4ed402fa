"""The ways in which ranks cut a model's weights, and how each is joined."""
