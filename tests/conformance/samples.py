"""The samples of torch's ``op_db``, with their rows hidden among rows of garbage."""

import math
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

OPS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}

_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.bool)
_UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")


def is_deterministic(name):
    """op_db seeds the generator around each op that draws from it."""
    code = getattr(OPS[name].op, "__code__", None)
    seeded = code is not None and "wrapper_set_seed" in code.co_names
    return not (seeded or name.startswith(_UNINITIALIZED))


def hide(x, dim):
    """``x`` with garbage before, after and between its rows, and the mask that selects it."""
    mask = torch.ones(x.shape[dim] + 3, dtype=torch.bool)
    mask[[0, len(mask) // 2, -1]] = False
    garbage = math.nan
    if not (x.is_floating_point() or x.is_complex()):
        garbage = True if x.dtype == torch.bool else torch.iinfo(x.dtype).max
    rows = x.detach().resolve_conj().movedim(dim, 0)
    hidden = rows.new_full((len(mask), *rows.shape[1:]), garbage)
    hidden[mask] = rows
    return hidden.movedim(0, dim).contiguous().requires_grad_(x.requires_grad), mask


@dataclass
class Case:
    """One sample, whose first tensor has the dimension ``dim`` selected by a mask."""

    op: object
    sample: object
    dim: int

    def inputs(self, device):
        """Fresh copies of the mask and of the arguments."""
        arguments = [self.sample.input, self.sample.args, self.sample.kwargs]
        first = tree_leaves(arguments)[0]
        hidden, mask = hide(first, self.dim)
        substitutes = [hidden]

        def copy(value):
            if isinstance(value, torch.Tensor):
                value = substitutes.pop() if substitutes else value
                data = value.detach().clone(memory_format=torch.contiguous_format)
                return data.to(device).requires_grad_(value.requires_grad)
            return value

        return mask.to(device), tree_map(copy, arguments)

    def run(self, mask, arguments):
        first, args, kwargs = arguments
        index = (mask,) if self.dim == 0 else (..., mask)
        first = first[index] if torch.is_tensor(first) else [first[0][index], *first[1:]]
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": mask.device}
        return self.op(first, *args, **kwargs)


def _has_rows(sample):
    leaves = tree_leaves([sample.input, sample.args, sample.kwargs])
    dense = all(x.layout == torch.strided for x in leaves if torch.is_tensor(x))
    return dense and bool(leaves) and torch.is_tensor(leaves[0]) and leaves[0].ndim > 0


def cases(name, dim, most):
    """At most ``most`` of an op's samples, spread evenly, and the larger ones if it is few."""
    op = OPS[name]
    dtype = next((dtype for dtype in _DTYPES if op.supports_dtype(dtype, "cpu")), None)
    if dtype is None:
        return []
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    differentiable &= dtype.is_floating_point or dtype.is_complex
    samples = [s for s in op.sample_inputs("cpu", dtype, differentiable) if _has_rows(s)]
    if most < 3:
        samples = [s for s in samples if tree_leaves(s.input)[0].numel() > 1] or samples
    count = min(most, len(samples))
    return [Case(op, samples[i * len(samples) // count], dim) for i in range(count)]
