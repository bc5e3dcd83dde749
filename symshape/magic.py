"""The ``%%symshape`` cell magic, which ``%load_ext symshape`` installs."""

from __future__ import annotations

import argparse
import ast
import itertools
import linecache
import shlex
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

import symshape
from symshape.cli import add_track_options

_cell_numbers = itertools.count(1)


@magics_class
class SymShapeMagics(Magics):
    @cell_magic("symshape")  # type: ignore[arg-type]
    def track_cell(self, line: str, cell: str) -> Any:
        """Run the cell under ``symshape.track`` and show the report, even if the cell fails.

        Usage: %%symshape [--auto] [--strict] [--padding P] [--scalars] [--checks C]
        [--max-buffer-bytes N] [--trace NAME]

        Options may also be written as for ``track``: ``%%symshape padding="bound", strict=True``.
        ``--trace`` keeps the cell's Trace in a variable.
        """
        assert self.shell is not None
        options, namespace = _parse(line), self.shell.user_ns
        variable = options.pop("trace")
        body, last = _compile(self.shell.transform_cell(cell))
        try:
            block = symshape.track(**options)
        except ValueError as error:
            raise UsageError(str(error)) from None
        try:
            with block as trace:
                if variable:
                    namespace[variable] = trace
                exec(body, namespace)
                return eval(last, namespace)  # shown after the block, where that is no sync
        finally:
            display(symshape.explain(trace))


def _parse(line: str) -> dict[str, Any]:
    parser = MagicArgumentParser("%%symshape")
    add_track_options(parser)
    parser.add_argument("--max-buffer-bytes", type=float, default=argparse.SUPPRESS)
    parser.add_argument("--trace")
    return vars(parser.parse_args(list(_as_flags(line))))


def _as_flags(line: str) -> Iterator[str]:
    """The words of ``line``, with each ``name=value`` respelled as a flag."""
    for word in shlex.split(line.replace(",", " "), comments=True):
        name, is_keyword, value = word.partition("=")
        flag = f"--{name.replace('_', '-')}"
        if word.startswith("-") or not is_keyword:
            yield word
        elif value != "False":
            yield flag if value == "True" else f"{flag}={value}"


def _compile(source: str) -> tuple[Any, Any]:
    """Code for the cell's statements, and for the expression that it ends in."""
    source = f"\n{source}"  # the magic is the cell's first line
    file = f"<cell {next(_cell_numbers)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    module = ast.parse(source, file)
    last: Any = "None"
    if module.body and isinstance(final := module.body[-1], ast.Expr):
        module.body.pop()
        last = ast.Expression(final.value)
    return (
        compile(module, file, "exec", dont_inherit=True),
        compile(last, file, "eval", dont_inherit=True),
    )
