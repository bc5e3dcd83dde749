"""Storage objects, and copies of modules whose parameters are dynamic."""

import contextlib
import gc
import weakref

import pytest
import torch

import symshape
from tests.cases import faults


@pytest.mark.parametrize("name", ["storage_kept_for_later", "copy_of_a_pruned_module"])
def test_cases(name, device):
    with symshape.track(padding="bound"):
        result = faults.CASES[name](lambda x: x.to(device))
    torch.testing.assert_close(result, faults.CASES[name](lambda x: x), check_device=False)


def test_any_number_of_storages_outlast_their_tensors_and_writes(x):
    def program(x):
        tensors = [x[x[:, 0] > 0] * 2 for _ in range(10)] + [x + 1]
        memories = [tensor.untyped_storage() for tensor in tensors]
        for at, tensor in enumerate(tensors):
            tensor[1:] += at
            assert tensor[1:].untyped_storage() is memories[at]
        del tensors, tensor
        return [x.new_empty(0).set_(memory) for memory in memories]

    with symshape.track(padding="bound"):
        result = program(x)
    torch.testing.assert_close(result, program(x.cpu()), check_device=False)


def test_a_storage_serves_in_a_later_block(x):
    with symshape.track(padding="bound"):
        memory = x[x[:, 0] > 0].untyped_storage()
    with symshape.track(padding="bound"):
        alias = x.new_empty(0).set_(memory)
    torch.testing.assert_close(alias.cpu(), x.cpu()[-4:].flatten())


def test_memory_is_let_go_with_its_storage_object(x):
    gc.disable()
    try:
        with symshape.track(padding="bound"):
            h = x[x[:, 0] > 0] * 2
            memory = h.untyped_storage()  # which on the CPU is the memory itself
            ours = weakref.ref(memory if x.is_cpu else h._storage)
            del h
            assert ours() is not None
            del memory
            assert ours() is None
    finally:
        gc.enable()


CHANGES = {
    "t_ of the view": lambda base, view: view.t_(),
    "t_ of the base": lambda base, view: base.t_(),
    "data of the view": lambda base, view: setattr(view, "data", base[:2, 1:]),
    "data of the base": lambda base, view: setattr(base, "data", base.data.t()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_view_keeps_its_elements_through_a_change_before_the_block(change, device):
    def program(device, block):
        base = torch.arange(9.0).view(3, 3).to(device).clone()
        change(base, view := base[1:, :2])
        later = base[1:]
        with block():
            view[0].mul_(2)
            return [x.cpu() for x in (view + 1, view[1], later[0], base)]

    wanted = program("cpu", contextlib.nullcontext)
    torch.testing.assert_close(program(device, symshape.track), wanted)


def _transposed_result(w, x):
    earlier = (y := w * x)[0]
    assert y.t_() is y
    y[1].mul_(2)
    (y.as_strided((3,), (2,)).square().sum() + earlier.sum()).backward()
    return y.detach(), y.stride(), earlier.detach()


def _transposed_weight(w, x):
    with torch.no_grad():
        w.transpose_(0, 1)
    (w @ x).sum().backward()
    return w.stride(), w.detach().as_strided((3,), (2,))


def _transposed_twice(w, x):
    y = (w * x).t_().t_()
    y[0, 1] = 0
    y.t_().unsqueeze_(0)[0, 0].mul_(3)
    (y * x).sum().backward()
    return y.detach()


def _transposed_view(w, x):
    row, y = (base := w * x)[0], base[:]
    y.t_()[0, 1] = 0
    torch.ops.aten.t_(base)
    row[2] = 0
    (base * x).sum().backward()
    return base.detach()


def _reshaped_weight(w, x):
    weight = torch.nn.Parameter(x[:2].clone())
    weight.sum().backward()
    with torch.no_grad():
        weight.t_().t_()
    (weight.sum() + w.sum()).backward()
    return weight.grad


_TRANSPOSING = [_transposed_result, _transposed_weight, _transposed_twice, _transposed_view]


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("step", [*_TRANSPOSING, _reshaped_weight])
def test_a_transpose_in_place_of_what_requires_grad_has_eagers_strides(step, device):
    def run(device):
        x = torch.arange(9.0).view(3, 3).to(device)
        w = torch.nn.Parameter(x + 1)
        return [step(w, x) for _ in range(3)], w.grad

    with symshape.track(padding="bound"):
        found = run(device)
    torch.testing.assert_close(symshape.materialize(found), run("cpu"), check_device=False)


def test_a_transpose_in_place_spoils_what_autograd_saved(device):
    w = torch.ones(2, 2, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace operation"), symshape.track():
        w.exp().t_().sum().backward()


@pytest.mark.xla
def test_a_transpose_in_place_that_would_lose_a_retained_gradient_is_refused():
    with symshape.track(), pytest.raises(symshape.SymShapeError, match="after retain_grad"):
        (y := torch.ones(2, 2, device="xla", requires_grad=True) * 2).retain_grad()
        y.t_()


@pytest.mark.parametrize("rebound", [lambda base: base[1].t(), lambda base: base[0]])
def test_a_view_whose_data_is_rebound_between_blocks(rebound, device):
    view = (base := torch.arange(18.0).view(2, 3, 3).to(device) * 1)[1]
    with symshape.track():
        view + 1
    view.data = rebound(base)
    with symshape.track():
        found = view + 1
    assert torch.equal(found.cpu(), rebound(base.cpu()) + 1)
