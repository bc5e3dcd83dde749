"""Formulas for what a backend would run on the host."""
