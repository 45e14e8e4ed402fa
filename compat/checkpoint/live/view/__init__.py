"""A running model and its optimizer, seen as the plain model's tensors and this rank's pieces of them.

Start at `model.py`. `wrappers.py` sees through the wrapping, and `pieces.py` says where a rank's elements lie in the
whole tensor. `hooks.py` and `deferred.py` let a model's own code for state dicts run without gathering anything.
"""
