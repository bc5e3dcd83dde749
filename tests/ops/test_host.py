"""What people do with tensors besides computing."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch

from symshape import materialize, track

X = torch.tensor([[1.0, -2], [-4, 5], [7, 8]])
ROWS = X[[0, 2]]


@pytest.fixture(params=["inside", "after"])
def rows(request, setting):
    x = X.to(setting["device"])
    with track(padding=setting["padding"]):
        selected = x[x[:, 0] > 0]
        if request.param == "inside":
            yield selected
    if request.param == "after":
        yield selected


def test_printing_shows_the_symbol_and_no_padding(rows):
    assert repr(rows).startswith(repr(ROWS)[:-1]) and "shape=(u0, 2)" in repr(rows)
    assert f"{rows}" == str(rows) and f"{rows.sum():.1f}" == "14.0"


def test_iteration_and_export(rows):
    assert [row.tolist() for row in rows] == rows.tolist() == rows.numpy().tolist() == ROWS.tolist()
    assert 7 in rows and -4 not in rows
    assert rows.cpu().shape == (2, 2)


def test_copies_are_plain_and_true_sized(rows):
    for copied in (copy.deepcopy(rows.t()).t(), pickle.loads(pickle.dumps(rows))):
        assert materialize(copied).cpu().tolist() == ROWS.tolist()
    assert b"symshape" not in pickle.dumps(rows.shape)
    assert (
        pickle.loads(pickle.dumps(rows.shape)) == materialize(copy.deepcopy(rows.shape)) == (2, 2)
    )


def test_what_is_saved_loads_without_symshape(tmp_path):
    weight = X.clone().requires_grad_()
    with track(padding="bound"):
        rows = weight[X[:, 0] > 0]
        torch.save({"rows": rows, "loss": rows.sum()}, tmp_path / "saved.pt")
    script = (
        "import sys, torch; saved = torch.load(sys.argv[1], weights_only=True);"
        "print(set(map(type, saved.values())), saved['rows'].tolist(), 'symshape' in sys.modules)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "saved.pt"], capture_output=True, text=True
    )
    assert run.stdout.strip() == f"{{<class 'torch.Tensor'>}} {ROWS.tolist()} False", run.stderr


def test_saving_from_any_device(rows):
    file = io.BytesIO()
    torch.save(rows, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is torch.Tensor and loaded.tolist() == ROWS.tolist()
