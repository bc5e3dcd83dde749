"""A layout as users see it."""

from __future__ import annotations

from dataclasses import dataclass

import sympy

from symshape.layouts import layout
from symshape.symbolic.terms import to_sympy


@dataclass(frozen=True)
class Layout:
    """Sizes, strides and storage offset, as sympy expressions."""

    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr

    @property
    def numel(self) -> sympy.Expr:
        return sympy.expand_mul(sympy.Mul(*self.sizes), deep=False)

    def _repr_latex_(self) -> str:
        sizes, strides = (", ".join(map(sympy.latex, part)) for part in (self.sizes, self.strides))
        return (
            rf"$\text{{sizes }} \left({sizes}\right) \quad \text{{strides }} \left({strides}\right)"
            rf" \quad \text{{offset }} {sympy.latex(self.offset)}$"
        )


def published(inner: layout.Layout) -> Layout:
    sizes, strides = tuple(map(to_sympy, inner.sizes)), tuple(map(to_sympy, inner.strides))
    return Layout(sizes, strides, to_sympy(inner.offset))
