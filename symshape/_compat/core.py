"""Private torch names."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from symshape._compat.names import private

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = private("torch._ops", "OpOverload")
    TorchDispatchMode = private("torch.utils._python_dispatch", "TorchDispatchMode")

# What torch passes to an op or a function, and gets back. Only the op's schema knows the types.
Argument: TypeAlias = Any
Result: TypeAlias = Any
Args: TypeAlias = Sequence[Argument]
Kwargs: TypeAlias = dict[str, Argument]
Ctx: TypeAlias = Any  # an autograd.Function's context, which takes any attribute
Types: TypeAlias = tuple[type, ...]  # of the arguments that override a hook
Func: TypeAlias = Callable[..., Result]

DispatchKey = private("torch._C", "DispatchKey")
SymNode: Any = private("torch.fx.experimental.sym_node", "SymNode")
TensorBase = private("torch._C", "TensorBase")

no_functions = private("torch._C", "DisableTorchFunction")
no_dispatch = private("torch._C", "_DisableTorchDispatch")
no_subclass_functions = private("torch._C", "DisableTorchFunctionSubclass")
all_functions = private("torch._C", "_EnableTorchFunction")
function_mode_count = private("torch._C", "_len_torch_function_stack")
_function_mode_at = private("torch._C", "_get_function_stack_at")
_function_modes_enabled = private("torch._C", "_is_torch_function_mode_enabled")
_storage_uses = private("torch._C", "_storage_Use_Count")
# A number as clamp's bound passes no gradient to an entry that equals it. A tensor passes half.
CLAMP_STOPS_TIES = torch.__version__ >= "2.14"

# What is running in a frame with this code: a module's forward, or a change of its device.
MODULE_CALL = private("torch.nn", "Module._call_impl.__code__")
MODULE_APPLY = private("torch.nn", "Module._apply.__code__")
any_requires_grad = private("torch._C", "_any_requires_grad")
no_autocast = private("torch._C", "_DisableAutocast")
any_autocast = private("torch._C", "_is_any_autocast_enabled")
no_autograd = private("torch._C", "_AutoDispatchBelowADInplaceOrView")
is_beneath_autograd = functools.partial(
    private("torch._C", "_dispatch_tls_is_dispatch_key_excluded"), DispatchKey.ADInplaceOrView
)
as_when_called = private("torch._C", "_RestorePythonTLSSnapshot")  # autograd included
push_dispatch_mode = private("torch._C", "_push_on_torch_dispatch_stack")
pop_dispatch_mode = functools.partial(private("torch._C", "_pop_torch_dispatch_stack"), None)
dispatch_modes = private("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
dispatch_mode_count = private("torch._C", "_len_torch_dispatch_stack")
_dispatch_mode_at = private("torch._C", "_get_dispatch_stack_at")
push_function_mode = private("torch._C", "_push_on_torch_function_stack")
pop_function_mode = private("torch._C", "_pop_torch_function_stack")
excluding_functionalize = functools.partial(
    private("torch._C", "_SetExcludeDispatchKeyGuard"), DispatchKey.Functionalize
)
# Beneath a dispatch mode, a kernel's own lazy conjugates would be taken for their originals.
with_conjugates = functools.partial(
    private("torch._C", "_SetExcludeDispatchKeyGuard"), DispatchKey.Conjugate, False
)
keeping_lazy_bits = functools.partial(
    private("torch._C", "_ExcludeDispatchKeyGuard"),
    torch._C.DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative),
)
exclude_functionalize_from_now_on = functools.partial(
    private("torch._C", "_dispatch_tls_set_dispatch_key_excluded"), DispatchKey.Functionalize, True
)

tree_map = private("torch.utils._pytree", "tree_map")
tree_leaves = private("torch.utils._pytree", "tree_leaves")

set_conj = private("torch._C", "_set_conj")
set_neg = private("torch._C", "_set_neg")
swap_tensor_impl = private("torch._C", "_swap_tensor_impl")
is_functional = private("torch", "_is_functional_tensor")
to_functional = private("torch", "_to_functional_tensor")
saved_tensor_hooks = functools.partial(
    private("torch._C", "_autograd._top_saved_tensors_default_hooks"), False
)
current_autograd_node = private("torch._C", "_current_autograd_node")
view_steps = private("torch._C", "_functionalization.get_view_meta_sequence")
apply_view_steps = private("torch._C", "_functionalization.apply_view_meta_sequence")
_from_functional = private("torch", "_from_functional_tensor")
_replace_functional = private("torch", "_functionalize_replace")
_commit_functional = private("torch", "_functionalize_commit_update")
_propagate_xla_data = private("torch", "_propagate_xla_data")
_sync_functional = private("torch", "_functionalize_sync")
has_storage = private("torch._C", "_has_storage")
_storage_address = private("torch._C", "_storage_address")
_refuse_pointers = private("torch._C", "_set_storage_data_ptr_access_error_msg")
_make_wrapper = private("torch", "Tensor._make_wrapper_subclass")
set_grad_enabled = private("torch._C", "_set_grad_enabled")
OPS = OpOverload, private("torch._ops", "OpOverloadPacket")

_forward_grad_enabled = private("torch._C", "_is_fwd_grad_enabled")

base_of: Callable[[torch.Tensor], torch.Tensor | None] = private(
    "torch._C", "TensorBase._base"
).__get__
has_symbolic_sizes = private("torch._C", "TensorBase._has_symbolic_sizes_strides").__get__
replay_view = private("torch._C", "TensorBase._view_func_unsafe")
_version = private("torch._C", "TensorBase._version").__get__


@contextlib.contextmanager
def only_function_modes() -> Iterator[None]:
    """Inside ``no_functions``, turn function modes back on."""
    with all_functions(), no_subclass_functions():
        yield


def make_wrapper(
    kind: type, sizes: Sequence[int], dtype: torch.dtype, device: torch.device, asks: str | None
) -> Any:
    """A tensor with no data. C++ that asks for its address gets an error, and no null pointer.

    With ``"sizes"`` for ``asks``, C++ has to ask Python for its sizes and strides.
    """
    tensor = _make_wrapper(
        kind, sizes, None, None, None, dtype, _STRIDED, device, False, False, asks
    )
    _refuse_pointers(_storage_address(tensor), _NO_POINTER)
    return tensor


_STRIDED = torch.strided
_NO_POINTER = (
    "C++ asks for the data pointer of a tensor that symshape tracks, which has none.\n"
    "Pass it symshape.materialize(x), a plain copy, or export with torch.from_dlpack(x)."
)


def innermost_dispatch_mode() -> object:
    count = dispatch_mode_count()
    return _dispatch_mode_at(count - 1) if count else None


class without_dispatch_mode:
    """Take the innermost one off the stack meanwhile."""

    def __enter__(self) -> None:
        self.mode = pop_dispatch_mode()

    def __exit__(self, *exception: object) -> None:
        push_dispatch_mode(self.mode)


def from_functional(tensor: torch.Tensor) -> torch.Tensor:
    _sync_functional(tensor)
    return _from_functional(tensor)


def replace_functional(tensor: torch.Tensor, value: torch.Tensor, inherits: bool = True) -> None:
    """What an op that writes ends with. A value that ``inherits`` may get the old one's memory."""
    new = from_functional(value)
    if inherits:
        _propagate_xla_data(from_functional(tensor), new)
    _replace_functional(tensor, new)
    _commit_functional(tensor)
    _sync_functional(tensor)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _version(tensor)


