"""Assertions for tests of code that runs under ``track``."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument, Func
from symshape.api import materialize, track
from symshape.backends.traits import backend_of
from symshape.dispatch.reentry import resumed
from symshape.errors import SymShapeError, SyncError
from symshape.report import explain, text
from symshape.report.page import Page, Section
from symshape.report.traces import sync_section
from symshape.report.transcript import Line, Transcript, first_difference
from symshape.runtime.context import active, here, untracked
from symshape.runtime.log.trace import Trace
from symshape.runtime.scope import Scope
from symshape.runtime.sizes import to_term
from symshape.symbolic import terms
from symshape.symbolic.functions import FloorDiv, Remainder
from symshape.tensors.tensor import layout_of

__all__ = ["assert_compiles_once", "assert_layout", "assert_matches_eager", "assert_no_syncs"]

# What ops raise. Any other error, such as a NameError, is a slip in the test itself.
_OP_ERRORS = (RuntimeError, LookupError, ValueError, ArithmeticError)


def assert_matches_eager(
    fn: Func,
    *inputs: Argument,
    device: str | torch.device = "cpu",
    padding: str = "auto",
    scalars: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Assert that ``fn(*inputs)``, tracked on ``device``, does what it does in CPU eager.

    Compares the results' values, dtypes, sizes, strides and offsets, what ``fn`` wrote to its
    inputs, and the gradients of the inputs that require them. ``inputs`` are left unchanged.
    If eager raises, tracking must too: the same kind of error, or one of symshape's.
    """
    __tracebackhide__ = True
    if torch.device(device).type == "xla":
        importlib.import_module("torch_xla")
    torch.empty(0, device=device)  # autograd serves only the devices that were up at its first use
    block = track(padding=padding, scalars=scalars)
    try:
        expected = _observe(fn, inputs, "cpu", contextlib.nullcontext())
    except _OP_ERRORS as error:
        return _assert_raises_like(error, lambda: _observe(fn, inputs, device, block))
    actual = _observe(fn, inputs, device, block)
    for name, wanted in expected.items():
        if name not in actual:
            raise AssertionError(
                f"{name} is missing: eager has {list(expected)}, tracking {list(actual)}"
            )
        _compare(name, actual[name], wanted, rtol, atol)
    if extra := actual.keys() - expected.keys():
        raise AssertionError(f"eager has no {sorted(extra)}")


def _assert_raises_like(eager: Exception, run: Callable[[], Any]) -> None:
    __tracebackhide__ = True
    try:
        run()
    except (type(eager), SymShapeError):
        return
    except Exception as error:
        raise AssertionError(f"eager raises {eager!r}, but tracking raises {error!r}") from error
    raise AssertionError(f"eager raises {eager!r}, but tracking raises nothing") from eager


def _compare(name: str, actual: Any, wanted: Any, rtol: float | None, atol: float | None) -> None:
    if isinstance(wanted, Tensor | float | complex):
        torch.testing.assert_close(
            actual, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{name}: {text}"
        )
    elif actual != wanted:
        raise AssertionError(f"{name} is {actual}, but in eager {wanted}")


def _copy_to(value: Any, device: str | torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)


def _observe(fn: Func, inputs: Any, device: Any, block: Any) -> dict[str, Any]:
    """Everything that the contract covers, by name, on the host."""
    given = [x for x in core.tree_leaves(inputs) if isinstance(x, Tensor)]
    early = {id(x): _copy_to(x, device) for x in given if x.is_contiguous()}
    with block:
        # Moving a tensor to XLA keeps its strides only inside a block.
        copies = {id(x): early[id(x)] if id(x) in early else _copy_to(x, device) for x in given}
        results = core.tree_leaves(fn(*core.tree_map(lambda x: copies.get(id(x), x), inputs)))
        layouts = [_layout(result) for result in results if isinstance(result, Tensor)]
        leaves = [x for x in copies.values() if x.requires_grad]
        scores = [_score(r) for r in results if isinstance(r, Tensor) and r.requires_grad]
        grads = torch.autograd.grad(scores, leaves, allow_unused=True) if leaves and scores else ()
    seen: dict[str, Any] = {}
    for kind, values in (("result", results), ("input", copies.values()), ("gradient", grads)):
        for number, value in enumerate(values):
            seen[f"{kind} {number}"] = (
                value.detach().cpu() if isinstance(value, Tensor) else materialize(value)
            )
    for number, (sizes, strides, offset) in enumerate(materialize(layouts)):
        free = [0 in sizes or size == 1 for size in sizes]
        seen[f"strides of tensor {number}"] = [None if f else s for f, s in zip(free, strides)]
        seen[f"offset of tensor {number}"] = offset
    return seen


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return list(tensor.shape), list(tensor.stride()), tensor.storage_offset()


def _score(result: Tensor) -> Tensor:
    """A scalar whose gradient differs from entry to entry."""
    return result.sin().sum().real


