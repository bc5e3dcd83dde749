"""``make_fx`` and ``torch.func.linearize`` in a block. Each graph is run on other values."""

import functools

import pytest
import torch
from torch.func import functionalize, grad, linearize
from torch.fx.experimental.proxy_tensor import make_fx

import symshape
from tests.programs.transforms import COMPOSITES, PLACES, W, X, rows, total

pytestmark = pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")


def linearized(f, at):
    result, push = linearize(f, at)
    return result, push(at.cos()), push(at.sin())


def traced(f, at):
    return make_fx(f)(at)(at.cos())


def backward(f):
    def run(at):
        at = at.detach().requires_grad_()
        return torch.autograd.grad(total(f)(at), at)

    return run


def writes(h):
    h = h * len(h.tolist())
    h[1:].mul_(2)
    largest, where = h.max(1)
    return h.split(1, 1)[1] * largest + h.shape[0] * where


TRACERS = {
    "linearize": linearized,
    "make_fx": traced,
    "a backward": lambda f, at: traced(backward(f), at),
    "grad": lambda f, at: traced(grad(total(f)), at),
    "functionalize": lambda f, at: traced(functionalize(f), at),
}
FUNCTIONS = {"var": COMPOSITES["var"], "reshaping": COMPOSITES["reshaping"], "dynamic": torch.tanh}


def check(program):
    with symshape.track(padding="bound"):
        result = program(X.clone(), W.clone())
    torch.testing.assert_close(result, program(X.clone(), W.clone()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_wherever_the_selection_is_made(tracer, name):
    for place in PLACES.values():
        check(functools.partial(place, TRACERS[tracer], FUNCTIONS[name]))


def test_writes_and_reads():
    check(lambda x, w: traced(writes, rows(x)))


def test_a_size_is_first_read_in_the_trace():
    def program(x, w):
        count = rows(x).shape[0]
        return traced(lambda w: w * int(count), w)

    check(program)


def test_a_graph_selects_anew():
    check(lambda x, w: traced(lambda h: h[h > 0.5], rows(x)))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda h: h * h.flatten()[0].item(), "reads the value"),
        (lambda h: torch.add(h, 1, out=torch.empty(0)), "changes in place"),
    ],
)
def test_what_a_graph_cannot_hold_raises(f, message):
    with pytest.raises(symshape.SymShapeError, match=message), symshape.track(padding="bound"):
        traced(f, rows(X))


@pytest.mark.xla
def test_on_xla_it_says_what_to_use():
    w = W.to("xla")
    with pytest.raises(symshape.SymShapeError, match="jvp"), symshape.track():
        linearize(torch.sin, w)
