"""What changes about a leaf, an op or a number once a step is on the tape."""

import contextlib

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

import symshape
from tests.support import assert_matches_eager

STEPS, LATE = 6, 4
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def taken(*leaves):
    grads = [leaf.grad if leaf.grad is None else leaf.grad.tolist() for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return grads


@program
def thawed_before_the_backward(block, w, v):
    for at in range(STEPS):
        v.requires_grad_(False)
        with block():
            loss = (w * v).sum()
        v.requires_grad_(at >= LATE)
        loss.backward()
        yield taken(w, v)


@program
def frozen_for_one_backward_of_two(block, w, v):
    for at in range(STEPS):
        with block():
            loss = (w * v).sum()
        v.requires_grad_(at != LATE)
        loss.backward(retain_graph=True)
        v.requires_grad_(True)
        loss.backward()
        yield taken(w, v)


@program
def hook_on_a_leafs_node(block, w, v):
    for at in range(STEPS):
        if at == LATE:
            node = get_gradient_edge(w).node
            node.register_prehook(lambda grads: (grads[0] * 3,))
        with block():
            (w * v).sum().backward()
        yield taken(w, v)


@program
def hook_on_several_leaves(block, w, v):
    seen = []
    for at in range(STEPS):
        if at == LATE:
            register_multi_grad_hook((w, v), lambda grads: seen.append(sum(grads).tolist()))
        with block():
            (w * v).sum().backward()
        yield taken(w, v), seen.copy()


@program
def op_with_a_kernel_above_autograd(block, w, v):
    library = torch.library.Library("changes", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * at, "CompositeImplicitAutograd")
    try:
        for at in range(STEPS):  # noqa: B007
            with block():
                torch.ops.changes.scale(w * v).sum().backward()
            yield taken(w, v)
    finally:
        library._destroy()


@program
def gradients_in_one_memory(block, w, v):
    for _ in range(STEPS):
        with block():
            first, second = torch.autograd.grad(((w + v) * w.new_ones(3, 2)).sum(), (w, v))
            first.mul_(2)
        yield first.tolist(), second.tolist()


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_eagers(name, device):
    def run(block, where):
        leaves = (torch.tensor([n, 2.0], device=where, requires_grad=True) for n in (1.0, 3.0))
        return list(PROGRAMS[name](block, *leaves))

    wanted = run(contextlib.nullcontext, "cpu")
    assert run(lambda: symshape.track(padding="bound"), device) == wanted


def test_a_scale_that_overflows_raises_as_in_eager():
    x = torch.ones(2, dtype=torch.float16)

    def step(alpha):
        with symshape.track(padding="bound"):
            return x.add(x / 8, alpha=alpha)

    assert [step(8.0 * at)[0].item() for at in range(STEPS)] == list(range(1, STEPS + 1))
    with pytest.raises(RuntimeError, match="overflow"):
        step(70_000.0)


def test_several_results_tell_of_a_weight_that_changed_before_their_backward(device):
    w = torch.ones(2, device=device, requires_grad=True)
    with symshape.track(padding="bound"):
        hidden = w * 2
        loss = (hidden * w).sum()
    w.data = w.data.clamp(max=0.5)
    with pytest.raises(symshape.SymShapeError, match="Run the backward first"):
        loss.backward()


def returned(a, b):
    return torch.autograd.grad((a + b).square().sum(), (a, b))


def transposed(a, b):
    return torch.autograd.grad((a + b).T.contiguous().square().sum(), (a, b))


def hooked(a, b):
    kept, results = [], (a * 2, b * 3)
    for result in results:
        result.register_hook(kept.append)
    torch.add(*results).square().sum().backward()
    return kept


def accumulated(a, b):
    (a + b).square().sum().backward()
    return a.grad, b.grad


@pytest.mark.parametrize("gradients", [returned, transposed, hooked, accumulated])
@pytest.mark.parametrize("other", [[1.0, 2, -1], [-1.0, 2, -1]], ids=["equal", "stretched"])
def test_gradients_of_two_selections_share_memory_when_eagers_do(device, gradients, other):
    def run(*both):
        first, second = gradients(*(x[x > 0, None].repeat(1, 2).requires_grad_() for x in both))
        first.mul_(2)
        return first.flatten(), second.flatten()

    x = torch.tensor([1.0, -1, 3])
    assert_matches_eager(run, x, torch.tensor(other), device=device, padding="bound")
