"""Symbols, and the numbers that stand for them."""

import inspect
import math

import networkx as nx
import pytest
import sympy
import torch

import symshape
from symshape import bounds, expr, layout, materialize, prove, track
from tests.support import assert_matches_eager

pytestmark = pytest.mark.core

X = torch.tensor([[1.0, -2, 3], [-4, 5, 6], [7, 8, -9], [-1, -1, 0]])


def next_line():
    return f"test_symbols.py:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.fixture
def x(device):
    return X.to(device, copy=True)


def test_layouts_are_expressions_in_the_count(x):
    with track(strict=True):
        rows = x[x[:, 0] > 0]
        tail, coordinates = rows[1:, ::2], x.nonzero()
    u0, u1 = expr(rows.shape[0]), expr(coordinates.shape[0])
    assert (str(u0), str(u1)) == ("u0", "u1")
    assert isinstance(rows.shape[0], torch.SymInt) and type(rows.shape[1]) is int
    assert bounds(rows.shape[0]) == (0, 4)
    assert expr(rows.numel()) == layout(rows).numel == 3 * u0
    assert layout(tail) == symshape.Layout((sympy.Max(0, u0 - 1), 2), (3, 2), 3 * sympy.Min(1, u0))
    assert layout(coordinates).strides == (1, u1)
    assert layout(coordinates[:, 1]).offset == u1


def test_cpp_sees_symbolic_sizes(x):
    with track(strict=True):
        rows = x[x[:, 0] > 0]
        assert expr(torch.ops.aten.sym_size(rows, 0)) == expr(rows.shape[0])
        assert expr(torch.numel(rows)) == 3 * expr(rows.shape[0])


def test_the_graph_leads_from_the_line_to_the_sizes(x):
    with track() as trace:
        line = next_line()
        rows = x[x[:, 0] > 0]
        flat = rows.flatten()
    graph = trace.graph
    assert nx.is_directed_acyclic_graph(graph)
    (maker,) = graph.predecessors(expr(rows.shape[0]))
    assert graph.nodes[maker]["site"].endswith(line)
    assert expr(flat.shape[0]) in nx.descendants(graph, maker)


def test_a_mask_has_one_symbol_until_it_changes(x):
    with track():
        mask = x[:, 0] > 0
        first, second = x[mask], mask.nonzero()
        mask[1:][0] = True
        third = x[mask]
    assert expr(first.shape[0]) == expr(second.shape[0]) != expr(third.shape[0])
    assert materialize((first.shape[0], third.shape[0])) == (2, 3)


def test_a_mask_changed_through_numpy_is_a_new_mask():
    flags = torch.tensor([True, False, False, False]).numpy()
    mask = torch.from_numpy(flags)
    with track():
        before = X[mask]
        flags[2] = True
        assert (len(before), len(X[mask])) == (1, 2)


def test_relations_between_symbols(x):
    with track(padding="bound", strict=True):
        mask = x[:, 0] > 0
        kept, dropped = x[mask], x[~mask]
        fewer = kept[kept[:, 1] > 0]
        assert prove(kept.shape[0] + dropped.shape[0] == 4)
        assert prove(fewer.shape[0] + dropped.shape[0] <= 4)
        assert prove(kept.unique().shape[0] <= kept.numel())
        assert prove(kept.shape[0] > 4) is False
        assert prove(kept.shape[0] > 1) is None
        assert bounds(torch.cat([kept, dropped]).shape[0]) == (4, 4)


@pytest.mark.parametrize("floor", [9, 6, 0, -9], ids=["empty", "single", "some", "full"])
def test_a_symint_is_a_size_and_a_number(setting, floor):
    def program(x):
        rows = x[x[:, 0] > floor]
        n, options = rows.shape[0], {"device": x.device}
        numbers = (rows.sum() / (n + 1), rows * n, rows.long() + n // 2, rows[:, 0] < n * 0.5)
        more = (torch.full((2,), n % 3, **options), x.clamp(max=n), x * (n + 1) ** -0.5)
        sizes = (torch.zeros(n, 2, **options), x[0].expand(n, 3), torch.arange(n, **options))
        rounded = torch.ones(math.ceil(n * 0.3), **options)
        return (
            *numbers,
            *more,
            *sizes,
            rounded,
            rows.view(n * 3),
            torch.tensor([n, 1], **options),
            n,
        )

    assert_matches_eager(program, X.clone().requires_grad_(), **setting)


@pytest.mark.parametrize("floors", [(0, 0), (0, 6), (6, -9), (6, 9)], ids=str)
def test_two_dynamic_sizes_broadcast_with_no_sync(setting, floors):
    def program(x):
        with track(strict=True, padding=setting["padding"]):
            product = x[x[:, 0] > floors[0]] * x[x[:, 0] > floors[1]].cos()
            return product, torch.autograd.grad(product.sum(), x)[0]

    x = X.clone().requires_grad_()
    got = program(x.detach().to(setting["device"]).requires_grad_())
    product = x[x[:, 0] > floors[0]] * x[x[:, 0] > floors[1]].cos()
    torch.testing.assert_close(
        [t.cpu() for t in got], [product, *torch.autograd.grad(product.sum(), x)]
    )


def test_a_symint_works_after_its_block(x):
    with track():
        kept = x[x > 0]
        n, entries = kept.shape[0], torch.numel(kept)
    results = x * n, x / (entries + 0.5), torch.ones((n, 2)), x.view(-1)[:n], kept.view(n, 1)
    wanted = X * 6, X / 6.5, torch.ones(6, 2), X.view(-1)[:6], X[X > 0].view(6, 1)
    torch.testing.assert_close([result.cpu() for result in results], wanted)
