"""``dynamic``, and natively dynamic XLA tensors."""

import collections
import dataclasses
import gc
import os
import types
import weakref

import pytest
import torch

import symshape
from symshape import dynamic, expr, track
from tests.support import xla_counts

NATIVE = "nonzero" in os.environ.get("XLA_EXPERIMENTAL", "")


def test_a_tree_shares_one_symbol_that_the_host_knows(device):
    batch = collections.UserDict(
        ids=torch.ones(2, 5), pair=(torch.ones(3, 5, 2), "text"), labels=torch.ones(2)
    )
    with track(strict=True):
        moved = dynamic(batch, dim=1, max=8, device=device)
        n = moved["ids"].shape[1]
        assert expr(moved["pair"][0].shape[1]) == expr(n) and symshape.bounds(n) == (0, 8)
        assert (int(n), bool(n > 4), len(moved["ids"].t())) == (5, True, 5)
    assert type(moved) is collections.UserDict and moved["pair"][1] == "text"
    assert moved["labels"].device.type == device and batch["ids"].shape == (2, 5)


def test_gradients_reach_the_host_tensor(setting):
    x = torch.randn(3, 2, requires_grad=True)
    with track(padding=setting["padding"]):
        loss = dynamic(x, dim=0, max=8, device=setting["device"]).square().mean()
    loss.backward()
    torch.testing.assert_close(x.grad, x.detach() / 3)


@pytest.mark.parametrize(
    ("tree", "numbers"),
    [
        ((torch.ones(3), torch.ones(4)), r"\[3, 4\]"),
        (torch.ones(9), "9.*max=8"),
        ([1, 2], "no tensor"),
    ],
)
def test_bad_inputs_are_refused_with_the_numbers(tree, numbers):
    with track(), pytest.raises(symshape.SymShapeError, match=numbers):
        dynamic(tree, dim=0, max=8)


def test_it_needs_a_block():
    with pytest.raises(symshape.SymShapeError, match="inside a block"):
        dynamic(torch.ones(3), dim=0, max=8)


@pytest.mark.xla
@pytest.mark.core
@pytest.mark.parametrize(
    "devices", [("xla", "xla"), (None, "xla"), ("xla", None), (None, None)], ids=str
)
def test_batch_and_length_compile_once(devices):
    for step, shape in enumerate([(3, 5), (1, 1), (4, 16), (2, 9)]):
        x = torch.randn(shape)
        with xla_counts() as counts, track(strict=True):
            rows = dynamic(x, dim=0, max=4, device=devices[0])
            both = dynamic(rows, dim=1, max=16, device=devices[1]).to("xla")
            score = both.softmax(1).flatten().cumsum(0).mean() * both.shape[1]
        assert step == 0 or (counts.compiles, counts.transfers) == (0, 0)
        torch.testing.assert_close(score.cpu(), x.softmax(1).flatten().cumsum(0).mean() * shape[1])


@pytest.mark.xla
def test_buckets_compile_once_for_each_power_of_two():
    compiles = []
    for length in (5, 7, 8, 9, 16, 6):
        with xla_counts() as counts, track(padding="bucket"):
            total = dynamic(torch.ones(length, 19), dim=0, max=32, device="xla").sum()
        assert total.item() == 19 * length
        compiles.append(counts.compiles)
    assert compiles == [1, 0, 0, 1, 0, 0]


@pytest.mark.xla
@pytest.mark.core
def test_a_selection_from_before_the_block():
    """Under XLA_EXPERIMENTAL it is natively dynamic, and gives the same answers."""
    data = torch.tensor([1.0, -2, 3, -4, 5, 6])
    x = data.to("xla")
    kept, places = x[x > 0], (x > 0).nonzero()
    assert isinstance(kept.shape[0], torch.SymInt) == NATIVE
    assert symshape.layout(kept).sizes[0].is_Symbol == NATIVE
    with track(strict=True):
        results = kept[1:], kept.cumsum(0), kept.sum() / kept.shape[0], x[places[:, 0]]
        kept[0] = 9
    assert [r.tolist() for r in (*results, kept)] == [
        [3, 5, 6],
        [1, 4, 9, 15],
        3.75,
        [1, 3, 5, 6],
        [9, 3, 5, 6],
    ]


@pytest.mark.xla
@pytest.mark.core
def test_a_selection_that_was_already_computed():
    import torch_xla

    x = torch.tensor([1.0, -2, 3]).to("xla")
    kept = x[x > 0]
    torch_xla.sync()
    with track():
        assert kept.cumsum(0).tolist() == [1, 4]


@pytest.mark.xla
@pytest.mark.core
def test_to_native_needs_the_setting():
    x = torch.tensor([[1.0, 2], [-2, 0], [3, 4]]).to("xla")
    with track():
        rows = x[x[:, 0] > 0]
    if NATIVE:
        native = symshape.to_native(rows)
        assert type(native) is torch.Tensor and str(native.shape) == "torch.Size([<=3, 2])"
        assert native.sum().item() == 10 and native.cpu().tolist() == [[1, 2], [3, 4]]
    else:
        with pytest.raises(symshape.SymShapeError, match="XLA_EXPERIMENTAL"):
            symshape.to_native(rows)


def test_a_lower_bound_is_a_fact_and_is_checked():
    with symshape.track(padding="bound"):
        x = symshape.dynamic(torch.ones(2, 3), dim=1, min=1, max=8)
        assert symshape.bounds(x.shape[1]) == (1, 8)
        assert symshape.prove(x[:, -1:].shape[1] == 1)
        with pytest.raises(ValueError, match="below min=4"):
            symshape.dynamic(torch.ones(2, 3), dim=1, min=4, max=8)


def test_dataclasses_and_objects_are_copied_with_their_tensors(device):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        ids: torch.Tensor
        extra: object
        name: object

    holder, name = types.SimpleNamespace(masks=[torch.ones(2, 3)]), types.SimpleNamespace(text="a")
    holder.itself = holder
    given = Batch(torch.zeros(2, 3), holder, name)
    with symshape.track(padding="bound"):
        batch = symshape.dynamic(given, dim=1, max=8, device=device)
    assert symshape.layout(batch.ids) == symshape.layout(batch.extra.masks[0])
    assert symshape.layout(batch.ids).sizes[1].is_Symbol and batch.name is name
    assert type(given.ids) is type(holder.masks[0]) is torch.Tensor


@pytest.mark.xla
@pytest.mark.parametrize("is_there", [False, True], ids=["from the host", "on the device"])
def test_no_length_compiles_again_not_even_one_row(is_there):
    layers = torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 3)
    model, compiles = torch.nn.Sequential(*layers).to("xla"), []
    for n in (5, 8, 3, 1):
        batch = torch.randn(n, 2, 4), torch.randint(3, (n,))
        batch = [x.to("xla") for x in batch] if is_there else batch
        model.zero_grad()
        with xla_counts() as counts, symshape.track():
            x, labels = symshape.dynamic(batch, dim=0, max=8, device="xla")
            scores = model(x.transpose(0, 1).contiguous()).mean(0) * x[:, 0, :1]
            torch.nn.functional.cross_entropy(scores, labels).backward()
        compiles.append(counts.compiles)
    assert compiles[1:] == [0, 0, 0]


def test_a_mapping_s_tensors_go_with_it_and_wait_for_no_collection():
    gc.disable()
    try:
        with track():
            batch = dynamic(collections.UserDict(ids=torch.ones(2, 5)), dim=1, max=8)
        ids = weakref.ref(batch["ids"])
        del batch
        assert ids() is None
    finally:
        gc.enable()
