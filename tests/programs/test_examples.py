"""The examples, and the code in the README and the docs, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def output_of(script, folder, *command):
    words = [sys.executable, *command, script]
    run = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.xla
@pytest.mark.long
def test_the_demos_unmodified_script_stops_compiling_under_auto(tmp_path):
    script = ROOT / "examples/train.py"
    assert "symshape" not in script.read_text()
    stock, padded, auto = (
        re.search(r"(\d+) compiles in (\d+) steps.* final loss ([\d.]+)", output).groups()
        for output in (
            output_of(script, tmp_path),
            output_of("--pad", tmp_path, script),
            output_of(script, tmp_path, "-m", "symshape", "run", "--auto"),
        )
    )
    assert (stock[:2], auto[:2]) == (("10", "10"), ("2", "10"))  # as the README says
    assert [float(auto[2]), float(padded[2])] == pytest.approx([float(stock[2])] * 2, abs=1e-3)


@pytest.mark.xla
@pytest.mark.long
def test_the_demo_compiles_once_and_reaches_the_same_loss(tmp_path):
    output = output_of(ROOT / "examples/masked_lm.py", tmp_path)
    stock, tracked = re.findall(r"(\d+) compiles.* final loss ([\d.]+)", output)
    assert int(tracked[0]) == 1 < int(stock[0])
    assert float(tracked[1]) == pytest.approx(float(stock[1]), abs=1e-3)


@pytest.mark.xla
@pytest.mark.long
def test_pretrained_distilbert_compiles_for_the_first_length_alone(tmp_path):
    output = output_of(ROOT / "examples/sentiment.py", tmp_path)
    assert re.findall("POSITIVE|NEGATIVE", output) == ["POSITIVE", "NEGATIVE"] * 2
    assert re.findall(r"tokens, (\d+) compiles", output)[1:] == ["0"] * 3


@pytest.mark.long
def test_distributed_data_parallel(tmp_path):
    assert output_of(ROOT / "examples/ddp.py", tmp_path).count("weights match") == 2


@pytest.mark.xla
@pytest.mark.long
def test_spmd(tmp_path):
    output = output_of(ROOT / "examples/spmd.py", tmp_path)
    assert re.findall(r"on 4 devices: gradients match eager, (\d) compiles", output) == list("1000")


def needs_xla(page):
    return [pytest.mark.xla] * ("import torch_xla" in page.read_text())


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=needs_xla(p)) for p in PAGES])
def test_the_code_on_a_page_runs_and_prints_what_it_says(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "page.py").write_text(code)
    output = output_of("page.py", tmp_path)
    for promised in re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE):
        assert promised in output
