import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg

from symshape import track
from symshape.viz import draw_graph, draw_view

GAP, USED, OVERLAP, PADDING = range(4)
PNG = b"\x89PNG"


def cells(figure):
    grid = figure.axes[0].images[0].get_array()
    return np.ma.compressed(grid).astype(int).tolist()


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def eager_cells(view, shape):
    numel = torch.Size(shape).numel()
    addresses = view(torch.arange(numel).reshape(shape)).flatten()
    return addresses.bincount(minlength=numel).clamp(max=OVERLAP).tolist()


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda t: t[1:, ::2], id="gaps"),
        pytest.param(lambda t: t.unfold(0, 3, 2), id="overlaps"),
        pytest.param(lambda t: t[3].expand(5, 4), id="expanded"),
        pytest.param(lambda t: t[2, 1], id="scalar"),
        pytest.param(lambda t: t[:0], id="empty"),
    ],
)
def test_view_marks_the_addresses_that_eager_reaches(view, x):
    with track(strict=True):
        figure = draw_view(view(x))
    assert cells(figure) == eager_cells(view, x.shape)


def test_dynamic_view_is_followed_by_its_padding(x):
    with track(padding="bound", strict=True):
        tail = x[x[:, 0] > 0][1:, ::2]
        figure = draw_view(tail, u0=5)
    assert cells(figure) == eager_cells(lambda t: t[1:, ::2], (5, 4)) + [PADDING] * 11 * 4


def test_symbols_are_examples_unless_the_host_knows_them(x):
    with track(padding="bound"):
        rows = x[x[:, 0] > 0]
        assert "drawn at u0 = 8 (an example)" in texts(draw_view(rows))
        assert f"drawn at u0 = {len(rows)}" in texts(draw_view(rows))


def test_cells_hold_their_index_or_how_many_reach_them():
    assert {"0,0", "x2", "1,2"} <= set(texts(draw_view(torch.arange(5).unfold(0, 3, 2))))
    assert "x1000000000" in texts(draw_view(torch.ones(1).expand(10**9)))


def test_large_and_empty_storages_are_drawn():
    large = draw_view(torch.zeros(300, 200)[::3])
    assert cells(large) == eager_cells(lambda t: t[::3], (300, 200))
    assert max(large.get_size_inches()) < 10
    assert draw_view(torch.zeros(0))._repr_png_().startswith(PNG)


def test_bad_arguments_are_refused():
    with track(padding="bound"):
        kept = torch.ones(4).nonzero()
    with pytest.raises(ValueError, match="u0 must be an int from 0 to 4"):
        draw_view(kept, u0=9)
    with pytest.raises(TypeError, match="no symbol u7"):
        draw_view(kept, u7=1)
    with pytest.raises(ValueError, match="too large"):
        draw_view(torch.empty(1 << 30, device="meta"))
    with pytest.raises(TypeError, match="takes a Trace"):
        draw_graph(kept)


def assert_legible(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    labels = [text.get_window_extent(renderer) for text in figure.axes[0].texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(labels, 2))
    assert all(figure.bbox.contains(*corner) for label in labels for corner in label.corners())


@pytest.mark.parametrize("fold", [True, False])
def test_no_label_covers_another_or_leaves_the_picture_at_200_nodes(fold):
    x = torch.randn(32, 4)
    with track(padding="bound") as trace:
        kept = [x[x[:, 0] > limit] for limit in range(14)]
        for a, b in itertools.pairwise(kept):
            torch.cat([a[1:], b]).t()
    assert len(trace.graph) >= 200
    figure = draw_graph(trace, fold=fold)
    assert_legible(figure)
    assert {f"u{number}\n0 <= u{number} <= 32" for number in range(14)} <= set(texts(figure))


@pytest.mark.parametrize(
    ("source", "summary"),
    [
        ("for _ in range(40): kept.append(layer(x[x[:, 0] > len(kept)]))", "u0 and 39 like it"),
        ("kept.append(layer(x[x[:, 0] > len(kept)]))\n" * 40, "and 20 more symbols"),
    ],
    ids=["layers", "lines"],
)
def test_a_large_graph_is_folded_to_fit_a_screen(source, summary):
    names = {"x": torch.randn(32, 4), "kept": [], "layer": lambda x: (x[1:] @ x.T).flatten()}
    with track(padding="bound") as trace:
        exec(source, names)
    assert len(trace.graph) >= 400
    figure = draw_graph(trace)
    assert figure.bbox.width <= 1920 and figure.bbox.height <= 1080
    assert_legible(figure)
    assert any(text.startswith(summary) for text in texts(figure))


def test_dollars_in_source_start_no_formula():
    with track() as trace:
        torch.ones(3).nonzero()  # $\nonsense{$
    assert draw_graph(trace)._repr_png_().startswith(PNG)


def test_empty_trace_says_so():
    with track() as trace:
        pass
    assert texts(draw_graph(trace)) == ["no size depended on data"]


def test_missing_extra_is_named():
    program = "import sys; sys.modules['matplotlib'] = None; import symshape.viz"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[viz]"' in done.stderr


def test_example_makes_the_pictures_of_the_manual(tmp_path, monkeypatch, capsys):
    root = Path(__file__).parents[2]
    monkeypatch.setattr(sys, "argv", ["pictures.py", str(tmp_path)])
    runpy.run_path(str(root / "examples" / "pictures.py"))
    assert "len() needs the value of u0" in capsys.readouterr().out
    made = {path.name for path in tmp_path.iterdir()}
    assert made
    assert all((root / "docs" / "images" / name).exists() for name in made)
