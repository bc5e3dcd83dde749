"""Copies keep strides and offsets, and share memory with each other as their originals do."""

import copy
import io
import pickle

import pytest
import torch

import symshape
from tests.support import assert_matches_eager, xla_counts

pytestmark = pytest.mark.core
X = torch.arange(24.0).reshape(6, 4) * torch.tensor([1.0, -1, 1, 1, -1, 1])[:, None] + 1

MEMORIES = {
    "plain": lambda x: x * 2,
    "selection": lambda x: x[x[:, 0] > 0],
    "transposed selection": lambda x: x[x[:, 0] > 0].t() * 2,
    "one column": lambda x: x[x[:, 0] > 0][:, :1] * 2,
}
ALIASES = {
    "itself and a column": lambda y: [y, y[:, 0]],
    "a view first": lambda y: [y[1:].t(), y],
    "views alone": lambda y: [y[1:], y[::2]],
    "detached": lambda y: [y.detach(), y, y.detach()],
    "around writes": lambda y: [y[1:], y.add_(1), y.detach(), y[:2].mul_(2), y.t(), y.data],
    "expanded": lambda y: [y, y[1:2].expand(3, -1)],
    "a length from the data": lambda y: [y[: y[y[:, 0] > 3].shape[0]], y],
}


def _saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _written(copier, memory, aliases):
    def program(x):
        copies = copier(originals := ALIASES[aliases](MEMORIES[memory](x)))
        copies[0].add_(100)
        originals[0].neg_()
        return originals, copies

    return program


@pytest.mark.parametrize("aliases", ALIASES)
@pytest.mark.parametrize("memory", MEMORIES)
def test_deep_copies_share_what_their_originals_share(memory, aliases, setting):
    assert_matches_eager(_written(copy.deepcopy, memory, aliases), X, **setting)


@pytest.mark.parametrize("aliases", ALIASES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("copier", [_saved, lambda value: pickle.loads(pickle.dumps(value))])
def test_what_is_saved_on_the_cpu_is_what_eager_saves(copier, memory, aliases):
    assert_matches_eager(_written(copier, memory, aliases), X, padding="bound")


def test_a_copy_of_a_view_has_the_memory_around_it(setting):
    def program(x):
        return copy.deepcopy(x[x[:, 0] > 0][1:, 2]).as_strided((5,), (1,), 0)

    assert_matches_eager(program, X, **setting)


def test_copies_after_the_block_share_memory(x):
    with symshape.track(padding="bound"):
        rows = x[x[:, 0] > 0]
    whole, column = copy.deepcopy([rows, rows[:, 1]])
    column.zero_()
    assert type(whole) is torch.Tensor and whole.shape == (4, 4)
    assert whole[:, 1].tolist() == [0] * 4 and rows[:, 1].tolist() == [4, 8, 12, 16]


def test_views_of_another_dtype_and_conjugates(setting):
    def program(x):
        rows = x[x[:, 0] > 0]
        floats, bits = copy.deepcopy([rows, rows.view(torch.int32)])
        floats.neg_()
        return bits, copy.deepcopy(torch.complex(rows, rows).conj())

    assert_matches_eager(program, X, **setting)


def test_the_copy_of_a_leaf_has_its_gradient_and_that_of_a_parameter_has_none(setting):
    def program(x):
        leaf, weight = x[x[:, 0] > 0].requires_grad_(), torch.nn.Parameter(x[x[:, 0] > 0])
        (leaf * weight).sum().backward()
        leaf, weight, grad = copy.deepcopy([leaf, weight, leaf.grad])
        (leaf + weight).sum().backward()
        return leaf.grad, weight.grad, grad

    assert_matches_eager(program, X, **setting)


def test_the_copy_of_a_parameter_keeps_its_order(setting):
    def program(x):
        return copy.deepcopy(torch.nn.Parameter(x[x[:, 0] > 0].t())).detach()

    assert_matches_eager(program, X, **setting)


def test_a_tensor_that_was_copied_in_inference_mode_can_be_written_to(setting):
    def program(x):
        rows = x[x[:, 0] > 0]
        with torch.inference_mode():
            copied = copy.deepcopy(rows)
        return rows.add_(1), copied

    assert_matches_eager(program, X, **setting)


def test_copies_in_followed_steps(device):
    def step(x):
        rows = x[x[:, 0] > 0] * 2
        whole, column = copy.deepcopy([rows, rows[:, 1]])
        column.add_(rows.add_(1).sum())
        return whole + rows

    for shift in range(6):
        x = (X - 4 * shift).to(device)
        with symshape.track(auto=True, padding="bucket"):
            result = step(x)
        assert result.tolist() == step(X - 4 * shift).tolist()


@pytest.mark.xla
def test_detached_views_from_before_the_block_keep_their_own_order():
    x = X[:4].to("xla")
    tensors = [x, x.t().detach(), x[1].detach()]
    with symshape.track():
        copies = copy.deepcopy(tensors)
    assert [each.tolist() for each in copies] == [X[:4].tolist(), X[:4].T.tolist(), X[1].tolist()]


@pytest.mark.xla
def test_a_copy_of_static_tensors_reads_nothing():
    x = X.to("xla")
    with xla_counts() as counts, symshape.track(strict=True):
        whole, row = copy.deepcopy([x, x[1]])
        row.zero_()
    assert counts.transfers == 0 and whole[1].tolist() == [0] * 4 and x.tolist() == X.tolist()
