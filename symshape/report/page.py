"""What a report shows, apart from how: the outline that text and HTML both follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symshape.runtime.source import Site


class Item(NamedTuple):
    """Something to say about a line of source, which is quoted with it."""

    site: Site
    headline: str
    note: str = ""


@dataclass(frozen=True)
class Section:
    """Items, or a table whose rows map headings to cells."""

    title: str
    items: Sequence[Item] = ()
    rows: Sequence[dict[str, str]] = ()

    def __bool__(self) -> bool:
        return bool(self.items or self.rows)


class Page(NamedTuple):
    title: str
    sections: Sequence[Section]