def assert_layout(
    tensor: Tensor,
    *,
    sizes: Sequence[Argument] | None = None,
    strides: Sequence[Argument] | None = None,
    offset: Any = None,
) -> None:
    """Assert that the parts of the layout that are given are provably so, reading nothing.

    Entries are ints, ``SymInt``s or sympy expressions, whose symbols are matched by name.
    """
    __tracebackhide__ = True
    if not isinstance(tensor, Tensor):
        raise TypeError(f"assert_layout() takes a tensor, not {type(tensor).__name__}")
    if sizes is None and strides is None and offset is None:
        raise TypeError("assert_layout() needs sizes=, strides= or offset=")
    with resumed(tensor) as context, core.no_functions():
        layout, scope = layout_of(tensor), context.scope
        faults = [
            *_faults_in("size", layout.sizes, sizes, scope),
            *_faults_in("stride", layout.strides, strides, scope),
            *(() if offset is None else _fault("offset", layout.offset, offset, scope)),
        ]
    if faults:
        raise AssertionError("\n".join([*faults, "", str(explain(tensor))]))


def _faults_in(
    kind: str, actual: Sequence[Argument], expected: Sequence[Argument] | None, scope: Scope
) -> Iterator[str]:
    if expected is None:
        return
    if len(actual) != len(expected):
        yield f"{kind}s are {list(actual)}, not {list(expected)}"
        return
    for dim, (have, want) in enumerate(zip(actual, expected)):
        yield from _fault(f"{kind}[{dim}]", have, want, scope)


def _fault(name: str, actual: Any, expected: Any, scope: Scope) -> Iterator[str]:
    if isinstance(expected, sympy.Expr):
        expected = _as_term(expected)
    elif isinstance(expected, int | torch.SymInt):
        expected = to_term(expected)
    else:
        raise TypeError(f"{name} must be an int, a SymInt or a sympy expression, not {expected!r}")
    equal = scope.prove(terms.eq(actual, expected))
    if not equal:
        yield f"{name} is {actual}, {'which need not be' if equal is None else 'not'} {expected}"


def _as_term(expr: sympy.Expr) -> Any:
    """``expr`` in our symbols, and with our functions for what sympy makes of ``//`` and ``%``."""
    expr = expr.xreplace({free: terms.symbol(free.name).expr for free in expr.free_symbols})
    expr = expr.replace(sympy.floor, lambda ratio: FloorDiv(*ratio.as_numer_denom()))
    return terms.term(expr.replace(sympy.Mod, Remainder))


def _open_options() -> dict[str, Any]:
    """The options of the block that is open, which a block inside it would not inherit."""
    context = active()
    names = inspect.signature(track).parameters if context and context.in_block else ()
    return {name: getattr(context and context.options, name) for name in names}


@contextlib.contextmanager
def assert_no_syncs() -> Iterator[Trace]:
    """Track the body, and fail at its end with each line that synced.

    Inside another block it keeps that block's options.
    """
    __tracebackhide__ = True
    try:
        with track(**_open_options()) as trace:
            yield trace
    except SyncError as error:
        raise AssertionError(f"expected no syncs, but {error}") from error
    if trace.syncs:
        raise _failure("expected no syncs", sync_section(trace.syncs))


def _failure(title: str, *sections: Section) -> AssertionError:
    return AssertionError(text.render(Page(title, sections)))


def assert_compiles_once(
    fn: Func, batches: Iterable[Any], *, warmup: int = 1, **options: Any
) -> None:
    """Assert that ``fn(*batch)``, tracked with ``options``, compiles only in the first batch.

    Each later batch must run the same ops on the same padded shapes as the one before. On XLA its
    own count of compilations must also stand still, which alone would miss a graph that an earlier
    test left in its cache. Without XLA, the batch must not sync. For an optimizer that makes its
    state in the first step, let two batches compile with ``warmup=2``.
    """
    __tracebackhide__ = True
    batches = [batch if isinstance(batch, tuple | list) else (batch,) for batch in batches]
    if not 0 < warmup < len(batches):
        raise ValueError(
            f"warmup={warmup} must be positive and leave some of {len(batches)} batches"
        )
    options = _open_options() | options
    if options.get("padding", "auto") == "auto":
        options["padding"] = "bound"
    on_xla = any(
        isinstance(x, Tensor) and backend_of(x.device).compiles_per_shape
        for x in core.tree_leaves(batches)
    )
    before: list[Line] = []
    for number, batch in enumerate(batches):
        trace, lines, compiles = _run_batch(fn, batch, options, on_xla)
        on_xla = compiles is not None
        if number >= warmup:
            changes = Section("First difference", list(first_difference(before, lines)))
            evidence = changes, sync_section(trace.syncs)
            if compiles:
                raise _failure(f"XLA compiled again for batch {number}", *evidence)
            if changes or (trace.syncs and not on_xla):
                raise _failure(f"XLA could compile again for batch {number}", *evidence)
        before = lines


class _Batch(NamedTuple):
    trace: Trace
    lines: list[Line]
    compiles: int | None  # None if nothing ran on XLA


def _run_batch(fn: Func, batch: Any, options: Any, on_xla: bool) -> _Batch:
    start = _compiles_so_far() if on_xla else 0
    with track(**options) as trace, Transcript(here()) as transcript:
        result = fn(*batch)
    on_xla = on_xla or any(line.is_lazy for line in transcript.lines)
    compiles = _compiles_so_far() - start if on_xla else None
    del result  # only now: XLA computes nothing for a tensor that is gone
    lines = [line for line in transcript.lines if line.is_lazy or not on_xla]
    return _Batch(trace, lines, compiles)


def _compiles_so_far() -> int:
    """XLA's count, once all pending work has run."""
    import torch_xla
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.debug import metrics

    if context := active():
        context.scope.drop_computed()
    with untracked():
        torch_xla.sync()
        wait_device_ops()
    return (metrics.metric_data("CompileTime") or [0])[0]
