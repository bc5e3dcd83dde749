"""Tensors that share memory, or may."""

import pytest
import torch

import symshape
from symshape import track
from tests.support import assert_matches_eager, xla_counts

pytestmark = pytest.mark.core


@pytest.fixture
def x(device):
    return torch.arange(16.0).to(device)


def test_a_write_whose_result_depends_on_its_order_raises(x):
    with track():
        kept = x[x > 2]
        for write in (
            lambda: kept.as_strided((2, 2), (1, 1)).add_(1),
            lambda: kept[1:].add_(kept[:-1]),
        ):
            with pytest.raises(RuntimeError, match="single memory location"):
                write()
                kept.tolist()


@pytest.mark.xla
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[4:12].view(2, 4).t(),
        lambda x: x.as_strided((2, 3, 2), (1, 4, 2), 3),
        lambda x: x.view(4, 4)[1].expand(3, 4),
        lambda x: x[2::2],
    ],
)
def test_a_dense_view_does_not_gather(view):
    import torch_xla

    x = torch.arange(16.0).to("xla")
    with track():
        result = symshape.materialize(view(x) * 2)
    hlo = torch_xla._XLAC._get_xla_tensors_hlo([result])
    assert "multiply" in hlo and "gather" not in hlo
    assert torch.equal(result.cpu(), view(torch.arange(16.0)) * 2)


def test_a_parameter_can_live_in_a_flat_buffer(x):
    parameter = torch.nn.Parameter(x.new_zeros(2, 2))
    with track():
        parameter.data = x[4:8].view(2, 2)
        x.add_(1)
        parameter.square().sum().backward()
        torch.optim.SGD([parameter], lr=0.5).step()
    assert isinstance(parameter, torch.nn.Parameter) and parameter.storage_offset() == 4
    assert x.tolist()[3:9] == [4, 0, 0, 0, 0, 9]


REBINDINGS = {
    "a copy": lambda grad, flat: setattr(grad, "data", grad * 2),
    "its transpose": lambda grad, flat: setattr(grad, "data", grad.data.t()),
    "a flat buffer": lambda grad, flat: setattr(grad, "data", flat[4:8].view(2, 2)),
    "a selection": lambda grad, flat: setattr(grad, "data", flat[flat > 2][:4].view(2, 2)),
    "t_": lambda grad, flat: grad.t_(),
    "set_": lambda grad, flat: grad.set_(flat[4:8].view(2, 2)),
    "out": lambda grad, flat: torch.mul(flat[flat > 2][:4].view(2, 2), 3, out=grad),
}


@pytest.mark.parametrize("rebind", REBINDINGS.values(), ids=REBINDINGS)
def test_a_gradient_with_other_memory_is_still_its_leafs(rebind, device):
    def train(device, wrap):
        leaf = torch.arange(4.0).view(2, 2).to(device).requires_grad_()
        flat, optimizer = torch.arange(16.0).to(device), torch.optim.SGD([leaf], lr=0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            leaf.square().sum().backward()
            rebind(leaf.grad, flat)
            flat.add_(0.125)
            optimizer.step()

        for _ in range(4):
            step()
        return leaf.detach().cpu(), leaf.grad.cpu()

    found = train(device, lambda step: symshape.capture(step, strict=False))
    torch.testing.assert_close(found, train("cpu", lambda step: step))


def test_a_parameter_keeps_its_hooks_with_other_memory(x):
    parameter, seen = torch.nn.Parameter(x.new_zeros(2, 2)), []
    handle = parameter.register_hook(lambda grad: grad * 10)
    parameter.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.sum().item()))
    with track():
        parameter.data = x[x > 2][:4].view(2, 2)
        parameter.sum().backward()
        handle.remove()
        parameter.sum().backward()
    assert seen == [40, 44]


@pytest.mark.parametrize("rebound", [0, 1], ids=["the leaf", "what was saved"])
def test_a_graph_from_before_a_rebinding_raises(x, rebound):
    operands = torch.nn.Parameter(x.new_zeros(4)), x.new_ones(4)
    with pytest.raises(RuntimeError, match=r"was rebound|modified by an inplace"), track():
        loss = torch.mul(*operands).sum()
        operands[rebound].data = x[x > 2][:4]
        loss.backward()


def test_gradients_through_views_from_before_the_block(device):
    def gradient(where, block):
        weight = torch.arange(12.0).view(3, 4).to(where).requires_grad_()
        base = weight * 1
        early = base[1:].t()
        with block:
            early[0].mul_(3)
            loss = early.as_strided((3,), (2,)).square().sum() + early.reshape(-1)[2]
        loss.backward()
        return weight.grad.cpu()

    assert torch.equal(gradient(device, track()), gradient("cpu", torch.enable_grad()))


def test_aliases_stay_in_step_after_the_block(x):
    with track():
        evens, head = x[::2], x[: (x < 3).sum()]
    x.add_(100)
    evens[1] = -1
    head[0] *= 2
    assert evens.tolist()[:3] == [200, -1, 104]
    assert x.tolist()[:3] == head.tolist() == [200, 101, -1]


@pytest.mark.parametrize("width", [2, 4])
def test_a_copy_that_is_a_view_at_one_size_only(setting, width):
    def program(x, n):
        flat = x[:, :n].reshape(-1)
        flat.neg_()
        x[0] += 100
        return flat + 0

    assert_matches_eager(program, torch.arange(12.0).view(3, 4), torch.tensor(width), **setting)


@pytest.mark.xla
def test_a_static_model_compiles_once_executes_once_and_adds_no_gather():
    import torch_xla

    model = torch.nn.Sequential(
        *(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    ).to("xla")
    for step in range(3):
        x = torch.randn(2, 5, 8).to("xla")
        model.zero_grad()
        with xla_counts() as counts:
            with track():
                loss = model(x).transpose(0, 1)[1:].square().mean()
            loss.backward()
            assert type(loss) is torch.Tensor
            grads = [parameter.grad for parameter in model.parameters()]
            assert {type(grad) for grad in grads} == {torch.Tensor}
            assert "gather" not in torch_xla._XLAC._get_xla_tensors_hlo(grads)
        assert counts.executions == 1 and (step == 0 or counts.compiles == 0)
