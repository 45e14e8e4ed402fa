"""File formats, read without trust: each gives a tree of plain data whose tensors are lazy.

Start at `any_file`, which picks the reader by a file's first bytes: `torch_file`, `safetensors_file` or `dcp_folder`.
Every pickle goes through `unpickler`, which imports and calls nothing. `rebuild` turns the recipes of tensors into lazy
tensors, and all other objects stay the inert records of `objects`.
"""
