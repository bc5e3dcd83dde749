"""Comparing with CUDA eager, which is the oracle for what only a GPU does."""

import pytest
import torch

import symshape


def tracked(padding):
    def wrap(function):
        def run(*args):
            with symshape.track(padding=padding):
                return function(*args)

        return run

    return wrap


WAYS = {
    "exact": tracked("exact"),
    "bound": tracked("bound"),
    "capture": symshape.capture,
    "capture in buckets": lambda function: symshape.capture(function, padding="bucket"),
}
in_each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def batches(*shape):
    """Tensors of 12 rows, each with a mask that keeps another number of them."""
    generator = torch.Generator().manual_seed(0)
    for count in (7, 5, 12, 6):
        mask = torch.randperm(12, generator=generator) < count
        yield torch.randn(12, *shape, generator=generator).cuda(), mask.cuda()


def assert_same(found, wanted, tolerance=1e-4):
    """The same dtypes and sizes, and values within a share of each tensor's largest."""
    for at, (got, expected) in enumerate(zip(symshape.materialize(found), wanted, strict=True)):
        slack = tolerance * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(
            got, expected, rtol=0, atol=slack, msg=lambda text, at=at: f"tensor {at}: {text}"
        )
