"""For each cause of a sync or a recompile, what avoids it."""

from __future__ import annotations

import re

from symshape.runtime.log.source import Site

_ON_DEVICE = "Keep the value in a tensor, or read it after the block."
_SCALARS = "With track(scalars=True), .item() and .tolist() of an integer tensor give SymInts."
_ASSUME = "If the answer is always the same, state it with symshape.assume(...)."
_SELECT = "A Python branch needs the answer. Select with torch.where instead."
_BOUND = "Bound it with symshape.assume(n <= limit), or clamp the tensor that it comes from."

CAUGHT = "a check whose error the program catches"
_ASKERS = r"(?<![\w.])(min|max)\(|is_contiguous\("

_REMEDIES = {
    "len()": "len() must return a Python int. Write x.shape[0] to keep the size on the device.",
    "int()": "A SymInt works as a size and as a number: leave it one. Write torch.arange(n) for "
    "range(n), and n ** 0.5 for math.sqrt(n).",
    "float()": "Write torch.sym_float(n), torch.sym_sqrt(n) or n ** 0.5, which stay symbolic.",
    "arithmetic": "The device might not give Python's answer. Use Python's own ints and floats, "
    "and torch.sym_float(n) where a product may pass 53 bits.",
    "text": "Format it after the block, or show symshape.expr(n), which reads nothing.",
    "bool()": f"{_SELECT} {_ASSUME}",
    "min()": "min() must compare its arguments. Write torch.sym_min(a, b).",
    "max()": "max() must compare its arguments. Write torch.sym_max(a, b).",
    "iteration": "A Python loop needs the length. Work on the whole tensor instead.",
    "int(tensor)": f"Write tensor.item() instead. {_SCALARS}",
    "bool(tensor)": _SELECT,
    ".item()": f"{_ON_DEVICE} {_SCALARS}",
    ".tolist()": f"{_ON_DEVICE} {_SCALARS}",
    "squeeze": "The number of dimensions depends on it. Name the static dimension: x.squeeze(1).",
    "view": "This view is legal only at some sizes. Write reshape.",
    "split": "The number of pieces depends on it. Give a list of sizes, or use tensor_split.",
    "unbind": "The number of pieces depends on it. Work on the whole tensor instead.",
    "a size with no upper bound": _BOUND,
    "a check inside torch": _ASSUME,
    "a C++ op that takes plain sizes": "Write it with simpler ops, which take symbolic sizes.",
    "a write to what may be a view": "Call clone() instead of contiguous() or before reshape().",
    "is_contiguous()": "Call contiguous() without asking first.",
    "reshape": "It is a view only at some sizes. Call contiguous() first.",
    "adopting a computed tensor": "Enter the block before torch_xla.sync() or a read computes it.",
    "expand": "Its gradient depends on whether a size is 1. Let the next op broadcast instead.",
    "a list of tensors": "Write torch.stack, which keeps them on the device.",
    "padding a tensor that is on the device": "Move it inside the block, where it is padded first.",
    "a call that takes plain sizes": "It ran on the host. Give it inputs of one size.",
    "hash()": "A key has to be a Python int. Keep the size out of sets, dicts and caches.",
    CAUGHT: "Select with torch.where, or let the error leave the block.",
    "the dtype of a weighted bincount": "Eager counts nothing in integers. Write index_add, or "
    "symshape.assume(x.shape[0] > 0).",
    "out=": "Leave out= out, and use the op's result.",
}
WHILE_CAPTURING = (
    "\nReturn the tensor and read it outside, or allow reads with capture(strict=False)."
)
ON_THE_HOST = " on the host"  # ends the cause for an op that the device does not have
_NO_KERNEL = "The device has no kernel for these arguments. Write it with other ops."
_NO_RULE = (
    "It has no padded rule for these arguments, so it ran at the true size. "
    "symshape.register_rule can give it one."
)

