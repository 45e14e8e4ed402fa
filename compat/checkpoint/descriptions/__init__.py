"""What a running model tells about itself, as plain values.

A shim describes its shards through `protocol`, so that this package never imports a shim. `plain_model` has the names,
shapes and ties of the user's model, for files that do not record them.
"""
