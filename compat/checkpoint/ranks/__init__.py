"""Work that several ranks share. A single process takes the same path, as a team of one.

Start at `team`. `writing` writes and commits an output plan, and `checks` divides the checks that read values.
"""
