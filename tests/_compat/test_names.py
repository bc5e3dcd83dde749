"""Names that a version of torch lacks."""

import subprocess
import sys

import pytest
import torch

import symshape
from symshape._compat import names


def run(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_private_name_that_has_moved_is_one_clear_error_where_it_is_used(monkeypatch):
    monkeypatch.setattr(names, "missing", set())
    moved = names.private("torch._C", "_moved")
    with pytest.raises(symshape.SymShapeError, match=r"torch\._C\._moved"):
        moved.attribute(1)


def test_the_oldest_torch_has_every_name():
    """Or a misspelt one would pass for one that has gone. A later torch may lack a few."""
    missing = run("import symshape.api, symshape._compat.names as n; print(*n.missing)").split()
    assert len(missing) <= (0 if torch.__version__ < "2.10" else 5), missing


def test_a_missing_name_costs_only_its_rule():
    output = run("""
import torch, torch._ops, torch._dynamo
look_up = torch._ops._OpNamespace.__getattr__
gone = {"logaddexp2", "searchsorted", "_safe_softmax"}
def without(self, name):
    if name in gone:
        raise AttributeError(name)
    return look_up(self, name)
torch._ops._OpNamespace.__getattr__ = without
for name in gone:
    vars(torch.ops.aten).pop(name, None)
del torch.linalg.vander, torch._C._swap_tensor_impl

import symshape
x = torch.arange(24.0).view(6, 4).cos()
def attend(h):
    return torch.nn.functional.scaled_dot_product_attention(h, h, h)
with symshape.track(padding="bound") as trace:
    h = x[x[:, 0] > 0]
    total = h.sum()
    print(len(trace.syncs))
    gone.clear()  # torch itself needs them, to call a mode
    attended = attend(h)
torch.testing.assert_close(attended.cpu(), attend(x[x[:, 0] > 0]))
""")
    assert output == "0\n"


@pytest.mark.xla
def test_a_block_leaves_torch_as_it_was():
    output = run("""
import torch, torch_xla
from torch.optim import optimizer
def state():
    ops = sorted(name for name in torch._C._dispatch_get_all_op_names() if "aten::" in name)
    return [torch._C._dispatch_dump(op) for op in ops], len(optimizer._global_optimizer_pre_hooks)
x = torch.ones(3).to("xla")
import torch._dynamo
before = state()
import symshape
with symshape.track():
    x[x > 0].std()
print(state() == before)
""")
    assert output == "True\n"


@pytest.mark.xla
def test_a_torch_xla_that_lacks_a_function_that_is_stood_in_for_is_refused():
    output = run("""
import torch, torch_xla, symshape
backward = torch.autograd.backward
del torch_xla._XLAC._xla_all_gather
try:
    with symshape.track():
        pass
except symshape.SymShapeError as error:
    print(error, torch.autograd.backward is backward)
""")
    assert "_XLAC._xla_all_gather" in output and output.endswith("True\n")
