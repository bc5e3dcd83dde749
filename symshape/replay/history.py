"""How the calls of a captured function went."""

from __future__ import annotations

import collections
import warnings

from symshape.runtime.log.source import user_site

_PATIENCE = 8  # traces for one cause, before a warning
_MOST_CAUSES = 64


class History:
    def __init__(self, name: str) -> None:
        self.name, self.replays, self.misses = name, 0, 0
        self.traces = collections.Counter[str]()  # by cause, as are the calls that were tracked
        self.tracked = collections.Counter[str]()

    def note_trace(self, cause: str) -> None:
        cause = cause if cause in self.traces or len(self.traces) < _MOST_CAUSES else "of others"
        self.traces[cause] += 1
        if self.traces[cause] == _PATIENCE:
            _warn(
                f"{self.name} has been traced {_PATIENCE} times because {cause}. "
                "symshape.explain of the captured function lists every cause."
            )

    def note_tracked(self, cause: str, warns: bool = False) -> None:
        if warns and cause not in self.tracked:
            _warn(f"{self.name} runs under track, and is not replayed: {cause}")
        self.tracked[cause] += 1


def _warn(message: str) -> None:
    site = user_site()
    warnings.warn_explicit(message, RuntimeWarning, site.file, site.line)
