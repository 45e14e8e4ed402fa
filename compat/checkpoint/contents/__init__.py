"""`Checkpoint`, the value that sources return, transforms change and outputs write.

Start at `checkpoint`. `integrity` runs the checks that need the source's bytes, and `advice` has the next steps that
several refusals share.
"""
