"""Private names of torch, and differences between its versions. No module outside this package uses either.

Each module covers one part of torch, such as `autograd.py` or `optim.py`. When a release of torch breaks something,
start with the module of that part.
"""
