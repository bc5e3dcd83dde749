"""``capture``: trace a function once to a static graph of padded ops, and replay that."""
