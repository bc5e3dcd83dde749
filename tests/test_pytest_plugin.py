import textwrap

import pytest

PRELUDE = """\
import pytest, torch
from symshape.testing import *
x = torch.arange(6.0)
batches = [(x,), (x + 2,), (x - 1,)]
"""


@pytest.fixture(scope="module")
def imported():
    """pytester forgets what is imported during its test, and torch cannot be imported twice."""
    import torch._dynamo

    import symshape.testing

    symshape.testing.assert_matches_eager(lambda x: x[x > 0].max(), torch.ones(2))


@pytest.fixture
def run(imported, pytester):
    """Runs tests in this process. Their source starts at line 5."""

    def run(source):
        pytester.makepyfile(test_it=PRELUDE + textwrap.dedent(source).lstrip())
        return pytester.runpytest_inprocess("--strict-markers", "--tb=short")

    return run


def test_plugin_imports_no_torch_until_it_is_used(pytester):
    pytester.makepyfile("""
        import sys
        def test_nothing_heavy():
            assert "symshape.pytest_plugin" in sys.modules
            assert not {"torch", "sympy"} & sys.modules.keys()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_fixture_tracks_its_own_test_alone(run):
    run("""
        def test_tracked(symshape_trace):
            assert isinstance(x[x > 2].shape[0], torch.SymInt)
            len(x[x > 2])
            assert [sync.site.line for sync in symshape_trace.syncs] == [7]
        def test_untracked():
            assert type(x[x > 2].shape[0]) is int
    """).assert_outcomes(passed=2)


def test_marker_gives_options_with_or_without_the_fixture(run):
    result = run("""
        @pytest.mark.symshape(strict=True)
        def test_strict():
            len(x[x > 2])
        @pytest.mark.symshape(scalars=True)
        def test_scalars(symshape_trace):
            assert isinstance(x.argmax().item(), torch.SymInt)
            assert not symshape_trace.syncs
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*SyncError: test_it.py:7*", "*Captured symshape call*"])


@pytest.mark.parametrize("fixture", ["", "symshape_trace"])
def test_deferred_check_fails_the_test_and_not_its_teardown(run, fixture):
    result = run(f"""
        @pytest.mark.symshape(padding="bound")
        def test_empty({fixture}):
            x[x > 9].max()
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*CheckError: test_it.py:7*"])


def test_bad_option_is_named(run):
    result = run("""
        @pytest.mark.symshape(padding="loose")
        def test_it(): pass
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*padding must be one of*"])


def test_assert_layout(run):
    result = run("""
        def test_passes(symshape_trace):
            kept = x[x > 2]
            assert_layout(kept[:, None], sizes=(kept.shape[0], 1), offset=0)
        def test_fails(symshape_trace):
            kept = x[x > 2][::2]
            assert_layout(kept, strides=(1,))
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*stride?0? is 2, not 1", "E*test_it.py:9  slice*"])


def test_assert_no_syncs(run):
    result = run("""
        def test_passes():
            with assert_no_syncs():
                x[x > 2].mean()
        def test_fails():
            with assert_no_syncs():
                len(x[x > 2])
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*test_it.py:10  len()*", "E*len(x?x > 2?)", "E*shape?0?*"])


def test_assert_compiles_once(run):
    result = run("""
        def test_passes():
            assert_compiles_once(lambda x: x[x > 2].mean(), batches)
        def step(x):
            return x[: int((x > 2).sum())].sum()
        def test_fails():
            assert_compiles_once(step, batches)
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*test_it.py:8  int(tensor)*"])


def test_assert_matches_eager(run):
    result = run("""
        def test_passes():
            assert_matches_eager(lambda x: x[x > 2], x)
        def test_fails():
            assert_matches_eager(lambda x: x + isinstance(x[x > 2].shape[0], int), x)
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*result 0: Tensor-likes are not close*"])


def test_immediate_checks_suit_pytest_raises(run):
    run("""
        @pytest.mark.symshape(padding="bound", checks="immediate")
        def test_one_line():
            with pytest.raises(RuntimeError):
                x[x > 9].max()
    """).assert_outcomes(passed=1)


def test_the_report_follows_pytest_fail_and_unittest_failures(run):
    result = run("""
        import unittest
        @pytest.mark.symshape
        def test_fail():
            pytest.fail(str(len(x[x > 2])))
        @pytest.mark.symshape
        class Case(unittest.TestCase):
            def test_equal(self):
                self.assertEqual(len(x[x > 2]), 0)
    """)
    result.assert_outcomes(failed=2)
    assert result.stdout.str().count("len() needs the value of u0") == 2


def test_marker_takes_auto(run):
    run("""
        @pytest.mark.symshape(auto=True)
        def test_varies(symshape_trace):
            assert [x[:n].to('cpu').sum().item() for n in (2, 3, 4, 5)] == [1, 3, 6, 10]
            assert [symbol.op for symbol in symshape_trace.symbols] == ["auto"]
    """).assert_outcomes(passed=1)
