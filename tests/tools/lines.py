"""Naming the lines of a test without numbers."""

import sys

from symshape.source import Site


def line_above():
    """The ``file:line`` before the caller's, as reports spell it."""
    frame = sys._getframe(1)
    return str(Site(frame.f_code.co_filename, frame.f_lineno - 1))
