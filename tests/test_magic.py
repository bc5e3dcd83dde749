import sys

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from symshape import CheckError, SyncError


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "symshape")
    shell.user_ns["x"] = torch.arange(6)
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_cell_runs_in_the_users_namespace_and_is_reported(shell, capsys):
    result = shell.run_cell_magic("symshape", "", "kept = x[x > 2]\nn = len(kept)\nn + 1")
    assert (shell.user_ns["n"], result) == (3, 4)
    assert ">:3  len() needs the value of u0\n      n = len(kept)" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["--strict", "strict=True", 'padding="bound", strict=True'])
def test_strict_raises_and_still_reports(shell, capsys, line):
    with pytest.raises(SyncError):
        shell.run_cell_magic("symshape", line, "len(x[x > 2])")
    assert "1 sync" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["--padding bound", "padding='bound' strict=False"])
def test_deferred_check_fails_the_cell(shell, line):
    with pytest.raises(CheckError):
        shell.run_cell_magic("symshape", line, "x[x > 9].max()")


def test_trace_can_be_kept_and_showing_the_result_is_no_sync(shell, capsys):
    shell.run_cell("%%symshape --strict --scalars --trace t\nx[: x.argmax().item()]").raise_error()
    assert "tensor([0, 1, 2, 3, 4]" in capsys.readouterr().out
    assert (len(shell.user_ns["t"].symbols), shell.user_ns["t"].syncs) == (1, [])


@pytest.mark.parametrize("line", ["--padding loose", "speed=11", "max_buffer_bytes=0"])
def test_bad_option_is_a_usage_error(shell, line):
    with pytest.raises(UsageError):
        shell.run_cell_magic("symshape", line, "ran = True")
    assert "ran" not in shell.user_ns


@pytest.mark.parametrize("line", ["--auto", "auto=True"])
def test_auto_makes_a_symbol_of_what_varies(shell, capsys, line):
    cell = "sums = [x[:n].float().to('cpu').sum().item() for n in (2, 3, 4, 5)]"
    shell.run_cell_magic("symshape", f"{line} --trace t", cell)
    assert shell.user_ns["sums"] == [1, 3, 6, 10]
    assert [symbol.op for symbol in shell.user_ns["t"].symbols] == ["auto"]
    assert "auto makes u" in capsys.readouterr().out
