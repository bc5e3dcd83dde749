"""Reports on programs with steps, and with lines inside libraries."""

import json
import pickle
import re
import runpy

import pytest
import torch

from symshape import SyncError, dynamic, explain, track
from symshape.runtime.log.source import Site
from tests.support import line_above

LIBRARY = """\
def count(x):
    return len(x[x > 0])

def unroll(x, times):
    for _ in range(times):
        x = x.sin()
    return x
"""


@pytest.fixture
def library(tmp_path):
    file = tmp_path / "site-packages" / "shelf" / "tools.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    return runpy.run_path(str(file))


def sections(report):
    return {section.title: section for section in report.page().sections if section}


def stepped(steps, loss_of, **options):
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with track(auto=True, **options) as trace:
        for step in range(steps):
            (loss_of(step) * weight).sum().backward()
            optimizer.step()
    return explain(trace)


def test_a_librarys_line_comes_with_the_users_own(library):
    with track() as trace:
        library["count"](torch.ones(3))
        mine = line_above()
    report = explain(trace)
    (sync,) = report.to_dict()["syncs"]
    assert (sync["site"], sync["caller"]["site"]) == ("shelf/tools.py:2", mine)
    assert sync["file"].endswith("site-packages/shelf/tools.py")
    for shown in (str(report), report._repr_html_()):
        assert mine in shown and "torch.ones(3)" in shown
        assert "site-packages" not in shown


def test_a_librarys_remedy_asks_for_no_edit_of_it(library):
    with track() as trace:
        library["count"](torch.ones(3))
    with pytest.raises(SyncError) as error, track(strict=True):
        library["count"](torch.ones(3))
    for told in (trace.syncs[0].remedy, trace.recompiles[0].remedy, str(error.value)):
        assert "auto=True" in told and "x.shape[0]" not in told


def test_a_site_with_a_caller_is_still_a_pair(library):
    with track() as trace:
        for _ in range(2):
            library["count"](torch.ones(3))
        library["count"](torch.ones(3))
    (sync,) = trace.syncs
    file, line = sync.site
    assert sync.count == 3
    assert {sync.site} == {(file, line)} == {Site(file, line)}
    assert pickle.loads(pickle.dumps(sync.site)).caller == sync.site.caller


def test_a_line_that_syncs_and_makes_a_constant_is_told_once():
    x = torch.ones(3)
    with track() as trace:
        rows = x[x > 0]
        len(rows)
        line = line_above()
    text = str(explain(trace))
    assert text.count(line) == 1
    assert "len() needs the value of u0" in text and "len() makes a constant of u0" in text
    assert [record["site"] for record in explain(trace).to_dict()["recompiles"]] == [line]


def test_a_run_that_settles_says_so_and_has_only_warm_up():
    report = stepped(30, lambda step: torch.ones(17 + step % 16, device="cpu"))
    assert "in 30 steps" in str(report).splitlines()[0]
    assert report.compiles[:2] == [1, 1] and not any(report.compiles[3:])
    assert "Settled" in str(report) and "--auto" not in str(report)
    assert report.recompiles and "Recompiles" not in sections(report)


def test_what_keeps_compiling_comes_before_warm_up(library):
    report = stepped(
        8, lambda step: library["unroll"](torch.ones(17 + step, device="cpu"), step + 1)
    )
    assert "4 of the last 4 steps compiled" in str(report)
    leading = sections(report)["Recompiles"].items
    assert "shelf/tools.py:6" in [str(item.site) for item in leading]
    assert not any("ones" in item.headline for item in leading)
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["totals"] == {"steps": 8, "compiles": 8, "is_predicted": True}


def test_html_has_the_warm_up_that_text_leaves_out():
    def loss_of(step):
        a = torch.ones(17 + step, device="cpu").sum()
        b = torch.ones(18 + step, device="cpu").sum()
        c = torch.ones(19 + step, device="cpu").sum()
        d = torch.ones(20 + step, device="cpu").sum()
        return a + b + c + d

    report = stepped(8, loss_of)
    (first, *_) = sections(report)["Warm-up and one-off compiles"].rest
    assert first.headline not in str(report)
    assert first.headline in report._repr_html_()


@pytest.mark.xla
def test_the_counts_are_xlas_own():
    import torch_xla
    from torch_xla.debug import metrics

    weight = torch.ones(3).to("xla").requires_grad_()
    optimizer, counts = torch.optim.SGD([weight], lr=0.1), []
    torch_xla.sync()
    with track(auto=True) as trace:
        for n in (21, 29, 17, 31):
            metrics.clear_all()
            optimizer.zero_grad()
            loss = (torch.ones(n, 3).to("xla") * weight).atan().sum()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            counts.append((metrics.metric_data("CompileTime") or [0])[0])
        loss.item()
    assert explain(trace).compiles == counts
    assert "predicted" not in str(explain(trace))


def test_each_symbol_in_the_table_is_defined():
    with track(padding="bound") as trace:
        held = [dynamic(torch.ones(3), dim=0, max=most) for most in (64, 32, 16)]
        held = [x * 2 for x in held]
    report = explain(trace)
    used = {name for buffer in report.buffers for name in buffer.sizes}
    assert used == {symbol.name for symbol in report.legend} == {"u0", "u1", "u2"}
    for shown in (str(report), report._repr_html_().replace("&lt;", "<")):
        assert used == set(re.findall(r"0 <= (u\d) <=", shown))
