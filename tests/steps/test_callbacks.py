"""A hook may do anything with what autograd hands it, on any step."""

import contextlib
import pickle

import pytest
import torch

import symshape

GRADIENT_HOOKS = {
    "reads": lambda grad, is_late: grad * grad.sum().item(),
    "starts to read": lambda grad, is_late: grad * grad.tolist()[0][0] if is_late else None,
    "starts to scale": lambda grad, is_late: grad * 2 if is_late else None,
    "starts to write": lambda grad, is_late: grad.mul_(2) if is_late else None,
}
PACKINGS = {
    "pickle": (lambda x: pickle.dumps(x.detach()), lambda data, device: pickle.loads(data)),
    "numpy": (
        lambda x: x.detach().cpu().numpy().copy(),
        lambda array, device: torch.from_numpy(array).to(device),
    ),
}


def _assert_steps_match(step, device):
    def gradients(device, block):
        weight = torch.linspace(-1, 1, 12).reshape(4, 3).to(device).requires_grad_()
        for at in range(6):
            x = (torch.arange(28.0).reshape(7, 4).sin() + at / 9).to(device)
            with block():
                step(x[x[:, 0] > 0], weight, at == 4)
            yield weight.grad.cpu()
            weight.grad = None

    wanted = list(gradients("cpu", contextlib.nullcontext))
    found = list(gradients(device, lambda: symshape.track(padding="bound")))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("name", GRADIENT_HOOKS)
def test_a_hook_on_a_dynamic_gradient(name, is_leaf, device):
    def step(rows, weight, is_late):
        rows = rows.requires_grad_(is_leaf)
        y = rows @ weight
        (rows if is_leaf else y).register_hook(lambda grad: GRADIENT_HOOKS[name](grad, is_late))
        y.square().sum().backward()
        if is_leaf:
            weight.grad += rows.grad.sum()

    _assert_steps_match(step, device)


@pytest.mark.parametrize("name", PACKINGS)
def test_saved_tensors_can_be_taken_out_of_torch(name, device):
    pack, unpack = PACKINGS[name]

    def step(rows, weight, is_late):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: unpack(x, weight.device)):
            (rows @ weight).tanh().square().sum().backward()

    _assert_steps_match(step, device)
