"""Assertions for tests of code that runs under ``track``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symshape._compat import core
from symshape.api import materialize, track


def assert_matches_eager(
    fn: Callable[..., Any],
    *inputs: Any,
    device: str | torch.device = "cpu",
    padding: str = "auto",
    scalars: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Assert that ``fn(*inputs)``, tracked on ``device``, does what it does in CPU eager.

    Compares the results' values, dtypes, sizes, strides and offsets, what ``fn`` wrote to its
    inputs, and the gradients of the inputs that require them. ``inputs`` are left unchanged.
    """
    torch.empty(0, device=device)  # autograd serves only the devices that were up at its first use
    expected = _observe(fn, inputs, "cpu", contextlib.nullcontext())
    actual = _observe(fn, inputs, device, track(padding=padding, scalars=scalars))
    for name, wanted in expected.items():
        if name not in actual:
            raise AssertionError(
                f"{name} is missing: eager has {list(expected)}, tracking {list(actual)}"
            )
        _compare(name, actual[name], wanted, rtol, atol)
    if extra := actual.keys() - expected.keys():
        raise AssertionError(f"eager has no {sorted(extra)}")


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


def _observe(fn: Callable[..., Any], inputs: Any, device: Any, block: Any) -> dict[str, Any]:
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
