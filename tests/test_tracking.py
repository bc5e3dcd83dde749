"""Symbols, syncs and checks inside a block."""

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
    return f"test_tracking.py:{inspect.currentframe().f_back.f_lineno + 1}"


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


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda rows: len(rows), "shape[0]"),
        (lambda rows: max(1, rows.numel()), "torch.sym_max"),
        (lambda rows: int((rows > 0).sum()), "scalars=True"),
        (lambda rows: bool(rows.sum() > 1), "torch.where"),
        (lambda rows: rows.cpu(), "after the block"),
        (lambda rows: torch.histogram(rows, 3), "register_rule"),
    ],
)
def test_a_sync_is_recorded_and_strict_refuses_it(x, read, remedy):
    line = f"test_tracking.py:{read.__code__.co_firstlineno}"
    with track() as trace:
        rows = x[x[:, 0] > 0]
        read(rows), read(rows)
    (sync,) = trace.syncs
    assert line in str(sync) and remedy in sync.remedy and sync.count == 2
    with pytest.raises(symshape.SyncError, match=line), track(strict=True):
        read(x[x[:, 0] > 0])


def test_torchs_own_bookkeeping_is_no_sync(x):
    weight = x.clone().requires_grad_()
    optimizer = torch.optim.Adam([weight])
    with track(strict=True, scalars=True) as trace:
        for batch in torch.utils.data.DataLoader(X, batch_size=2, shuffle=True):
            (weight[weight > 0].sum() * batch.to(x.device).sum()).backward()
            optimizer.step()
    assert not trace.syncs


def test_a_failed_check_names_its_line(setting):
    x = X.to(setting["device"])
    with pytest.raises(symshape.CheckError) as raised, track(padding=setting["padding"]):
        line = next_line()
        x[x > 100].max()
    assert line in str(raised.value)


def test_a_failed_check_reaches_the_host_before_the_data(x):
    with track(padding="bound"), pytest.raises(symshape.CheckError):
        peak = x[x > 100].max()
        peak.item()


def test_a_check_after_the_block_is_read_at_once(x):
    with track(padding="bound"):
        nothing = x[x > 100]
    with pytest.raises(symshape.CheckError):
        nothing.max()
    assert len(nothing) == 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_false_assumption_reaches_no_weight(x, by_hand):
    weight = torch.nn.Parameter(x.clone())
    optimizer = torch.optim.Adam([weight])
    with pytest.raises(symshape.CheckError, match="assumption"), track(padding="bound"):
        picked = weight[weight > 0]
        symshape.assume(picked.shape[0] <= 2)
        doubled = picked * 2
        doubled.sum().backward()
        if by_hand:
            with torch.no_grad():
                weight -= weight.grad
        else:
            optimizer.step()
    assert torch.equal(weight.cpu(), X) and not optimizer.state
    with pytest.raises(symshape.CheckError):  # rather than the two entries that it had room for
        materialize(doubled)
    assert len(picked) == 6


def test_an_assumption_tightens_padding(x):
    many = x.new_ones(4096, 1).cumsum(0)
    with track(padding="bound", max_buffer_bytes=1 << 20):
        few = many[many[:, 0] < 4]
        with pytest.raises(
            symshape.SymShapeError, match=r"(?s)test_tracking.py.*u0.*assume.*bucket"
        ):
            few @ few.T
        symshape.assume(few.shape[0] <= 8)
        assert (few @ few.T).sum().item() == 36


def test_attention_over_a_million_rows_is_refused_before_allocating():
    many = torch.ones(1_000_000, 2)
    with track(padding="bound"), pytest.raises(symshape.SymShapeError, match="budget"):
        rows = many[many[:, 0] > 2]
        torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)


def test_a_size_with_no_bound_is_read_unless_assumed(x):
    count = x.new_tensor(3).long()
    with track(padding="bound", scalars=True) as trace:
        assert x.new_ones(count.item()).sum().item() == 3
    assert "assume" in trace.syncs[0].remedy
    with track(padding="bound", scalars=True, strict=True):
        n = count.item()
        symshape.assume(n <= 5)
        total = x.new_ones(n).sum() + x.new_ones(count.clamp(0, 4).item()).sum()
    assert total.item() == 6


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"padding": "wide"}, ValueError),
        ({"strict": "yes"}, TypeError),
        ({"max_buffer_bytes": 0}, ValueError),
    ],
)
def test_a_wrong_option_raises_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        track(**options)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda r: r + r[:, :2],
        lambda r: r @ r[:, :2].T,
        lambda r: r.sum(2),
        lambda r: r[:, 3],
        lambda r: r.view(-1, -1),
    ],
)
def test_a_wrong_shape_raises_at_once_as_in_eager(x, mistake):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        mistake(X)
    with track(padding="bound"), pytest.raises(eager.type):
        mistake(x[x[:, 0] > 0])


def test_a_symint_works_after_its_block(x):
    with track():
        kept = x[x > 0]
        n, entries = kept.shape[0], torch.numel(kept)
    results = x * n, x / (entries + 0.5), torch.ones((n, 2)), x.view(-1)[:n], kept.view(n, 1)
    wanted = X * 6, X / 6.5, torch.ones(6, 2), X.view(-1)[:6], X[X > 0].view(6, 1)
    torch.testing.assert_close([result.cpu() for result in results], wanted)


@pytest.mark.parametrize("way", ["inside", "after", "function"])
def test_gradients_are_plain_wherever_backward_runs(x, way):
    def loss_of(weight):
        out = torch.zeros_like(weight)
        out += weight[weight[:, 0] > 0].t().sin().sum()  # plain, and written to in place
        return (out * weight.t().t()).sum()

    weight, reference = x.requires_grad_(), X.clone().requires_grad_()
    with track():
        loss = loss_of(weight)
        if way == "inside":
            loss.backward()
    if way != "inside":
        (torch.Tensor.backward if way == "after" else torch.autograd.backward)(loss)
    loss_of(reference).backward()
    assert type(weight.grad) is torch.Tensor
    torch.testing.assert_close(weight.grad.cpu(), reference.grad)


def test_materialize_gives_plain_tensors_that_keep_their_gradient(x):
    x.requires_grad_()
    with track():
        rows = x[x[:, 0] > 0]
        tree = {"rows": rows + rows.mean(), "shape": rows.shape}
    plain = materialize(tree)
    assert type(plain["rows"]) is torch.Tensor and plain["rows"].device == x.device
    assert plain["shape"] == torch.Size([2, 3])
    plain["rows"].sum().backward()
    assert x.grad[:, 0].tolist() == [2, 0, 2, 0]


def test_track_is_a_decorator(x):
    @track(strict=True)
    def count(x):
        return x[x > 0].shape[0]

    assert [materialize(count(x - shift)) for shift in (0, 6)] == [6, 2]
