"""Blocks: in turn, nested, on threads and interrupted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import symshape
from symshape import expr, track
from symshape._compat import core

X = torch.tensor([[1.0, -2], [-4, 5], [7, 8]])
ROWS = X[[0, 2]]


def test_a_tensor_from_an_earlier_block_gets_new_names(device):
    x = X.to(device).requires_grad_(False)
    with track(padding="bound"):
        old = x[x[:, 0] > 0]
        inner = old[old[:, 1] > 0]
    with track(padding="bucket"):
        new = x[x[:, 1] > 6]
        assert str(expr(new.shape[0])) == "u0" != str(expr(old.shape[0]))
        assert symshape.prove(inner.shape[0] <= old.shape[0])
        joined = torch.cat([old[1:], new, inner])
        old.neg_()
    assert joined.tolist() == [[7, 8]] * 3 and old.tolist() == (-ROWS).tolist()


def test_blocks_nest(device):
    x = X.to(device)
    with track() as outer:
        rows = x[x[:, 0] > 0]
        with track(strict=True) as inner:
            column = rows[rows[:, 1] > 0][:, 0]
        assert len(column) == 1
    assert (len(outer.symbols), len(outer.syncs), len(inner.symbols), len(inner.syncs)) == (
        2,
        1,
        1,
        0,
    )


def test_four_threads(device):
    with track():
        shared = X.to(device)[X[:, 0].to(device) > 0]

    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        for _ in range(8):
            data = torch.randn(16, 2, generator=generator).requires_grad_()
            x = data.detach().to(device).requires_grad_()
            with track(padding="bound"):
                loss = (x[x[:, 0] > 0] @ shared.t()).max()
            loss.backward()
            (data[data[:, 0] > 0] @ ROWS.t()).max().backward()
            torch.testing.assert_close(x.grad.cpu(), data.grad)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [None] * 4


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interruption_in_an_op_leaves_torch_as_it_was(device, error, monkeypatch):
    def interrupt(*args):
        raise error

    x = X.to(device)
    keys = str(torch._C._dispatch_tls_local_exclude_set())
    with monkeypatch.context() as patch, pytest.raises(error), track():
        patch.setattr(symshape.tensors.selection.Selection, "places", interrupt)
        x[x > 0]
    assert not core.dispatch_modes() and not torch._C._len_torch_function_stack()
    assert str(torch._C._dispatch_tls_local_exclude_set()) == keys
    with track():
        assert x[x > 0].sum().item() == 21


def test_a_device_that_compiles_and_has_no_backend_is_refused():
    with pytest.raises(symshape.SymShapeError, match="no backend for 'hpu'"), symshape.track():
        torch.ones(2, device="hpu")
