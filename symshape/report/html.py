"""A page as HTML."""

from __future__ import annotations

import jinja2

from symshape.report.page import Page

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("symshape.report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def fragment(page: Page) -> str:
    """For a notebook, whose colours it inherits."""
    return _TEMPLATES.get_template("fragment.html").render(page=page)


def document(page: Page) -> str:
    return _TEMPLATES.get_template("document.html").render(page=page)
