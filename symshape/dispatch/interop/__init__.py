"""Meeting what torch has of its own: transforms, ``make_fx``, sparse and native tensors."""
