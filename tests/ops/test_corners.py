"""Where eager's answer is an accident of its kernels: ties, empty inputs and broadcasts."""

import math

import pytest
import torch
import torch.nn.functional as F

import symshape
from symshape.testing import assert_matches_eager

ORDERS = {
    "sort": lambda x: x.sort(0).indices,
    "argsort": lambda x: x.argsort(0, descending=True),
    "topk": lambda x: x.topk(3, 0).indices,
    "topk of half": lambda x: x.topk(x.shape[0] // 2, 0, largest=False, sorted=False).indices,
    "kthvalue": lambda x: x.kthvalue(x.shape[0] // 2, 0).indices,
}


@pytest.mark.parametrize("padding", ["auto", "bound"])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_equal_entries_come_in_eagers_order_on_the_cpu(order, padding):
    generator = torch.Generator().manual_seed(0)
    for _ in range(4):
        x = torch.randint(3, (300, 2), generator=generator).float()
        with symshape.track(padding=padding, strict=True):
            found = order(x[x[:, 1] > 0])
        assert torch.equal(symshape.materialize(found), order(x[x[:, 1] > 0]))


@pytest.mark.parametrize("least", [1, 9])
def test_a_weighted_bincount_has_eagers_dtype(least, device):
    def count(x):
        return x[x >= least].long().clamp(0, 3).bincount(x[x >= least], minlength=4)

    x = torch.arange(4.0)
    with symshape.track(padding="bound") as trace:
        found = count(x.to(device))
    torch.testing.assert_close(found.cpu(), count(x))
    assert [record.cause for record in trace.syncs] == ["the dtype of a weighted bincount"]


def _backward(y):
    y.sum().backward()


# How many rows, of what shape, each refuses.
REFUSED = {
    "instance_norm": (0, (2, 3), lambda x: F.instance_norm(x, weight=x.new_ones(2))),
    "native_batch_norm": (0, (2,), lambda x: torch.native_batch_norm(x, *[None] * 4, True, 0, 1)),
    "pixel_shuffle": (0, (4, 1, 1), lambda x: _backward(F.pixel_shuffle(x, 2))),
    "area": (1, (), lambda x: _backward(F.adaptive_avg_pool1d(x[None], x.shape[0] // 2))),
    "soft_margin_loss": (1, (), lambda x: F.soft_margin_loss(x, x.new_ones(3))),
    "householder": (1, (2, 2), lambda x: torch.linalg.householder_product(x, x.new_ones(3, 2))),
}


@pytest.mark.parametrize(("rows", "shape", "function"), REFUSED.values(), ids=REFUSED)
def test_what_eager_refuses_for_so_few_rows_raises(rows, shape, function):
    x = torch.randn(3, *shape, requires_grad=True)
    with symshape.track(padding="bound", strict=True):
        function(x[torch.arange(3) < 3])
    with pytest.raises((RuntimeError, IndexError)):
        function(x[:rows])
    with pytest.raises(symshape.CheckError), symshape.track(padding="bound"):
        function(x[torch.arange(3) < rows])


def test_isclose_broadcasts_one_row_if_eager_does():
    def compare(x):
        return x[x > 1].isclose(x, equal_nan=True)

    assert_matches_eager(compare, torch.arange(3.0), device="cpu", padding="bound")


def test_a_padded_fourier_transform_refuses_an_infinity_among_its_entries_alone():
    x = torch.tensor([1, math.inf, 2, 3])
    with symshape.track(padding="bound"):
        found = torch.fft.fft(x[x < 9])
    torch.testing.assert_close(symshape.materialize(found), torch.fft.fft(x[x < 9]))
    with pytest.raises(symshape.CheckError, match="infinity"), symshape.track(padding="bound"):
        torch.fft.fft(x[x > 1])


def test_nothing_has_no_variance_even_with_a_negative_correction(device):
    assert_matches_eager(lambda x: x[x > 9].var(correction=-1), torch.ones(3), device=device)


def test_no_target_is_among_no_classes():
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="out of bounds"), symshape.track():
        torch.nn.functional.cross_entropy(x[:, x[0] > 9], torch.zeros(2, dtype=torch.int64))


def test_attention_over_no_features_is_empty(device):
    def attend(x):
        empty = x[:, x[0] > 9][None]
        return torch.nn.functional.scaled_dot_product_attention(empty, empty, empty)

    assert_matches_eager(attend, torch.ones(2, 3), device=device)


@pytest.mark.parametrize("return_complex", [True, False])
@pytest.mark.filterwarnings("ignore:stft with return_complex")
def test_a_composite_goes_on_after_it_transposes_a_tensor_of_its_own(device, return_complex):
    def spectra(x):
        return torch.stft(x, 4, window=torch.ones(4).to(x.device), return_complex=return_complex)

    assert_matches_eager(spectra, torch.randn(9, dtype=torch.cfloat), device=device)


def test_a_composite_goes_on_after_it_resizes_a_tensor_of_its_own():
    def factors(x):
        outs = torch.empty(0), torch.empty(0, dtype=torch.int32)
        return tuple(torch.linalg.lu_factor(x[x[:, 0, 0] > 0], out=outs))

    assert_matches_eager(factors, torch.eye(2).repeat(3, 1, 1), device="cpu", padding="bound")
    with pytest.raises(RuntimeError, match="is zero"), symshape.track(padding="bound"):
        factors(torch.ones(3, 2, 2))


def test_a_selection_is_a_pattern_for_the_hosts_tensors_too(device):
    x = torch.arange(4.0).to(device)
    with symshape.track():
        rows = x[x > 0]
        made = torch.ones_like(rows, device="cpu"), x.new_full(rows.shape, 2.0, device="cpu")
        assert [(y.device.type, y.tolist()) for y in made] == [("cpu", [n] * 3) for n in (1, 2)]


def test_a_size_scales_a_product_of_integers(device):
    def product(x):
        return x.addbmm(x[None], x[None], alpha=x[x > 0].shape[0])

    assert_matches_eager(product, torch.arange(4).view(2, 2), device=device)


OUTS = {
    "mean": lambda x: torch.mean(x.long(), 0, out=torch.empty(0)),
    "norm": lambda x: torch.linalg.vector_norm(x, out=torch.empty(0).double()),
    "softmax": lambda x: torch.softmax(x, 0, out=torch.empty(0).double()),
    "cummax": lambda x: torch.cummax(x, 0, out=(torch.empty(0).double(), torch.empty(0).long())),
}


@pytest.mark.parametrize("function", OUTS.values(), ids=OUTS)
def test_an_out_of_a_dtype_that_eager_refuses_raises(function):
    x = torch.arange(4.0)
    with pytest.raises(RuntimeError):
        function(x[x > 1])
    with pytest.raises(RuntimeError), symshape.track():
        function(x[x > 1])
