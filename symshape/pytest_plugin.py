"""The ``symshape_trace`` fixture and the ``symshape`` marker. Only using one imports torch."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

import pytest

import symshape

_TRACE = pytest.StashKey["symshape.Trace"]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "symshape(**options): run the test under symshape.track(**options)"
    )


def _block(item: pytest.Item) -> AbstractContextManager[symshape.Trace]:
    marker = item.get_closest_marker("symshape")
    return symshape.track(*marker.args, **marker.kwargs) if marker else symshape.track()


@pytest.fixture
def symshape_trace(request: pytest.FixtureRequest) -> Iterator[symshape.Trace]:
    """Tracks the test, with the options of its ``symshape`` marker, and is its ``Trace``."""
    with _block(request.node) as trace:
        yield trace


@pytest.hookimpl(hookwrapper=True, trylast=True)  # pluggy 1.0 has no other kind of wrapper
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    """A block that ends with the test's body, so a deferred check fails it and not its teardown."""
    has_fixture = "symshape_trace" in getattr(item, "fixturenames", ())
    if not has_fixture and not item.get_closest_marker("symshape"):
        yield
        return
    run = item.runtest

    def run_tracked() -> None:
        __tracebackhide__ = True
        with _block(item) as item.stash[_TRACE]:
            run()

    item.runtest = run_tracked  # type: ignore[method-assign]
    try:
        yield
    finally:
        del item.runtest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """However a test fails: unittest's failures and ``pytest.fail`` are no ``Exception`` here."""
    report = (yield).get_result()
    if report.when == "call" and _TRACE in item.stash:
        trace = item.stash[_TRACE]
        del item.stash[_TRACE]
        if report.failed:
            report.sections.append(("Captured symshape call", str(symshape.explain(trace))))
