"""Fill a running model from a `Checkpoint`."""
