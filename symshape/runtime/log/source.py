"""Finding the line of the user's program that is running."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_OURS = str(Path(__file__).parents[2]) + os.sep
_TORCH = os.path.dirname(torch.__file__)  # a prefix of torch_xla's folder too
_PYTHON = sysconfig.get_path("stdlib")
_BOOKKEEPERS = (os.path.join(_TORCH, "optim"), os.path.join(_TORCH, "utils", "data"))
_LAUNCHERS = os.path.join(sysconfig.get_path("scripts"), "")
_INSTALLED = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")


class _Line(NamedTuple):
    file: str
    line: int


class Site(_Line):
    """A line of source, which compares as ``(file, line)``.

    For a line of an installed library, ``caller`` is the user's own line that led there.
    """

    caller: Site | None = None

    def __str__(self) -> str:
        file = _INSTALLED.sub("", self.file).removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


NOWHERE = Site("<unknown>", 0)


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    if file.startswith((_OURS, _TORCH + os.sep, _TORCH + "_xla" + os.sep, "<frozen")):
        return True
    return file.startswith(_PYTHON) and "-packages" not in file


@functools.lru_cache(maxsize=4096)
def is_users_own(file: str) -> bool:
    """Code that a library generates, such as a dataclass's, has a name in brackets and no text."""
    if file.startswith("<") and file not in linecache.cache:
        return False
    return not (is_library(file) or _INSTALLED.match(file) or file.startswith(_LAUNCHERS))


def user_site(default: Site = NOWHERE) -> Site:
    """The innermost frame outside symshape, torch and the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library(file := frame.f_code.co_filename):
            site = Site(file, frame.f_lineno)
            if not is_users_own(file) and (caller := _caller(frame)):
                site.caller = caller
            return site
        frame = frame.f_back
    return default


def _caller(frame: FrameType | None) -> Site | None:
    while frame is not None and not is_users_own(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Site(frame.f_code.co_filename, frame.f_lineno)


def called_for_bookkeeping() -> bool:
    """Whether an optimizer or a data loader of torch's, rather than the user, made this call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(file := frame.f_code.co_filename):
        if file.startswith(_BOOKKEEPERS):
            return True
        frame = frame.f_back
    return False


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)
