"""The samples of torch's ``op_db`` and ``module_db``, with their rows hidden among garbage."""

import copy
import math
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map

OPS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
MODULES = {module.name: module for module in module_db}

_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.bool)
_NUMPY = {"dim": "axis", "keepdim": "keepdims"}
_NORMS = ("batch_norm", "batchnorm", "instance_norm", "instancenorm")
# With no rows, eager kills the process in the first three, puts block_diag's gradients in the wrong
# place, gives the next three no gradient, and takes solve_ex's matrix for a vector.
_EAGER_FAULTS = {
    "few rows": """lu_unpack nn.functional.pdist _segment_reduce.offsets block_diag
        linalg.cond trapezoid trapz linalg.solve_ex""",
    "variants": "_native_batch_norm_legit",  # whose `out=` takes other keywords
}
_UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")


def _draws(name):
    """op_db seeds the generator around each op that draws from it."""
    code = getattr(OPS[name].op, "__code__", None)
    return code is not None and "wrapper_set_seed" in code.co_names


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
    deterministic: bool = True

    def inputs(self, device):
        """Fresh copies of the mask and of the arguments."""
        arguments = [self.sample.input, self.sample.args, self.sample.kwargs]
        first = tree_leaves(arguments)[0]
        hidden, mask = hide(first, self.dim)
        substitutes = [hidden]

        def fresh(value):
            if isinstance(value, torch.Tensor):
                value = substitutes.pop() if substitutes else value
                data = value.detach().clone(memory_format=torch.contiguous_format)
                return data.to(device).requires_grad_(value.requires_grad)
            return value

        return mask.to(device), tree_map(fresh, arguments)

    @property
    def ends_in_a_layer_norm(self):
        return "Transformer" in str(getattr(self.op, "name", self.op))

    @property
    def normalizes(self):
        """The gradients of such an op are small differences of terms near 1."""
        return any(word in str(getattr(self.op, "name", self.op)).lower() for word in _NORMS)

    def leaves(self, arguments):
        return [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]

    def run(self, mask, arguments):
        first, args, kwargs = arguments
        index = (mask,) if self.dim == 0 else (..., mask)
        first = first[index] if torch.is_tensor(first) else [first[0][index], *first[1:]]
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": mask.device}
        return self.call(first, *args, **kwargs)

    def call(self, first, /, *args, **kwargs):
        return self.op(first, *args, **kwargs)


@dataclass
class AutocastCase(Case):
    lowered: bool = False  # the first tensor is in bfloat16 already, as an activation would be

    def call(self, first, /, *args, **kwargs):
        rows, *others = [first] if torch.is_tensor(first) else first
        if self.lowered and rows.dtype == torch.float32:
            first = rows.bfloat16() if rows is first else [rows.bfloat16(), *others]
        with torch.autocast(rows.device.type, torch.bfloat16):
            return self.op(first, *args, **kwargs)


@dataclass
class FewRowsCase(Case):
    """Only so many of the first tensor's rows are selected."""

    rows: int = 0

    def inputs(self, device):
        mask, arguments = super().inputs(device)
        return mask & (mask.cumsum(0) <= self.rows), arguments


@dataclass
class VariantCase(Case):
    """Its indices have another dtype, or it takes numpy's keywords, or it has an ``out=``."""

    how: object = None

    def call(self, first, /, *args, **kwargs):
        if self.how == "numpy":
            return self.op(first, *args, **{_NUMPY.get(k, k): v for k, v in kwargs.items()})
        if self.how == "out":
            with torch.no_grad():
                like = self.op(first, *args, **kwargs)
                out = tree_map(lambda x: torch.empty(0, dtype=x.dtype, device=x.device), like)
                self.op(first, *args, **kwargs, out=out)
            return out
        args, kwargs = tree_map(lambda x: x.to(self.how) if _is_long(x) else x, (args, kwargs))
        return self.op(first, *args, **kwargs)


def _is_long(value):
    return torch.is_tensor(value) and value.dtype == torch.int64


def _variants(op, samples, setting, deterministic):
    for sample in samples:
        ways = ["numpy"] * bool(_NUMPY.keys() & sample.kwargs.keys())
        ways += ["out"] * op.supports_out
        if any(map(_is_long, tree_leaves([sample.args, sample.kwargs]))):
            ways += [torch.int32, torch.uint8]
        yield from (VariantCase(op, sample, setting.dim, deterministic, how) for how in ways)
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.float64):
        if op.supports_dtype(dtype, "cpu"):
            for sample in _spread(op.sample_inputs("cpu", dtype, False), setting.samples):
                yield Case(op, sample, setting.dim, deterministic)


