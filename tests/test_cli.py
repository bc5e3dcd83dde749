import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from symshape import cli
from symshape.runtime.options import PADDINGS

SYNCS = """\
import torch
x = torch.arange(6)
print("before")
n = len(x[x > 2])
print("after", n)
"""


@pytest.fixture(autouse=True)
def another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, and returns the status and both streams."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source, *options, name="script.py", args=()):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(source if isinstance(source, bytes) else source.encode())
        return cli.main(["run", *options, name, *args]), *capsys.readouterr()

    return run


def command(*words):
    return subprocess.run(words, capture_output=True, text=True)


def test_module_reports_the_line_of_a_sync_with_its_remedy():
    Path("script.py").write_text(SYNCS)
    done = command(sys.executable, "-m", "symshape", "run", "script.py")
    assert (done.returncode, done.stdout) == (0, "before\nafter 3\n")
    assert "  script.py:4  len() needs the value of u0" in done.stderr
    assert "shape[0]" in done.stderr


def test_installed_command_fails_at_a_sync_when_strict():
    Path("script.py").write_text(SYNCS)
    done = command(Path(sys.executable).with_name("symshape"), "run", "--strict", "script.py")
    assert (done.returncode, done.stdout) == (1, "before\n")
    assert "SyncError: script.py:4" in done.stderr
    assert "script.py:4  len()" in done.stderr


@pytest.mark.xla
def test_script_may_import_torch_xla_and_train():
    Path("script.py").write_text(
        "import torch, torch_xla\n"
        "w = torch.arange(4.0).to('xla').requires_grad_()\n"
        "w[w > 1].square().mean().backward()\n"
        "print(w.grad.tolist())\n"
    )
    done = command(sys.executable, "-m", "symshape", "run", "script.py")
    w = torch.arange(4.0, requires_grad=True)
    w[w > 1].square().mean().backward()
    assert done.stdout == f"{w.grad.tolist()}\n"
    assert "50%" in done.stderr


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["run", "missing.py"]])
def test_help_and_mistakes_import_no_torch(words):
    done = command(sys.executable, "-X", "importtime", "-m", "symshape", *words)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "symshape.cli" in imported
    assert not imported & {"torch", "sympy", "rich"}


def test_script_sees_what_it_would_under_python(run):
    args = ["--strict", "--", "-h", "two words", "--s"]
    source = "import sys; print([__name__, sys.argv, sys.path[0]])"
    _, out, _ = run(source, name="a folder/my script.py", args=args)
    assert out == command(sys.executable, "a folder/my script.py", *args).stdout


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("\ufeffprint('é')\n".encode(), id="bom"),
        pytest.param("if True:\r\n    print('é')\r\n".encode(), id="crlf"),
        pytest.param("# coding: latin-1\nprint('é')\n".encode("latin-1"), id="coding"),
    ],
)
def test_source_is_decoded_as_python_does(run, source):
    assert run(source)[:2] == (0, "é\n")


@pytest.mark.parametrize("code", [None, 3, "a message"])
def test_exit_status_is_passed_on(run, code):
    status, _, err = run(f"{SYNCS}raise SystemExit({code!r})")
    assert status == code
    assert "script.py:4" in err


def test_failure_shows_the_scripts_traceback_and_then_the_report(run):
    status, _, err = run(f"{SYNCS}1 / 0")
    assert status == 1
    assert err.splitlines()[1] == '  File "script.py", line 6, in <module>'
    assert err.index("ZeroDivisionError") < err.index("script.py:4")


def test_syntax_error_has_no_frames_of_ours(run):
    status, _, err = run("def")
    assert status == 1
    assert "SyntaxError" in err
    assert "runpy" not in err


def test_deferred_check_fails_a_script_that_exits_with_zero(run):
    source = "import torch\nx = torch.ones(3)\nx[x > 5].max()\nraise SystemExit(0)"
    status, _, err = run(source, "--padding", "bound")
    assert status == 1
    assert "CheckError: script.py:3" in err


def test_scalars_keeps_item_from_syncing(run):
    source = "import torch\ntorch.ones(3).long().sum().item()"
    assert run(source, "--strict")[0] == 1
    assert run(source, "--strict", "--scalars")[0] == 0


def test_files_are_written_where_asked_though_the_script_moves(run):
    os.mkdir("elsewhere")
    run(f"{SYNCS}import os; os.chdir('elsewhere')", "--html", "r.html", "--json", "r.json")
    (sync,) = json.loads(Path("r.json").read_text())["syncs"]
    assert (sync["site"], sync["source"]) == ("script.py:4", "n = len(x[x > 2])")
    assert "x[x &gt; 2]" in Path("r.html").read_text()


@pytest.mark.parametrize("name", ["missing.py", "."])
def test_unreadable_script_gets_one_line(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", name])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"symshape: cannot open {name!r}")


@pytest.mark.parametrize("options", [["--json", "no/folder.json"], ["--padding", "loose"]])
def test_bad_option_stops_the_script_from_running(run, options, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(SYNCS, *options)
    out, err = capsys.readouterr()
    assert not out
    assert options[1] in err


@pytest.mark.parametrize("padding", PADDINGS)
def test_every_padding_is_offered(run, padding):
    assert run(SYNCS, "--padding", padding)[:2] == (0, "before\nafter 3\n")


TRAINS = """\
import torch
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for n in {sizes}:
    (torch.arange(n, device="cpu")[:, None] * weight).sin().mean().backward()
    optimizer.step()
print(weight.tolist())
"""


def test_report_says_when_auto_would_help_and_it_does(run):
    source = TRAINS.format(sizes=range(17, 25))
    _, plain, told = run(source, name="plain.py")
    assert told.startswith("symshape: 8 compiles in 8 steps")
    assert "Next: at plain.py:5: Run with auto=True, or --auto" in told
    assert "plain.py:5  an argument of arange changed from 23 to 24" in told
    _, out, told = run(source, "--auto", "--json", "r.json", name="auto.py")
    assert json.loads(out) == pytest.approx(json.loads(plain))
    assert "Settled" in told and "--auto" not in told
    assert not any(json.loads(Path("r.json").read_text())["compiles"][3:])


def test_auto_is_not_offered_where_nothing_varies(run):
    told = run(TRAINS.format(sizes=[17] * 6), name="static.py")[2]
    assert "Settled" in told and "--auto" not in told
