"""From a `Checkpoint` to files. A format only plans where each byte goes; one writer moves and checks them.

Start at `formats`, which lists each `Format`, and at `plan`, which is what a format returns. `writer` moves the bytes,
`readback` and `judge` check the result, and `destination` decides which older files it replaces.
`ranks/writing.py` runs those steps in order.
"""
