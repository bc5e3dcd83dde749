"""``auto=True``: what changes from step to step becomes a symbol that the host knows.

``watcher`` is where the engine brings the calls, and ``call_sites`` remembers what each was given.
``promotion`` goes through a call's arguments. It asks ``relations`` whether a number is a size that
the program was shown, ``symbols`` for a new one, and ``arrivals`` to pad a tensor. ``compiles``
finds why steps differ.
"""
