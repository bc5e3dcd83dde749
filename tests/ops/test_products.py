"""Products of stacks of matrices, and the graphs that attention and its heads make."""

import collections
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import symshape
from tests.ops.support import Case, check, table


def batch_first(x):
    return x.transpose(0, 1).contiguous()


def twice(x, weight):
    hidden = F.linear(batch_first(x), weight).tanh() / 2
    total = (hidden @ hidden.mT @ hidden).sin().sum()
    return torch.autograd.grad(total, weight, create_graph=True)[0]


def written_after_use(x, weight):
    stack = (x * 2).transpose(0, 1)
    result = F.linear(stack, weight)
    stack.zero_()
    return result


CASES = {
    "linear": Case(lambda x, w, b: F.linear(batch_first(x), w, b), (2, 3), (4, 3), (4,)),
    "dynamic weights": Case(lambda w, x: (F.linear(x, w, w[:, 0]), x @ w.T), (3,), (2, 2, 3)),
    "stacks": Case(lambda x: (y := batch_first(x)) @ y.mT @ y, (2, 3)),
    "broadcast stacks": Case(lambda x, y: batch_first(x)[:, None] @ y, (2, 3), (4, 3, 2)),
    "a second derivative": Case(twice, (2, 3), (2, 3)),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


def test_a_factor_that_eager_copies_may_be_written_to(setting):
    case = Case(written_after_use, (2, 3), (4, 3))
    case.selections = case.selections[:1]
    check(case, setting)


def test_another_mode_sees_torch_s_own_products(device):
    def count(x, weight):
        with FlopCounterMode(display=False) as counter:
            F.linear(x, weight)
        return counter.get_total_flops()

    inputs = torch.randn(2, 5, 3), torch.randn(4, 3)
    with symshape.track():
        found = count(*(x.to(device) for x in inputs))
    assert found == count(*inputs) > 0


@pytest.mark.parametrize(
    "around",
    [
        lambda device: FlopCounterMode(display=False),
        lambda device: torch.autocast(device, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_backward_may_run_under_what_the_forward_did_not(device, around, is_checkpointed):
    def gradient(x, weight, device):
        def layer(x):
            return F.linear(x[x[:, 0] > 0], weight).sin()

        x, weight = x.to(device), weight.to(device).requires_grad_()
        loss = (checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)).sum()
        with around(device):
            return torch.autograd.grad(loss, weight)[0]

    x, weight = (
        torch.tensor([[1.3, 2.1], [-3.0, 4.0], [0.7, -1.9]]),
        torch.tensor([[0.3, 2], [1, 4]]),
    )
    with symshape.track(padding="bound"):
        found = gradient(x, weight.clone(), device)
    margin = 1e-2 if device == "xla" else 1e-6  # XLA may keep more digits than bfloat16 has
    torch.testing.assert_close(found.cpu(), gradient(x, weight, "cpu"), rtol=margin, atol=margin)


def test_a_static_backward_may_follow_the_block(device):
    x, weight = torch.randn(2, 5, 3), torch.randn(4, 3, requires_grad=True)
    moved = weight.detach().to(device).requires_grad_()
    with symshape.track():
        loss = F.linear(x.to(device), moved).square().sum()
    loss.backward()
    F.linear(x, weight).square().sum().backward()
    torch.testing.assert_close(moved.grad.cpu(), weight.grad)


def ops_in_the_graph(function):
    import torch_xla

    weight = torch.randn(8, 8).to("xla").requires_grad_()
    with symshape.track():
        x = symshape.dynamic(torch.randn(2, 5, 8), dim=1, min=2, max=16, device="xla")
        (grad,) = torch.autograd.grad(function(x, weight), weight)
        text = torch_xla._XLAC._get_xla_tensors_text([grad])
    assert "f64" not in text
    return collections.Counter(re.findall(r" \w+::(\w+)\(", text))


@pytest.mark.xla
def test_attention_over_a_dynamic_length_gathers_nothing():
    def attention(x, weight):
        heads = F.linear(x, weight).unflatten(2, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), weight)[:, 1:].sum()

    ops = ops_in_the_graph(attention)
    assert ops["matmul"] and not ops.keys() & {"index", "index_select", "gather"}


@pytest.mark.xla
def test_consumers_share_one_mask_and_one_gather():
    def consumers(count):
        def total(x, weight):
            rows = x.view(-1, 8)
            return sum(F.linear(x, weight).sum() + (rows * weight[0]).sum() for _ in range(count))

        return ops_in_the_graph(total)

    one, three = consumers(1), consumers(3)
    assert one["index_select"] == three["index_select"] == 1
    assert three["masked_fill"] < 3 * one["masked_fill"]
