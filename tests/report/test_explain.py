import json
import runpy
from html.parser import HTMLParser

import networkx as nx
import pytest
import torch

import symshape
from symshape import explain, track
from tests.support import line_above, xla_counts


def entries(report):
    return {entry["name"]: entry for entry in report.to_dict()["entries"]}


def test_trace_names_each_symbol_with_its_bounds_op_and_line(x):
    with track() as trace:
        x.nonzero()
        site = line_above()
    (symbol,) = explain(trace).to_dict()["symbols"]
    assert (symbol["name"], symbol["op"], symbol["site"]) == ("u0", "nonzero", site)
    assert symbol["bounds"] == [0, x.numel()]
    assert symbol["value"] == len(x.cpu().nonzero())
    assert site in str(explain(trace))


def test_repeated_syncs_are_grouped_and_come_with_their_remedy(x):
    with track() as trace:
        for limit in range(3):
            len(x[x > limit])
            site = line_above()
    text = str(explain(trace))
    assert text.count("len() needs") == 1
    assert f"{site}  len() needs the value of u0 (3 times)" in text
    assert "len(x[x > limit])" in text
    assert trace.syncs[0].remedy in text


def test_a_check_is_pending_until_the_block_ends(x):
    with track(padding="bound") as trace:
        x[x > 0].max()
        during = explain(trace)
    assert [check.pending for check in during.checks] == [True]
    assert "Pending" in str(during)
    assert [check.pending for check in explain(trace).checks] == [False]


def test_buffers_come_largest_first_with_how_full_they_were(x):
    with track(padding="bound") as trace:
        rows = x[x[:, 0] > 0]
        rows @ rows.T
    share = (x.cpu()[:, 0] > 0).float().mean().item()
    product, selected = explain(trace).buffers
    assert (product.capacity, product.bytes, product.fill) == ((16, 16), 16 * 16 * 4, share**2)
    assert (selected.sizes, selected.fill) == (("u0", "4"), share)


def test_exact_buffers_are_full_though_a_loop_reuses_their_symbol(x):
    with track(padding="exact") as trace:
        for limit in (-20, 0, 10):
            x[x > limit].sum()
    assert {buffer.fill for buffer in explain(trace).buffers} == {1.0}


def test_an_open_trace_is_explained_without_its_values(x):
    with track(padding="bound", strict=True) as trace:
        x[x > 0]
        report = explain(trace)
    assert [buffer.fill for buffer in report.buffers] == [None]
    assert not trace.syncs


def test_explaining_an_ended_trace_is_no_sync_in_another_block(x):
    with track(padding="bound") as first:
        x[x > 0]
    with track(strict=True) as second:
        assert "u0" in str(explain(first))
    assert not second.syncs


def test_a_trace_on_meta_has_no_values():
    with track() as trace:
        torch.empty(8, device="meta").nonzero()
    assert [symbol.value for symbol in explain(trace).symbols] == [None]


@pytest.mark.xla
def test_explaining_tensors_sizes_and_open_traces_reads_nothing():
    x = torch.arange(12.0).reshape(4, 3).to("xla")
    with xla_counts() as counts, track() as trace:
        tail = x[x[:, 0] > 2][1:]
        shown = [str(explain(subject)) for subject in (trace, tail, tail.shape[0], x.t())]
        shown.append(symshape.layout(tail)._repr_latex_())
    assert all(shown)
    assert counts.transfers == 0


def test_bounds_reflect_assumptions(x):
    with track(padding="bound") as trace:
        rows = x[x[:, 0] > 0]
        symshape.assume(rows.shape[0] <= 6)
    assert explain(trace).symbols[0].bounds == (0, 6)
    assert entries(explain(rows))["numel"]["bounds"] == [0, 24]


def test_bounds_reflect_what_a_later_block_assumed(x):
    with track(padding="bound"):
        rows = x[x[:, 0] > 0]
    with track(padding="bound"):
        symshape.assume(rows.shape[0] <= 6)
        assert entries(explain(rows))["size[0]"]["bounds"] == [0, 6]


