"""The side of `assert_same_training` that runs the user's plain torch code, and compares whole tensors by name."""
