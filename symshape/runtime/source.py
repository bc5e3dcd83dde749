"""Finding the line of the user's program that is running."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__)  # a prefix of torch_xla's folder too
_PYTHON = sysconfig.get_path("stdlib")
_BOOKKEEPERS = (os.path.join(_TORCH, "optim"), os.path.join(_TORCH, "utils", "data"))


class Site(NamedTuple):
    """A line of source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


NOWHERE = Site("<unknown>", 0)


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    if file.startswith((_OURS, _TORCH + os.sep, _TORCH + "_xla" + os.sep, "<frozen")):
        return True
    return file.startswith(_PYTHON) and "-packages" not in file


def user_site(default: Site = NOWHERE) -> Site:
    """The innermost frame outside symshape, torch and the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _is_library(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return default


def called_for_bookkeeping() -> bool:
    """Whether an optimizer or a data loader of torch's, rather than the user, made this call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_library(file := frame.f_code.co_filename):
        if file.startswith(_BOOKKEEPERS):
            return True
        frame = frame.f_back
    return False


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)
