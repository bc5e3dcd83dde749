"""Fixed-shape kernels on plain tensors.

Along a dynamic dimension the valid entries are a prefix and the rest is garbage, NaN included.
Whoever consumes a buffer masks it, by selecting and never by multiplying.
"""