def in_custom_forward() -> bool:
    """Whether an ``autograd.Function``'s forward is running, which alone turns forward AD off."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


_OVERRIDE_TESTS = {"has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"}


@functools.lru_cache(maxsize=1024)
def body_of(function: Func) -> Func | None:
    """A copy of one of torch's Python functions that skips its own test for overrides.

    A function mode is off while the function that it was given runs. It can stay on for this
    copy, and so see the calls inside.
    """
    if not isinstance(function, types.FunctionType):
        return None
    names = set(function.__code__.co_names)
    if not names & _OVERRIDE_TESTS or "overrides" in names:
        return None
    scope = function.__globals__ | dict.fromkeys(_OVERRIDE_TESTS, lambda *_: False)
    body = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def mark_parameter(tensor: torch.Tensor) -> None:
    """Make a tensor of any class pass for a ``Parameter``."""
    tensor._is_param = True


def has_no_data(storage: torch.UntypedStorage) -> bool:
    """True of the placeholder storage of a wrapper subclass, whose pointer cannot be taken."""
    try:
        storage.data_ptr()
    except RuntimeError:
        return True
    return False


def revive(tensor: torch.Tensor) -> None:
    """Before the use of a tensor from a weak reference, which only C++ may have been holding."""
    tensor._fix_weakref()  # type: ignore[attr-defined]


class _StaleView:
    metadata = next_functions = ()


def node_of(tensor: torch.Tensor) -> Any:
    """Its ``grad_fn``, which torch refuses for some views once their base has been written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return _StaleView()


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """With no warning for one that is no leaf."""
    if node_of(tensor) is None:
        return tensor.grad
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        return tensor.grad
    return None


