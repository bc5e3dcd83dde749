"""Calls under ``torch.func`` and forward-mode AD.

A transform wraps each tensor in one of its own, which copies the symbolic sizes but cannot ask
Python for plain ones. If C++ wants those, the call is made again with the sizes read beforehand.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from symshape._compat import core, fx, transforms
from symshape._compat.core import Args, Argument, Func, Kwargs, OpOverload, Result, Types
from symshape._compat.names import aten
from symshape._compat.trees import map_values, tensors_in
from symshape.dispatch.meta.queries import PLAIN_SIZES, QUERIES, plain_layout, plain_sizes
from symshape.dispatch.registry import FUNCTIONS
from symshape.errors import SymShapeError
from symshape.runtime.context import here, refusal, using
from symshape.runtime.numbers.wrappers import SYMBOLIC
from symshape.runtime.sizes import to_term
from symshape.runtime.syncs import read
from symshape.tensors.tensor import Tracked, bind, layout_of

PLAIN_QUERIES = {
    aten.sym_size.default: aten.size.default,
    aten.sym_stride.default: aten.stride.default,
    aten.sym_numel.default: aten.numel.default,
    aten.sym_storage_offset.default: aten.storage_offset.default,
}
_ABOUT_THE_TENSOR = {
    "__get__",
    "__set__",
    "requires_grad_",
    "register_hook",
    "retain_grad",
    "detach_",
}
_FOR_THE_HOST = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}


class _TrueSizes(core.TorchDispatchMode):
    """Above tracking, it tells C++ the true layouts, so that new wrappers hold plain numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.is_functionalized = transforms.in_functionalize()

    def __torch_dispatch__(
        self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        if op in QUERIES and type(args[0]) is Tracked:
            return QUERIES[PLAIN_QUERIES.get(op, op)](*args)
        with core.no_functions():
            result = op(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if type(tensor) is Tracked:
                _read_layout(tensor)
        if self.is_functionalized and not op._schema.is_mutable:
            return map_values(_with_sizes_in_cpp, result)
        return result


def _with_sizes_in_cpp(value: Argument) -> Argument:
    """The wrapper of ``functionalize`` counts elements by C++'s own sizes, which are all 1."""
    if type(value) is not Tracked:
        return value
    with core.no_functions(), using():
        sizes = plain_sizes(value)
        with torch.inference_mode(value.is_inference()):
            twin = core.make_wrapper(Tracked, sizes, value.dtype, value.device, "sizes")
        bind(twin, value._storage, layout_of(value))
        core.set_conj(twin, value.is_conj())
        core.set_neg(twin, value.is_neg())
        if fx.is_tracing():
            fx.add_node(aten.alias.default, (fx.proxy_of(value),), {}, twin)
    return twin


def _read_layout(tensor: Tensor) -> None:
    """Before autograd asks for it, which it does where an error would end the process."""
    plain_layout(tensor)


def call(run: Func, func: Func, types: Types, args: Args, kwargs: Kwargs) -> Result:
    """``run`` gives handlers their turn. They are written for plain autograd, so it may fail."""
    handled = functools.partial(_handled, run, func, types)
    is_backward, before = func is torch.autograd.grad, _versions(args, kwargs)
    if is_backward and transforms.in_func_transform():
        kwargs = kwargs | {"retain_graph": True}  # for a second try; it ends with the transform
    try:
        if _wants_true_sizes() and _computes(func):
            return at_true_sizes(handled, *args, **kwargs)
        return run(func, types, args, kwargs)
    except RuntimeError as error:
        may_help = _may_want_sizes(error, args) or (func in FUNCTIONS and not is_backward)
        if not may_help or isinstance(error, SymShapeError) or _versions(args, kwargs) != before:
            raise
    try:
        if not is_backward:
            return at_true_sizes(func, *args, **kwargs)
        with _true_sizes():  # autograd would find no path to aliases of its inputs
            return run(func, types, args, kwargs)
    except RuntimeError as error:
        if not _may_want_sizes(error, args):
            raise
        raise refusal(
            f"transforms an op that fails on a tracked tensor: {error}\n"
            "If torch needs plain sizes, give the tensor those beforehand: "
            "x = x.reshape([int(n) for n in x.shape])."
        ) from error


def _may_want_sizes(error: RuntimeError, args: Args) -> bool:
    """C++ raises no error of its own kind when a wrapper cannot tell it plain sizes."""
    has_wrappers = transforms.is_transformed() or any(map(transforms.is_wrapper, tensors_in(args)))
    is_generic = type(error) is RuntimeError and core.is_from_cpp(error)
    return is_generic and has_wrappers and bool(here().scope.variables)


def call_in_graph(run: Func, func: Func, types: Types, args: Args, kwargs: Kwargs) -> Result:
    """Under ``make_fx``, which has to see all work as ATen ops, so most handlers get no turn."""
    if getattr(func, "__name__", "") in _FOR_THE_HOST:
        with fx.paused():
            return run(func, types, args, kwargs)
    if _computes(func):
        return at_true_sizes(func, *args, **kwargs)
    with _true_sizes():
        return func(*args, **kwargs)


def _wants_true_sizes() -> bool:
    """Setting a tangent reads the sizes anyway, and may want plain ones after a write."""
    is_forward = transforms.in_func_transform() and transforms.in_forward_ad()
    return is_forward or transforms.in_functionalize()


def _computes(func: Func) -> bool:
    """Attributes and autograd's own calls go by the very tensor, so an alias will not do."""
    name = getattr(func, "__name__", "")
    return func is not torch.autograd.grad and name not in _ABOUT_THE_TENSOR


def _handled(run: Func, func: Func, types: Types, /, *args: Argument, **kwargs: Argument) -> Result:
    return run(func, types, args, kwargs)


def at_true_sizes(func: Func, /, *args: Argument, **kwargs: Argument) -> Result:
    """The call, with plain numbers for symbolic ones, and with wrappers that hold only those."""
    with _true_sizes():
        args, kwargs = map_values(_pinned, (args, kwargs))
        return func(*args, **kwargs)


@contextlib.contextmanager
def _true_sizes() -> Iterator[None]:
    mode = _TrueSizes()  # held here: torch crashes on popping a mode that only its stack holds
    core.push_dispatch_mode(mode)
    try:
        yield
    finally:
        core.pop_dispatch_mode()


def _versions(*values: Argument) -> list[int]:
    """They tell whether a call that failed had already written, and so must not be repeated."""
    return [core.version(transforms.innermost(tensor)) for tensor in tensors_in(values)]


def _pinned(value: Argument) -> Argument:
    if isinstance(value, SYMBOLIC):
        return read(to_term(value), PLAIN_SIZES)
    if isinstance(value, Tensor) and transforms.is_wrapper(value):
        is_miscounted = (
            type(transforms.innermost(value)) is Tracked and transforms.in_functionalize()
        )
        if not (is_miscounted or core.has_symbolic_sizes(value)):
            return value
        _read_layout(value)
        return aten.alias.default(value)
    return value
