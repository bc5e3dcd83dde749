"""What a report shows, apart from how: the outline that text and HTML both follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symshape.runtime.log.source import Site


class Item(NamedTuple):
    """Something to say about a line of source, which is quoted with it. A note may have lines."""

    site: Site
    headline: str
    note: str = ""


@dataclass(frozen=True)
class Section:
    """A table whose rows map headings to cells, sentences and items, in that order.

    The ``rest`` are of less interest: text only counts them, and HTML folds them away.
    """

    title: str
    items: Sequence[Item] = ()
    rows: Sequence[dict[str, str]] = ()
    sentences: Sequence[str] = ()
    rest: Sequence[Item] = ()
    is_detail: bool = False  # for verbose text alone, and folded away in HTML

    def __bool__(self) -> bool:
        return bool(self.items or self.rows or self.sentences or self.rest)


class Chart(NamedTuple):
    """A bar for each step, which is filled up to its ``value`` out of its ``room``."""

    title: str
    bars: Sequence[tuple[int, int]]
    first: int  # the number of the first step


class Page(NamedTuple):
    title: str
    sections: Sequence[Section]
    verdict: Sequence[str] = ()
    charts: Sequence[Chart] = ()  # for HTML alone
