"""A page as text."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from symshape.report.page import Item, Page, Section
from symshape.runtime.log.source import Site

# Nothing is wrapped, so a `file:line` stays whole for editors and for grep.
_WIDTH = 1 << 20
_MOST_LINES = 30


def write(page: Page, file: IO[str], verbose: bool = True) -> None:
    """In colour, if ``file`` is a terminal."""
    console = Console(file=file, width=_WIDTH, force_jupyter=False, force_terminal=file.isatty())
    console.print(Text(page.title, "bold"), *map(Text, page.verdict), sep="\n")
    room, left = math.inf if verbose else _MOST_LINES - 2 - len(page.verdict), 0
    for group in _groups(page, verbose):
        room -= sum(len(console.render_lines(block, pad=False)) for block in group)
        left += room < 0
        for block in group if room >= 0 else ():
            console.print(block)
    if left:
        console.print(Text(f"  and {left} more, with --verbose", "dim"))


def render(page: Page, verbose: bool = True) -> str:
    buffer = io.StringIO()
    write(page, buffer, verbose)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _groups(page: Page, verbose: bool) -> Iterator[Sequence[RenderableType]]:
    """Lines that stay together. The user's are in ``Text``, or rich would take them for markup."""
    quoted: set[Site] = set()
    for section in (s for s in page.sections if s and (verbose or not s.is_detail)):
        heading: list[RenderableType] = [Text(f"\n{section.title}", "bold")]
        heading += [Padding.indent(_table(section), 2)] if section.rows else []
        heading += [Text(f"  {sentence}") for sentence in section.sentences]
        items = [*section.items, *(section.rest if verbose else ())]
        yield [*heading, *(_lines(items[0], quoted) if items else ())]
        yield from ([*_lines(item, quoted)] for item in items[1:])
        if section.rest and not verbose:
            yield [Text(f"  and {len(section.rest)} more, with --verbose", "dim")]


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
