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
from symshape.runtime.log.source import Site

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
    quoted: set[Site] = set()
    for section in filter(None, page.sections):
        yield Text(f"\n{section.title}", "bold")
        if section.rows:
            yield Padding.indent(_table(section), 2)
        for sentence in section.sentences:
            yield Text(f"  {sentence}")
        for item in section.items:
            yield from _lines(item, quoted)
        if section.rest:
            yield Text(f"  and {len(section.rest)} more, in the HTML and the JSON", "dim")


def _lines(item: Item, quoted: set[Site]) -> Iterator[Text]:
    """One call of a library leads to many of its lines, so that call is quoted only once."""
    yield Text.assemble("  ", (str(item.site), "cyan"), "  ", item.headline)
    if item.site.text:
        yield Text(f"      {item.site.text}", "dim")
    if caller := item.site.caller:
        source = "" if caller in quoted else f"  {caller.text}"
        yield Text.assemble("      called from ", (str(caller), "cyan"), (source, "dim"))
        quoted.add(caller)
    for line in item.note.splitlines():
        yield Text(f"      {line}")


def _table(section: Section) -> Table:
    table = Table(*section.rows[0], box=None, pad_edge=False, header_style="dim")
    for row in section.rows:
        table.add_row(*map(Text, row.values()))
    return table
