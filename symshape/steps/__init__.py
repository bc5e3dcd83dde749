"""The engine: the program's Python runs on every step, and its torch calls follow a tape.

``mode`` is where calls come in, and ``engine`` decides what becomes of each. ``recording`` puts a
call on the ``tape``, ``following`` compares one with it, and ``flushing`` gives a ``stretch`` of
them its data. ``replaying`` makes followed calls for real, which is always right.
"""
