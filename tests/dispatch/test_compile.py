"""``torch.compile``d helpers, called in a block."""

import subprocess
import sys

import pytest
import torch

import symshape


def helper(h, w):
    return (h[h[:, 1] > 3] * w).sum(0) / h.size(0)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_helper_matches_eager_with_no_sync(backend, fullgraph, x):
    compiled = torch.compile(helper, backend=backend, fullgraph=fullgraph)
    w, on_host = torch.ones(4, device=x.device, requires_grad=True), x.cpu()
    with symshape.track(padding="bound", strict=True):
        result = compiled(x[x[:, 0] > 0], w)
        result.sum().backward()
    expected = helper(on_host[on_host[:, 0] > 0], torch.ones(4))
    torch.testing.assert_close((result.cpu(), w.grad.cpu()), (expected, expected))


def test_a_module_is_compiled_outside_blocks_as_before():
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return module.forward

    layer, x = torch.nn.Linear(2, 2), torch.tensor([[1.0, 2], [-1, 3], [4, 5]])
    compiled = torch.compile(layer, backend=backend)
    for count in (0, 1):
        with symshape.track(padding="bound", strict=True):
            result = compiled(x[x[:, 0] > 0]).sum(0)
        torch.testing.assert_close(result, layer(x[::2]).sum(0))
        assert len(graphs) == count
        torch.testing.assert_close(compiled(x), layer(x))
        assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_tracked_tensor_after_its_block(backend):
    x = torch.tensor([[1.0, 2], [-1, 3], [4, 5]])
    with symshape.track(padding="bound"):
        h = x[x[:, 0] > 0]
    result = torch.compile(lambda h: h.sin().sum(0) / h.size(0), backend=backend)(h)
    torch.testing.assert_close(result, x[::2].sin().mean(0))


def test_a_block_inside_a_compiled_function():
    def step(x):
        with symshape.track(padding="bound", strict=True):
            mean = x[x[:, 0] > 0].mean(0)
        return mean + 1

    x = torch.tensor([[1.0, 2], [-1, 3], [4, 5]])
    torch.testing.assert_close(torch.compile(step, backend="eager")(x), x[::2].mean(0) + 1)


FIRST_USE = """
import torch, symshape
x = torch.tensor([1.0, -1, 4])
with symshape.track(padding="bound", strict=True):
    mean = torch.compile(lambda h: h.sum() / h.size(0), backend="aot_eager")(x[x > 0])
assert mean == 2.5
"""


def test_a_block_that_is_the_first_to_import_dynamo():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)
