"""Tracked tensors: a symbolic layout over padded storage, and what is known of their values."""