def test_tensor_shows_the_chain_from_the_data_dependent_op(x):
    with track(strict=True):
        rows = x[x[:, 0] > 0]
        first = line_above()
        rows.sum(1)
        tail = rows[1:].t()
        last = line_above()
        report = explain(tail)
    chain = [(link.op, str(link.site)) for link in report.chain]
    assert chain == [("index", first), ("slice", last), ("t", last)]
    assert entries(report)["offset"]["expr"] == str(symshape.layout(tail).offset)
    assert str(explain(tail)) == str(report)


def test_size_shows_only_the_symbols_that_it_rests_on(x):
    with track(strict=True):
        a, _, b = x[x > 0], x.nonzero(), x[x < -9]
        report = explain(torch.cat([a, b]).shape[0] // 2)
    assert [symbol.name for symbol in report.symbols] == ["u0", "u2"]
    assert report.chain[-1].op == "cat"
    assert entries(report)["value"]["bounds"] == [0, x.numel()]


def test_shapes_conditions_and_ints_are_explained(x):
    with track(strict=True):
        rows = x[x[:, 0] > 0]
        assert [entry.expr for entry in explain(rows.shape).entries] == ["u0", "4"]
        assert explain(rows.shape[0] > 2).entries[0].bounds is None
    assert explain(7).entries[0].bounds == (7, 7)


def test_plain_view_has_eagers_layout(x):
    found, eager = entries(explain(x[2:].t())), x.cpu()[2:].t()
    assert [int(found[f"stride[{dim}]"]["expr"]) for dim in (0, 1)] == list(eager.stride())
    assert int(found["offset"]["expr"]) == eager.storage_offset()
    assert int(found["storage numel"]["expr"]) == x.numel()


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="a Trace, a tensor or a size, not str"):
        explain("u0")
    with pytest.raises(TypeError, match="sparse"):
        explain(torch.eye(2).to_sparse())


def test_unbounded_symbols_are_valid_json():
    with track(scalars=True) as trace:
        n = torch.tensor([3, 4]).sum().item()
    for subject in (trace, n):
        data = explain(subject).to_dict()
        assert json.loads(json.dumps(data, allow_nan=False)) == data
        assert None in data["symbols"][0]["bounds"]


@pytest.fixture
def odd_trace(tmp_path):
    """From a long path with spaces, in which the name and the source look like markup."""
    folder = tmp_path / ("a long name " * 15) / "[bold]<i>&amp;:smile:"
    folder.mkdir(parents=True)
    source = "len(x[x > 0])  # [/red] <script>alert(1)</script> {{ 1 + 1 }}"
    (folder / "m.py").write_text(source)
    with track() as trace:
        runpy.run_path(str(folder / "m.py"), {"x": torch.ones(3)})
    return trace, f"{folder / 'm.py'}:1", source


def test_text_keeps_names_and_source_whole(odd_trace, monkeypatch):
    trace, site, source = odd_trace
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = str(explain(trace))
    assert text.count(site) == 3  # the sync, the symbol and the buffer
    assert source in text
    assert "\x1b" not in text


def test_html_keeps_names_and_source_as_text(odd_trace):
    trace, site, source = odd_trace
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(explain(trace)._repr_html_())
    assert not tags & {"script", "i"}
    assert texts.count(site) == 3
    assert source in texts


def test_graph_leads_from_the_op_to_each_use(x):
    with track() as trace:
        x[x[:, 0] > 0][1:]
    graph = trace.graph
    (root,) = (node for node in graph if graph.nodes[node]["kind"] == "symbol")
    reached = {graph.nodes[node]["kind"] for node in nx.descendants(graph, root)}
    assert nx.is_directed_acyclic_graph(graph)
    assert reached == {"expression", "size", "offset"}


def test_layout_renders_as_latex(x):
    with track(strict=True):
        latex = symshape.layout(x[x[:, 0] > 0][::2])._repr_latex_()
    assert latex[0] == latex[-1] == "$"
    assert r"\left\lfloor\frac{u_{0} + 1}{2}\right\rfloor" in latex


def test_repr_shows_the_symbolic_shape_and_no_padding(x):
    with track(padding="bound"):
        shown = repr(x[x > 14])
    eager = repr(x.cpu()[x.cpu() > 14])
    assert shown.startswith(f"{eager[:-1]}, shape=(u0,)")
