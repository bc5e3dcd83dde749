"""The record of a step as a graph: ops, their symbols, expressions and the layouts that use them.

Nodes are the ``Op``s and ``Use``s below, and sympy expressions, of which symbols are the leaves.
Each has a ``kind`` (``op``, ``symbol``, ``expression``, ``size``, ``stride`` or ``offset``) and a
``label``; ops and symbols also have the ``file`` and ``line`` that made them, and
the user's own line as ``caller`` if that one is a library's.
"""

from __future__ import annotations

from typing import NamedTuple

import networkx as nx
import sympy

from symshape.layouts.layout import Layout
from symshape.runtime.log.records import Step
from symshape.runtime.log.source import Site
from symshape.symbolic.evaluate import parts
from symshape.symbolic.terms import Term, symbol


class Op(NamedTuple):
    """A call, told from others on its line by what it made."""

    name: str
    site: Site
    made: str | Layout


class Use(NamedTuple):
    """One entry of a layout."""

    layout: Layout
    kind: str
    dim: int | None


def build(step: Step) -> nx.DiGraph:
    graph = nx.DiGraph()
    for name, variable in step.variables.items():
        op = _add_op(graph, Op(variable.op, variable.site, name))
        node = symbol(name).expr
        graph.add_node(node, kind="symbol", label=name, bounds=variable.bounds, **_at(op.site))
        graph.add_edge(op, node)
        for parent in variable.parents & step.variables.keys():
            # A loop reuses names, so a parent's may by now stand for something later.
            if step.variables[parent].serial < variable.serial:
                graph.add_edge(symbol(parent).expr, op)
    for layout, event in step.events.items():
        op = _add_op(graph, Op(event.op, event.site, layout))
        for use, entry in _entries(layout):
            label = use.kind if use.dim is None else f"{use.kind}[{use.dim}]"
            graph.add_node(use, kind=use.kind, label=f"{label} = {entry}", expr=entry.expr)
            graph.add_edges_from([(op, use), (_add_expression(graph, entry), use)])
    return graph


def _at(site: Site) -> dict[str, object]:
    caller = {"caller": str(site.caller)} if site.caller else {}
    return {"file": site.file, "line": site.line, "site": str(site), **caller}


def _add_op(graph: nx.DiGraph, op: Op) -> Op:
    graph.add_node(op, kind="op", label=op.name, source=op.site.text, **_at(op.site))
    return op


def _entries(layout: Layout) -> list[tuple[Use, Term]]:
    entries = [
        *((Use(layout, "size", dim), size) for dim, size in enumerate(layout.sizes)),
        *((Use(layout, "stride", dim), stride) for dim, stride in enumerate(layout.strides)),
        (Use(layout, "offset", None), layout.offset),
    ]
    return [(use, entry) for use, entry in entries if isinstance(entry, Term)]


def _add_expression(graph: nx.DiGraph, value: Term) -> sympy.Basic:
    if value.expr not in graph:
        graph.add_node(value.expr, kind="expression", label=str(value))
        for operand in parts(value)[1]:
            if isinstance(operand, Term):
                graph.add_edge(_add_expression(graph, operand), value.expr)
    return value.expr