# For a library's line, which the user cannot respell.
_OPTION = "Look for an option of the library's that skips this, or call it less often."
_FROM_HOST = (
    "If the size is that of an input, select on the host before the move, and use auto=True. "
    "Otherwise look for another implementation among the library's options."
)
_FROM_OUTSIDE = {
    "bool()": f"{_FROM_HOST} {_ASSUME}",
    "bool(tensor)": f"The library branches on the data. {_OPTION}",
    **dict.fromkeys((".item()", ".tolist()"), f"{_OPTION} {_SCALARS}"),
    "a size with no upper bound": "Clamp the integers that you pass in, which bounds the size.",
    **{
        cause: _REMEDIES[cause]
        for cause in (
            "a check inside torch",
            "adopting a computed tensor",
            "padding a tensor that is on the device",
        )
    },
}
_NO_KERNEL_IN_LIBRARY = f"The device has no kernel for these arguments. {_OPTION}"


def advise(cause: str, site: Site, needs_size: bool) -> tuple[str, str]:
    """The cause as it was written, and a remedy that takes no edit of a library."""
    if cause == "bool()" and (asker := re.search(_ASKERS, site.text)):
        cause = f"{asker[0]})"
    if cause.endswith(ON_THE_HOST):
        return cause.removesuffix(ON_THE_HOST), _NO_KERNEL_IN_LIBRARY if site.caller else _NO_KERNEL
    if "::" in cause:
        return cause, _NO_RULE
    if site.caller:
        return cause, _FROM_OUTSIDE.get(cause, _FROM_HOST if needs_size else _OPTION)
    return cause, _REMEDIES.get(cause, _ON_DEVICE)


USE_AUTO = "Run with auto=True, or --auto, which makes a symbol of it."
SETTLES = "What varies becomes a symbol, which compiles again only if it outgrows its capacity."
LEFT_ALONE = (
    "Work on the CPU that names no device is taken for the host's, and gets no symbols. "
    'Use auto=True and move the inputs to the device in the block, or give padding="bucket".'
)
STAYS = "No symbol can stand for it. Keep it the same from step to step."
UNSEEN = (
    "XLA's graph also depends on which tensors are still alive, and on which numbers are equal."
)
OTHER_PATH = "Each path through the code compiles once. Loop over a tensor's length with ops."

_AUTO = "With auto=True, or --auto, it becomes a symbol again where it is used."
_UNROLLED = "The graph repeats the loop's body that many times. Work on the whole tensor instead."
_AGAINST_CONSTANTS = {
    **dict.fromkeys(("iteration", "unbind", "split"), _UNROLLED),
    **dict.fromkeys(
        ("a C++ op that takes plain sizes", "a check inside torch"),
        _REMEDIES["a C++ op that takes plain sizes"],
    ),
    "an argument that must be a plain number": "Keep it the same from step to step.",
}

_FEW_SIZES = "Pad or bucket what you pass to the library, so that it meets few sizes."
_RECOMPILES_FROM_OUTSIDE = {
    STAYS: "No symbol can stand for it. Keep the library's options the same from step to step.",
    OTHER_PATH: f"Each path through the library compiles once. {_FEW_SIZES}",
    _UNROLLED: f"The graph repeats the loop's body that many times. {_FEW_SIZES}",
    _REMEDIES["a C++ op that takes plain sizes"]: _FEW_SIZES,
    **{f"{_REMEDIES[cause]} {_AUTO}": _AUTO for cause in ("len()", "int()")},
}


def against_constant(cause: str, auto: bool) -> str | None:
    """How to keep a value that was read for ``cause`` out of the graph, if it may get in."""
    if cause in ("len()", "int()"):
        return None if auto else f"{_REMEDIES[cause]} {_AUTO}"
    return _NO_RULE if "::" in cause else _AGAINST_CONSTANTS.get(cause)


def against_recompile(remedy: str, site: Site) -> str:
    """``remedy``, or for a library's line, one that takes no edit of it."""
    return _RECOMPILES_FROM_OUTSIDE.get(remedy, remedy) if site.caller else remedy


def is_remedy(remedy: str) -> bool:
    """As opposed to an account of why nothing is to be done."""
    return remedy not in (SETTLES, UNSEEN)


def is_auto(remedy: str) -> bool:
    """Whether ``auto`` would do away with the recompile that ``remedy`` is for."""
    return remedy.endswith((USE_AUTO, _AUTO))