class ModuleCase(Case):
    """Its buffers count among the results, and its parameters among the leaves."""

    def inputs(self, device):
        self.module = copy.deepcopy(self.op).to(device)
        return super().inputs(device)

    def leaves(self, arguments):
        return super().leaves([arguments, list(self.module.parameters())])

    def call(self, first, /, *args, **kwargs):
        return self.module(first, *args, **kwargs), list(self.module.buffers())


def _has_rows(sample):
    leaves = tree_leaves([sample.input, sample.args, sample.kwargs])
    dense = all(x.layout == torch.strided for x in leaves if torch.is_tensor(x))
    return dense and bool(leaves) and torch.is_tensor(leaves[0]) and leaves[0].ndim > 0


def _spread(samples, most):
    """At most ``most`` samples, spread evenly, and the larger ones if that is few."""
    samples = list(filter(_has_rows, samples))
    if most < 3:
        samples = [s for s in samples if tree_leaves(s.input)[0].numel() > 1] or samples
    count = min(most, len(samples))
    return [samples[i * len(samples) // count] for i in range(count)]


def _op_cases(name, setting):
    op = OPS[name]
    if name in _EAGER_FAULTS.get(setting.subject, "").split():
        return
    if setting.subject == "bad arguments":
        refused = (
            (error.sample_input for error in op.error_inputs("cpu")) if op.error_inputs_func else ()
        )
        yield from (Case(op, sample, setting.dim) for sample in _spread(refused, setting.samples))
        return
    # Second derivatives cancel so much that float32 leaves noise.
    dtypes = (torch.float64, *_DTYPES) if setting.subject == "second derivatives" else _DTYPES
    dtype = next((dtype for dtype in dtypes if op.supports_dtype(dtype, "cpu")), None)
    if dtype is None:
        return
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    differentiable &= dtype.is_floating_point or dtype.is_complex
    if setting.subject == "second derivatives" and not differentiable:
        return
    deterministic = not (_draws(name) or name.startswith(_UNINITIALIZED))
    chosen = _spread(op.sample_inputs("cpu", dtype, differentiable), setting.samples)
    if setting.subject == "variants":
        yield from _variants(op, chosen, setting, deterministic)
        return
    for sample in chosen:
        if setting.subject == "few rows":
            yield from (FewRowsCase(op, sample, setting.dim, deterministic, n) for n in (0, 1))
        elif setting.subject == "autocast":
            if tree_leaves(sample.input)[0].numel():  # of nothing, eager never gets to cast
                for lowered in (False, True):
                    yield AutocastCase(op, sample, setting.dim, deterministic, lowered)
        else:
            yield Case(op, sample, setting.dim, deterministic)


def _module_cases(name, setting):
    info = MODULES[name]
    for training in (True, False) if info.train_and_eval_differ else (True,):
        builders = {}
        for given in info.module_inputs_func(info, "cpu", torch.float32, True, training):
            if call := given.forward_input:
                args, kwargs = list(call.args), dict(call.kwargs)
                first = args.pop(0) if args else kwargs.pop(next(iter(kwargs)))
                builders[SampleInput(first, args=tuple(args), kwargs=kwargs)] = given
        for sample in _spread(builders, setting.samples):
            made = builders[sample].constructor_input
            module = info.module_cls(*made.args, **made.kwargs).float().train(training)
            yield ModuleCase(module, sample, setting.dim, _is_repeatable(module, sample))


def _is_repeatable(module, sample):
    """Whether a call draws no random numbers, after the first, which a lazy module needs."""
    for _ in range(2):
        before = torch.get_rng_state()
        with torch.no_grad():
            first, args, kwargs = copy.deepcopy(
                tree_map(_detached, (sample.input, sample.args, sample.kwargs))
            )
            module(first, *args, **kwargs)
    return torch.equal(before, torch.get_rng_state())


def _detached(value):
    return value.detach() if torch.is_tensor(value) else value


def names(setting):
    at, workers = setting.share
    return list(MODULES if setting.subject == "modules" else OPS)[at::workers]


def cases(name, setting):
    torch.manual_seed(0)
    if setting.subject == "modules":
        return list(_module_cases(name, setting)) if name in MODULES else []
    return list(_op_cases(name, setting)) if name in OPS else []
