"""The kernels of ``fused=True`` optimizers, for a device that has none and fuses by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from symshape._compat.core import Argument, Func, Result
from symshape._compat.hooks import hook
from symshape.backends.traits import backend_of, compiling_types
from symshape.dispatch.registry import function

Tensors = Sequence[Tensor]


@hook("torch.optim.optimizer", "_get_fused_kernels_supported_devices")
def _with_ours(original: Func) -> list[str]:
    return [*original(), *compiling_types()]


def _is_ours(params: Tensors) -> bool:
    return bool(params) and backend_of(params[0].device).compiles_per_shape


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _each(
    params: Tensors, grads: Tensors, maximize: bool, grad_scale: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each parameter and its gradient, in the precision that the kernels work in."""
    for at, (param, grad) in enumerate(zip(params, grads)):
        grad = grad if grad_scale is None else grad.div_(grad_scale)
        yield at, _wide(param), -_wide(grad) if maximize else _wide(grad)


def _store(target: Tensor, value: Tensor, found_inf: Tensor | None) -> None:
    target.copy_(value if found_inf is None else torch.where(found_inf > 0, target, value))


def _correction(beta: float, step: Tensor) -> Tensor | float:
    return -(step * math.log(beta)).expm1() if beta else 1.0


@function("torch._fused_adam_", "torch._fused_adamw_")
def adam(
    func: Func,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    state_steps: Tensors,
    *,
    lr: Argument,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Result:
    if not _is_ours(params):
        return NotImplemented
    for at, param, grad in _each(params, grads, maximize, grad_scale):
        if weight_decay and func.__name__ == "_fused_adamw_":
            param = param - param * (lr * weight_decay)
        elif weight_decay:
            grad = grad + param * weight_decay
        mean = _wide(exp_avgs[at]) * beta1 + grad * (1 - beta1)
        square = _wide(exp_avg_sqs[at]) * beta2 + grad * grad * (1 - beta2)
        _store(exp_avgs[at], mean, found_inf)
        _store(exp_avg_sqs[at], square, found_inf)
        if amsgrad:
            _store(max_exp_avg_sqs[at], square := square.maximum(max_exp_avg_sqs[at]), found_inf)
        first, second = (_correction(beta, state_steps[at]) for beta in (beta1, beta2))
        _store(
            params[at], param - mean * (lr / first) / ((square / second).sqrt() + eps), found_inf
        )
    return None


@function("torch._fused_sgd_")
def sgd(
    func: Func,
    params: Tensors,
    grads: Tensors,
    momentum_buffer_list: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Argument,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Result:
    if not _is_ours(params):
        return NotImplemented
    for at, param, grad in _each(params, grads, maximize, grad_scale):
        grad = grad + param * weight_decay if weight_decay else grad
        if momentum:
            buffer = momentum_buffer_list[at]
            speed = grad if is_first_step else _wide(buffer) * momentum + grad * (1 - dampening)
            _store(buffer, speed, found_inf)
            grad = grad + speed * momentum if nesterov else speed
        _store(params[at], param - grad * lr, found_inf)
    return None


@function("torch._fused_adagrad_")
def adagrad(
    func: Func,
    params: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    state_steps: Tensors,
    *,
    lr: Argument,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Result:
    if not _is_ours(params):
        return NotImplemented
    for at, param, grad in _each(params, grads, maximize, grad_scale):
        grad = grad + param * weight_decay if weight_decay else grad
        _store(state_sums[at], total := state_sums[at] + grad * grad, found_inf)
        rate = lr / (1 + (state_steps[at] - 1) * lr_decay)
        _store(params[at], param - grad * rate / (total.sqrt() + eps), found_inf)
    return None
