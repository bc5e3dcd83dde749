"""The ``symshape_trace`` fixture and the ``symshape`` marker. Only using one imports torch."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager

import pytest

import symshape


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


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A block that ends with the test's body, so a deferred check fails it and not its teardown."""
    __tracebackhide__ = True
    has_fixture = "symshape_trace" in getattr(item, "fixturenames", ())
    if not has_fixture and not item.get_closest_marker("symshape"):
        return (yield)
    block = _block(item)
    try:
        with block as trace:
            return (yield)
    except Exception:
        item.add_report_section("call", "symshape", str(symshape.explain(trace)))
        raise
