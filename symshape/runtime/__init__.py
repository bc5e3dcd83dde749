"""Symbols while a program runs: their scope, values, capacities, checks and syncs.

``context`` holds a thread's state. ``sizes``, ``checks``, ``syncs``, ``capacity`` and ``symbols``
are its jobs, each a few functions that act on the running context.
"""
