"""Work that several ranks share."""
