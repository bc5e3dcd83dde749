"""Whether a loop's results are those of CPU eager."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

_NUDGES = 16


def _in_eager(loop):
    found = []
    loop("cpu", lambda results: found.append([x.detach().clone() for x in tree_leaves(results)]))
    return found


def _nudged(loop, seed):
    """Eager's results if each convolution and linear layer had rounded a little differently."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(module, inputs, y):
        if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            return None
        error = torch.finfo(y.dtype).eps * y.detach().square().mean().sqrt()
        return y + error * torch.randn(y.shape, generator=generator)

    with nn.modules.module.register_module_forward_hook(nudge):
        return _in_eager(loop)


def _largest(x):
    return max(x[x.isfinite()].abs().tolist(), default=0) if x.is_floating_point() else 0


def _mismatch(ours, eagers):
    """A gradient that should be zero is all rounding, so the step's largest entry also counts."""
    if len(ours) != len(eagers):
        return f"{len(ours)} tensors, where eager has {len(eagers)}"
    scales = list(map(_largest, eagers))
    for at, (x, y, scale) in enumerate(zip(ours, eagers, scales)):
        try:
            torch.testing.assert_close(x, y, rtol=0, atol=1e-3 * scale + 1e-6 * max(scales))
        except AssertionError as error:
            return f"tensor {at}: {' '.join(str(error).split())}"
    return None


def difference(loop, found):
    """The first way in which the tensors of a step of ``found`` are not eager's, if there is one.

    Also gives whether a step needed a nudge.

    A gradient jumps where rounding takes a ReLU's input across zero. So a step is also right if
    eager gives the same after a nudge of the size of rounding.
    """
    mismatches = [_mismatch(*pair) for pair in zip(found, _in_eager(loop), strict=True)]
    is_nudged = any(mismatches)
    for seed in range(_NUDGES):
        if not any(mismatches):
            break
        pairs = zip(found, _nudged(loop, seed))
        mismatches = [
            first and _mismatch(*pair) and first for first, pair in zip(mismatches, pairs)
        ]
    wrong = (f"step {at}, {text}" for at, text in enumerate(mismatches, 1) if text)
    return next(wrong, None), is_nudged
