"""Ops that write: storing their results, refusing overlap, and undoing them."""
