"""Tensors that stay in their files until a slice is asked for.

Start at `lazy`: a `LazyTensor` fills a buffer with some of its values, and its subclasses join, cut and reorder other
lazy tensors. At the bottom of each is a `Stored` view of a `Storage`, a checked range of a file.
"""
