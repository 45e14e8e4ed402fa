"""The one comparison of a run with fairscale's, for the kit and for `prove`. Start at `moments.py`.

A run on the shims is compared rank by rank. For plain torch, `reference.py` first joins fairscale's pieces into whole
tensors. `evidence.py` says when an agreement would prove nothing, and `advice.py` what to try after a difference.
"""
