"""``auto=True``: what changes from step to step becomes a symbol that the host knows.

``places`` remembers what each place in the program was given, ``promotion`` makes the symbols,
``steps`` finds where steps end and why they differ, and ``mode`` is where calls come in.
"""

from symshape.auto import saving  # noqa: F401  (which registers its hook)
