"""What one file holds: its weights, optimizer state and shard metadata, and the envelope around them."""
