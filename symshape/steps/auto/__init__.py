"""``auto=True``: what changes from step to step becomes a symbol that the host knows.

``call_sites`` remembers what each call was given, ``promotion`` makes the symbols, ``compiles``
finds why steps differ, and ``watcher`` is where the engine brings the calls.
"""

from symshape.steps.auto import saving  # noqa: F401  (which registers its hook)
