"""Planted causes of recompiles and syncs: the report names each first, and its remedy works."""

import itertools
import runpy
import textwrap

import pytest

import symshape
from symshape.runtime.options import Options
from symshape.steps.blocks import step_block

SCRIPT = """\
import torch, torch_xla, torch.nn.functional as F
torch.manual_seed(0)
weight = torch.ones(WIDTH).to("xla").requires_grad_()
optimizer = torch.optim.SGD([weight], lr=0.01)
for step, n in enumerate((21, 29, 17, 31, 19, 23, 27, 18, 25, 22)):
    data, fixed = torch.randn(n, WIDTH), torch.randn(32, WIDTH)
    mask = (torch.arange(32) < n).float().to("xla") + fixed.to("xla")[:, 0] / 99 > 0.5
    x = fixed.to("xla")
{}
    optimizer.zero_grad()
    (x * weight).tanh().square().mean().backward()
    optimizer.step()
    torch_xla.sync()
"""
LIBRARY = """\
import torch

def collate(data):
    return data.to("xla")

def positions(x, n):
    return x + torch.arange(n, device=x.device).sum() / 999

def count(x):
    return x + torch.arange(len(x), device=x.device)[:, None] / 99
"""
AUTO = "--auto"
_WIDTHS = itertools.count(41)

# The planted line, whether it runs under auto, words of the remedy, and that remedy followed.
CAUSES = {
    "a batch": ('x = data.to("xla")', False, AUTO, None),
    "a list": ('x = torch.tensor(data.tolist(), device="xla")', False, AUTO, None),
    "a slice": ("x = x[:n]", False, AUTO, None),
    "a k": ("x = x.topk(n, 0).values", False, AUTO, None),
    "a library's batch": ("x = shelf.collate(data)", False, AUTO, None),
    "a library's range": ("x = shelf.positions(x, n)", False, AUTO, None),
    "a library's len": ("x = shelf.count(x[mask])", False, AUTO, None),
    "a len": (
        'x = x[mask] + torch.arange(len(x[mask]), device="xla")[:, None]',
        False,
        "x.shape[0]",
        'x = x[mask] + torch.arange(x[mask].shape[0], device="xla")[:, None]',
    ),
    "a loop over a selection": (
        "x = torch.stack([row.sin() for row in x[mask][: step + 2]])",
        False,
        "whole tensor",
        "x = x[mask][:9].sin()",
    ),
    "a branch on a value": (
        "x = x * 2 if x.sum() > -99 else x",
        True,
        "torch.where",
        "x = torch.where(x.sum() > -99, x * 2, x)",
    ),
    "a squeeze": (
        "x = x[mask][:, None].squeeze()",
        True,
        "squeeze(1)",
        "x = x[mask][:, None].squeeze(1)",
    ),
    "an op on the host": ("x = x.mode(0).values", True, "no kernel", "x = x.sort(0).values[16]"),
}


def report_on(line, auto, folder, name):
    library = folder / "site-packages" / "shelf.py"
    library.parent.mkdir(exist_ok=True)
    library.write_text(LIBRARY)
    (script := folder / f"{name}.py").write_text(SCRIPT.format(textwrap.indent(line, "    ")))
    width = next(_WIDTHS)  # so that XLA has none of its graphs yet
    shelf = type("Shelf", (), runpy.run_path(str(library)))
    with step_block(Options(auto=auto), watch=True, site=str(script)) as trace:
        runpy.run_path(str(script), {"shelf": shelf, "WIDTH": width})
    return symshape.explain(trace)


@pytest.mark.xla
@pytest.mark.parametrize("name", CAUSES)
def test_the_planted_line_comes_first_and_its_remedy_works(name, tmp_path):
    line, auto, advice, mended = CAUSES[name]
    page = (report := report_on(line, auto, tmp_path, "planted")).page()
    first = next(section for section in page.sections if section.items).items[0]
    assert (first.site.caller or first.site).text == line, report
    assert str(first.site) in page.verdict[1] and advice in page.verdict[1], report
    assert len(str(report).splitlines()) <= 30
    after = report_on(mended or line, auto or not mended, tmp_path, "mended")
    assert not any(after.compiles[4:]), after
    assert name == "a library's len" or str(after).splitlines()[2:] == ["Nothing to mend."], after
