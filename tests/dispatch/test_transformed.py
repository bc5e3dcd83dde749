"""``torch.func``, forward-mode AD and vectorized Jacobians in a block."""

import functools
import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jacrev, vmap

import symshape
from tests.programs.transforms import (
    COMPOSITES,
    PLACES,
    PROGRAMS,
    TRANSFORMS,
    W,
    X,
    closed_over,
    passed_in,
    rows,
)


def check(program, device, strict=False):
    inputs = X.to(device, copy=True), W.to(device, copy=True)
    with symshape.track(padding="bound", strict=strict):
        result = program(*inputs)
    close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4, check_device=False)
    close(result, program(X.clone(), W.clone()))


def centred(h):
    return h.tanh() * h.mean(0)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_wherever_the_selection_is_made(name, device):
    # XLA compiles for each read, and for each row of a Jacobian.
    looped = name.startswith("vectorized")
    places = PLACES.values() if device == "cpu" else [closed_over if looped else passed_in]
    for place in places:
        check(functools.partial(place, TRANSFORMS[name], centred), device)


@pytest.mark.parametrize("name", ["grad", "vjp", "vmap", "vmap of grad", "is_grads_batched"])
def test_with_no_sync(name, device):
    check(functools.partial(closed_over, TRANSFORMS[name], centred), device, strict=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    check(PROGRAMS[name], device)


@pytest.mark.parametrize("name", COMPOSITES)
def test_functions_that_we_replace(name, device):
    on_cpu = ("forward_ad", "vjp", "jvp", "vmap of grad", "hessian") if device == "cpu" else ()
    for transform in ("grad", *on_cpu):
        check(functools.partial(closed_over, TRANSFORMS[transform], COMPOSITES[name]), device)


def test_vmap_still_refuses_to_read_a_batch():
    with symshape.track(padding="bound"), pytest.raises(RuntimeError, match="vmap"):
        vmap(lambda row: row * row[0].item())(rows(X))


def test_a_write_is_not_repeated():
    def f(w):
        h = rows(X) * w
        h[1:].mul_(w)
        return h.sum()

    check(lambda x, w: grad(f)(w), "cpu")


ALIASES = {
    "contiguous": lambda y: y.contiguous(),
    "reshape": lambda y: y.reshape(-1),
    "reshape_as": lambda y: y.reshape_as(y.sum(0).repeat(2)),
    "flatten": lambda y: y.flatten(),
    "ravel": lambda y: y.ravel(),
}


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("columns", [2, 3])
def test_a_write_reaches_a_slice_only_if_it_is_whole(transform, alias, columns):
    def program(x, w):
        count = (w > (0.8 if columns == 2 else 0)).nonzero().shape[0]

        def f(w):
            y = (x[:2] * w)[:, :count]
            ALIASES[alias](y).neg_()
            return y.exp().sum()

        return TRANSFORMS[transform](f, w)

    check(program, "cpu")


FUNCTIONALIZED = {
    "numel": lambda h: h * h.numel(),
    "a copying reshape": lambda h: h.t().reshape(-1),
    "a batched product": lambda h: h.expand(2, -1, -1) @ h.t(),
    "a write": lambda h: h[1:].mul_(2).sum() + h,
    "a conjugate": lambda h: torch.complex(h, h).conj().imag * 2,
}


@pytest.mark.parametrize("name", FUNCTIONALIZED)
def test_functionalize(name):
    """On the CPU alone: torch cannot functionalize an XLA tensor."""

    def transform(f, at):
        return functionalize(f)(at), grad(functionalize(lambda at: f(at).sum()))(at)

    for place in PLACES.values():
        check(functools.partial(place, transform, FUNCTIONALIZED[name]), "cpu")


def test_a_dual_tensor_prints_with_its_tangent(device):
    with symshape.track(padding="bound"), forward_ad.dual_level():
        x = torch.tensor([1.0, -1.0, 2.0], device=device)
        text = str(forward_ad.make_dual(x, x * 2)[x > 0])
    assert re.fullmatch(r"tensor\(\[1\., 2\.\].*, tangent=tensor\(\[2\., 4\.\].*\)\)", text)


def test_a_batched_backward_through_a_write_says_what_to_do():
    def program(x, w, prepare=lambda h: h):
        def f(w):
            h = prepare(rows(x)) * w
            h[:, 0] *= w[1]
            return h.sum(0)

        return jacrev(f)(w)

    with pytest.raises(symshape.SymShapeError, match=r"x\.reshape"):
        check(program, "cpu")
    check(functools.partial(program, prepare=lambda h: h.reshape([int(n) for n in h.shape])), "cpu")


def test_strict_raises_where_autograd_would_ask_for_plain_strides():
    transform = TRANSFORMS["backward through grad"]
    with pytest.raises(symshape.SyncError):
        check(functools.partial(closed_over, transform, lambda h: h * h.trace()), "cpu", True)
    w = W.clone().requires_grad_()
    with pytest.raises(symshape.SyncError), symshape.track(padding="bound", strict=True):
        torch.func.jvp(lambda w: w[w > 0].sum(), (w,), (W,))


@pytest.mark.parametrize(
    ("transform", "device"),
    [(grad, "cpu"), (jacrev, "cpu"), pytest.param(grad, "xla", marks=pytest.mark.xla)],
)
def test_a_transform_of_a_tensor_from_an_earlier_block(transform, device):
    x = torch.arange(6.0)
    with symshape.track(padding="bound"):
        kept = x.to(device)[x.to(device) > 1]
    function = transform(lambda v: (v[:, None] @ v[None]).sin().mean())
    found = symshape.materialize(function(kept))
    torch.testing.assert_close(found, function(x[x > 1]), check_device=False)
