"""A page as text."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from symshape.report.page import Item, Page, Section

# Nothing is wrapped, so a `file:line` stays whole for editors and for grep.
_WIDTH = 1 << 20


def write(page: Page, file: IO[str]) -> None:
    """In colour, if ``file`` is a terminal."""
    console = Console(file=file, width=_WIDTH, force_jupyter=False, force_terminal=file.isatty())
    for block in _blocks(page):
        console.print(block)


def render(page: Page) -> str:
    buffer = io.StringIO()
    write(page, buffer)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _blocks(page: Page) -> Iterator[RenderableType]:
    """The user's strings are wrapped in ``Text``, or rich would take ``x[i]`` for markup."""
    yield Text(page.title, "bold")
    for section in filter(None, page.sections):
        yield Text(f"\n{section.title}", "bold")
        for item in section.items:
            yield from _lines(item)
        if section.rows:
            yield Padding.indent(_table(section), 2)


def _lines(item: Item) -> Iterator[Text]:
    yield Text.assemble("  ", (str(item.site), "cyan"), "  ", item.headline)
    for line, style in ((item.site.text, "dim"), (item.note, "")):
        if line:
            yield Text(f"      {line}", style)


def _table(section: Section) -> Table:
    table = Table(*section.rows[0], box=None, pad_edge=False, header_style="dim")
    for row in section.rows:
        table.add_row(*map(Text, row.values()))
    return table
