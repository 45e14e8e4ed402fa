"""The guide's examples run, its links resolve, and what it quotes from the code is there. Start at pages.py."""
