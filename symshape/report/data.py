"""What all reports share: they are dataclasses, with text, HTML and JSON as views."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any

from symshape.report import html, text
from symshape.report.page import Item, Page
from symshape.runtime.log.records import Variable, within
from symshape.runtime.log.source import Site
from symshape.symbolic.intervals import Interval


class Report(abc.ABC):
    """What ``explain`` returns."""

    @abc.abstractmethod
    def page(self) -> Page:
        """The outline to show."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON-ready data. An infinite bound is None."""
        return _plain(self)

    def text(self, verbose: bool = False) -> str:
        """At most 30 lines, unless it is ``verbose``."""
        return text.render(self.page(), verbose)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return html.fragment(self.page())


@dataclasses.dataclass(frozen=True)
class Symbol:
    """The latest of the ``count`` symbols that one op on one line made."""

    name: str
    bounds: Interval
    op: str
    meaning: str
    site: Site
    count: int = 1
    value: int | None = None

    @classmethod
    def of(cls, name: str, made: Variable, count: int = 1, value: int | None = None) -> Symbol:
        return cls(name, made.bounds, made.op, made.meaning, made.site, count, value)

    def item(self) -> Item:
        headline = f"{self.op} makes {self.name}, {self.meaning}{times(self.count)}"
        value = "" if self.value is None else f"; it was {self.value}"
        return Item(self.site, headline, within(self.name, self.bounds) + value)


def times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def counted(noun: str, count: int) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"


def _located(site: Site) -> dict[str, Any]:
    return {"site": str(site), "file": site.file, "line": site.line, "source": site.text}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if site := fields.get("site"):
            fields |= _located(site) | {"caller": site.caller and _located(site.caller)}
        return {name: _plain(field) for name, field in fields.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
