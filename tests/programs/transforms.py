"""Programs that use torch's transforms. Each takes ``X`` and ``W``."""

import torch
import torch.autograd.forward_ad as fwad
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import symshape

X = (
    torch.tensor(
        [[10, 5, 20], [-9, 9, 9], [30, 40, 2], [-20, 1, 9], [20, 25, 21], [3, -9, 7], [-9, 2, 3]]
    )
    / 30
)
W = torch.tensor([1.0, 0.7, 1.3])


def rows(x):
    return x[x[:, 0] > 0]


def dual(f, at):
    with fwad.dual_level():
        return tuple(fwad.unpack_dual(f(fwad.make_dual(at, at.cos()))))


def pulled_back(f, at):
    result, pull = vjp(f, at)
    return result, pull(result.cos())


def batched_gradients(f, at):
    at = at.detach().requires_grad_()
    result = f(at)
    seeds = torch.stack([result.detach().cos(), torch.ones_like(result)])
    return torch.autograd.grad(result, at, seeds, is_grads_batched=True)


def through_grad(f, at):
    at = at.detach().requires_grad_()
    return torch.autograd.grad(grad(total(f))(at).square().sum(), at)


def total(f):
    return lambda at: f(at).sin().sum()


TRANSFORMS = {
    "grad": lambda f, at: grad(total(f))(at),
    "vjp": pulled_back,
    "jvp": lambda f, at: jvp(f, (at,), (at.cos(),)),
    "vmap": lambda f, at: vmap(f)(torch.stack([at, at * 2])),
    "vmap of grad": lambda f, at: vmap(grad(total(f)))(torch.stack([at, at * 2])),
    "jacrev": lambda f, at: jacrev(f)(at),
    "jacfwd": lambda f, at: jacfwd(f)(at),
    "hessian": lambda f, at: hessian(total(f))(at),
    "backward through grad": through_grad,
    "forward_ad": dual,
    "is_grads_batched": batched_gradients,
    "vectorized jacobian": lambda f, at: functional.jacobian(f, at, vectorize=True),
    "forward jacobian": lambda f, at: functional.jacobian(
        f, at, vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda f, at: functional.hessian(total(f), at, vectorize=True),
}


def closed_over(transform, f, x, w):
    h = rows(x)
    return transform(lambda w: f(h * w), w)


def passed_in(transform, f, x, w):
    return transform(lambda h: f(h * w), rows(x))


def selected_inside(transform, f, x, w):
    return transform(lambda w: f((x * w)[x[:, 0] > 0]), w)


def all_static(transform, f, x, w):
    return transform(lambda w: f(x * w), w)


PLACES = {place.__name__: place for place in (closed_over, passed_in, selected_inside, all_static)}


def per_sample_gradients(x, w):
    h = rows(x)
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3, eps=0.1))
    weights = {"0.weight": w.outer(w).cos(), "0.bias": w, "1.weight": w * 2, "1.bias": w - 1}

    def loss(weights, row, label):
        return F.cross_entropy(functional_call(model, weights, (row[None],)), label[None])

    return vmap(grad(loss), (None, 0, 0))(weights, h, h.argmax(1))


def ensemble(x, w):
    h, model = rows(x), nn.Linear(3, 3)
    weights = {"weight": torch.stack([w.outer(w), w.diag()]), "bias": torch.stack([w, -w])}
    return vmap(lambda weights: functional_call(model, weights, (h,)))(weights)


def dual_weights(x, w):
    h = rows(x)
    return dual(lambda w: F.layer_norm(F.linear(h, w.outer(w).sin(), w), (3,), w).var(0), w)


def infinity_times_a_constant(x, w):
    h = rows(x)
    return jvp(lambda h: (h.masked_fill(h > 1, -torch.inf) * w).softmax(1), (h,), (h,))


def writes_through_views(x, w):
    def f(w):
        h = rows(x).clone()
        h[:, 1] *= w[0]
        h[1:].add_(w)
        return h.T

    return jvp(f, (w,), (w,)), dual(f, w), grad(total(f))(w), jacfwd(f)(w)


def tangent_of_another_layout(x, w):
    h = rows(x)
    return jvp(lambda h: h[1:].T.sin(), (h,), (h.T.contiguous().T,))


def tangent_brought_to_the_host(x, w):
    h = rows(x)
    return dual(lambda w: (h * w).cpu(), w), jvp(lambda w: (h * w).cpu(), (w,), (w,))


def gradient_through_the_host(x, w):
    h = rows(x)
    return grad(lambda w: (h * w).cpu().sin().sum())(w)


def numbers_read_inside(x, w):
    def f(w):
        h = (x * w)[x[:, 0] > 0]
        assert "0.8667" in repr(h)
        assert f"{h[0, 2]:.2f}" == "0.87"
        return h.sum() * len(h) / h.shape[0] * h.max().item() if h.sum() > 0 else h.mean()

    return grad(f)(w)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2

    jvp = backward


def users_function(x, w):
    h = rows(x)
    return hessian(lambda w: Cube.apply(h * w).sum())(w)


def made_dynamic_inside(x, w):
    def f(w):
        product = x * w
        return (symshape.dynamic(product, dim=0, max=8) if in_block() else product).mean(0)

    return grad(total(f))(w), jvp(f, (w,), (w,)), dual(f, w), vmap(f)(torch.stack([w, -w]))


def in_block():
    return type(torch.ones(2)[torch.ones(2) > 0].shape[0]) is not int


PROGRAMS = {
    program.__name__: program
    for program in (
        *(per_sample_gradients, ensemble, dual_weights, infinity_times_a_constant),
        *(writes_through_views, tangent_of_another_layout, tangent_brought_to_the_host),
        *(gradient_through_the_host, numbers_read_inside, users_function, made_dynamic_inside),
    )
}

# Each has a handler of ours above autograd.
COMPOSITES = {
    "var": lambda h: h.var(0) + h.std(),
    "scans": lambda h: h.cumprod(0) + h.cumsum(0),
    "prod": lambda h: h.prod(0),
    "layer_norm": lambda h: F.layer_norm(h, (3,)),
    "batch_norm": lambda h: F.batch_norm(h, None, None, training=True),
    "products": lambda h: torch.einsum("ij,ik->jk", h, h @ h.T @ h),
    "attention": lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None, :, :2]),
    "cross_entropy": lambda h: F.cross_entropy(h, h.argmin(1)),
    "reshaping": lambda h: torch.cat([h.T.reshape(-1), h.flatten()[1:]]),
    "index_select": lambda h: h.index_select(0, h.argmax(0)) * h.trace(),
    "two sizes": lambda h: h + h[h.shape[0] - 1 :],
}
