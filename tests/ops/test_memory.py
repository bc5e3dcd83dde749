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
