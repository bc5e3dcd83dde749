"""Symbols, facts, bounds and the prover. Knows sympy, and nothing of tensors."""
