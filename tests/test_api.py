"""The public functions and their options."""

import pytest
import torch

from symshape import materialize, track

pytestmark = pytest.mark.core

X = torch.tensor([[1.0, -2, 3], [-4, 5, 6], [7, 8, -9], [-1, -1, 0]])


@pytest.fixture
def x(device):
    return X.to(device, copy=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"padding": "wide"}, ValueError),
        ({"strict": "yes"}, TypeError),
        ({"max_buffer_bytes": 0}, ValueError),
    ],
)
def test_a_wrong_option_raises_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        track(**options)


@pytest.mark.parametrize("way", ["inside", "after", "function"])
def test_gradients_are_plain_wherever_backward_runs(x, way):
    def loss_of(weight):
        out = torch.zeros_like(weight)
        out += weight[weight[:, 0] > 0].t().sin().sum()  # plain, and written to in place
        return (out * weight.t().t()).sum()

    weight, reference = x.requires_grad_(), X.clone().requires_grad_()
    with track():
        loss = loss_of(weight)
        if way == "inside":
            loss.backward()
    if way != "inside":
        (torch.Tensor.backward if way == "after" else torch.autograd.backward)(loss)
    loss_of(reference).backward()
    assert type(weight.grad) is torch.Tensor
    torch.testing.assert_close(weight.grad.cpu(), reference.grad)


def test_materialize_gives_plain_tensors_that_keep_their_gradient(x):
    x.requires_grad_()
    with track():
        rows = x[x[:, 0] > 0]
        tree = {"rows": rows + rows.mean(), "shape": rows.shape}
    plain = materialize(tree)
    assert type(plain["rows"]) is torch.Tensor and plain["rows"].device == x.device
    assert plain["shape"] == torch.Size([2, 3])
    plain["rows"].sum().backward()
    assert x.grad[:, 0].tolist() == [2, 0, 2, 0]


def test_track_is_a_decorator(x):
    @track(strict=True)
    def count(x):
        return x[x > 0].shape[0]

    assert [materialize(count(x - shift)) for shift in (0, 6)] == [6, 2]
