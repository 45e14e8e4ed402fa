"""Which files belong together, and which of them is which rank and part."""