def drop_hooks(tensor: torch.Tensor) -> None:
    """Their table stays with the Python object, whatever becomes of the tensor."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = None


def has_node_hooks(node: Any) -> bool:
    """A hook's handle is the only way to the table that the others are in."""
    handles = node.register_hook(print), node.register_prehook(print)
    counts = [len(handle.hooks_dict_ref()) for handle in handles]
    for handle in handles:
        handle.remove()
    return max(counts) > 1


def is_function_mode_on(mode: object) -> bool:
    """Whether torch would hand a call to ``mode`` now, at once or through modes above it."""
    return _function_modes_enabled() and mode in map(
        _function_mode_at, range(function_mode_count())
    )


def has_other_aliases(tensor: torch.Tensor) -> bool:
    """Whether any other tensor shares its memory. The storage object itself counts for one use."""
    return _storage_uses(tensor.untyped_storage()._cdata) > 2


def hand_over_hooks(old: torch.Tensor, new: torch.Tensor, on_old: Func) -> None:
    """After a swap, ``new`` has the tables of hooks, but C++ still calls them for ``old``."""
    old._backward_hooks = {0: on_old}
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (found := getattr(new, table)) is not None:
            setattr(new, table, found)


def is_held_by_cpp(tensor: torch.Tensor) -> bool:
    """As a ``.grad`` is by its leaf, which would not see the Python object become another."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_from_cpp(error: Exception) -> bool:
    """Whether a call raised it, where no ``raise`` in Python did."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return (
        last is not None and "RAISE" not in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    )


def has_parts(module: torch.nn.Module) -> bool:
    return bool(module._parameters or module._modules)


@contextlib.contextmanager
def without_function_mode(mode: object) -> Iterator[None]:
    """Take ``mode`` off the stack meanwhile, if it is on top."""
    count = function_mode_count()
    is_on_top = count > 0 and _function_mode_at(count - 1) is mode
    if is_on_top:
        pop_function_mode()
    try:
        yield
    finally:
        if is_on_top:
            push_function_mode(mode)


def allow_writes_as_for(view: torch.Tensor, other: torch.Tensor) -> None:
    """Autograd forbids writes to a view that a custom function made. Give it ``other``'s rights."""
    rights = private("torch._C", "_autograd._get_creation_meta")(other)
    private("torch._C", "_autograd._set_creation_meta")(view, rights)


def turn_of(group: Any) -> int:
    """How many collectives a process group has begun."""
    return group._get_sequence_number_for_group()


def backend_name(group: Any, device: torch.device) -> str:
    return group._get_backend(device).name()
