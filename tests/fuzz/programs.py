"""Random programs, as source text. Each line is chosen by looking at what eager has so far."""

import json
import math
import warnings

import numpy as np
import torch

MODULES = {"torch": torch, "np": np, "json": json}


# The ways by which a size comes back, through Python and numpy.
_TRIPS = [
    *["{}"] * 12,
    *("np.int64({})", "int(np.float32({}))", "len(range({}))", "json.loads(json.dumps(int({})))"),
]


class Writer:
    """Grows a program line by line, keeping the lines that eager accepts."""

    compares_layouts = True
    spare = 1  # how many times longer than needed a mask's literal is

    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self.names = []
        self.scope = MODULES | {"device": "cpu"}
        self.dynamic = False
        self.wild = False  # a symbolic as_strided has left some order of strides open
        self.loose = set()  # names whose offset derives from a stride that the contract leaves free

    def emit(self, line):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                exec(line, self.scope)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, UserWarning):
            return False
        self.lines.append(line)
        return True

    def define(self, expression, parent=None):
        name = f"t{len(self.names)}"
        if not expression or not self.emit(f"{name} = {expression}"):
            return
        if self.scope[name].numel() > 600 or self.scope[name].dim() > 5:
            self.lines.pop()
            return
        self.names.append(name)
        if parent and (parent in self.loose or self.has_free_stride(parent, name)):
            self.loose.add(name)

    def has_free_stride(self, parent, name):
        old, new = self.scope[parent], self.scope[name]
        return not new.numel() and (1 in old.shape or 0 in old.shape)

    def pick(self):
        name = self.rng.choice(self.names[-3:] if self.rng.random() < 0.7 else self.names)
        return name, self.scope[name]

    def base(self, shape=None):
        shape = shape or [self.rng.randint(1, 5) for _ in range(self.rng.randint(1, 3))]
        values = self.rng.sample(range(-99, 100), math.prod(shape))
        self.define(
            f"torch.tensor({values}, dtype=torch.float32).view({shape}).to(device, copy=True)"
        )

    def begin(self):
        select(self)

    def number(self, low, high):
        """A constant, or now and then an expression in some tensor's size."""
        name, tensor = self.pick()
        value = self.rng.randint(low, max(low, high))
        if tensor.dim() and self.rng.random() < 0.25:
            dim = self.rng.randrange(tensor.dim())
            size = self.rng.choice(_TRIPS).format(f"{name}.shape[{dim}]")
            return f"{size} + {value - tensor.shape[dim]}"
        return str(value)

    def is_degenerate(self, x):
        """Eager's choice between view and copy, or of a stride order, turns on a size of 0 or 1."""
        return not x.numel() or (self.dynamic and 1 in x.shape) or (self.wild and x.dim() > 1)


def select(w):
    name, x = w.pick()
    if not x.dim() or w.is_degenerate(x):
        return
    w.dynamic = True
    dim = w.rng.randrange(x.dim())
    density = w.rng.choice([0, 0.3, 0.6, 0.8, 0.8, 1])
    flags = [w.rng.random() < density for _ in range(8 * x.shape[dim])]
    flags = flags[: x.shape[dim] * w.spare]
    mask = f"torch.tensor({flags}, device=device)[:{name}.shape[{dim}]]"
    limit = w.rng.randint(-100, 60)
    options = [f"{name}[{':, ' * dim}{mask}]"] * 4
    options += [f"{name}[{name} > {limit}]", f"({name} > {limit}).nonzero().float()"]
    w.define(w.rng.choice(options))


def _factors(rng, n):
    sizes = []
    while n > 1 and len(sizes) < 2:
        sizes.append(rng.choice([d for d in range(1, n + 1) if n % d == 0]))
        n //= sizes[-1]
    sizes.insert(rng.randint(0, len(sizes)), -1)
    return sizes


def view(w):
    rng, (name, x) = w.rng, w.pick()
    rank = x.dim()
    dim, other = (rng.randrange(-rank, rank) if rank else 0 for _ in range(2))
    size = x.shape[dim] if rank else 1

    def bound():
        return rng.choice(["", w.number(-size - 1, size + 1)])

    def strided():
        length, axes = x.untyped_storage().nbytes() // 4, rng.randint(0, 3)
        sizes = ", ".join(w.number(0 if rng.random() < 0.1 else 1, 3) for _ in range(axes))
        strides = ", ".join(w.number(0, length // 3) for _ in range(axes))
        offset = rng.choice([w.number(0, length // 2), "None"])
        if (offset == "None" and name in w.loose) or w.is_degenerate(
            x._base if x._is_view() else x
        ):
            return None
        w.wild |= "shape" in sizes + strides
        return f".as_strided([{sizes}], [{strides}], {offset})"

    options = [
        lambda: f"[{':, ' * (dim % max(rank, 1))}{bound()}:{bound()}:{rng.choice([1, 1, 2, 3])}]",
        lambda: f"[{':, ' * (dim % max(rank, 1))}{rng.randint(0, 1)}:]",
        lambda: f".select({dim}, {w.number(-size, size - 1)})",
        lambda: f".narrow({dim}, {w.number(0, size // 2)}, {w.number(0, size // 2 + 1)})",
        lambda: f".transpose({dim}, {other})",
        lambda: f".permute({rng.sample(range(rank), rank)})",
        lambda: f".unsqueeze({dim})",
        lambda: f".squeeze({dim})",
        lambda: f".unsqueeze(0).expand([{w.number(1, 3)}] + {[-1] * rank}).movedim(0, {dim})",
        lambda: f".diagonal({rng.randint(-2, 2)}, {dim}, {other})",
        lambda: f".unfold({dim}, {rng.randint(1, 3)}, {rng.randint(1, 3)})",
        lambda: f".split({rng.randint(1, 3)}, {dim})[{rng.randint(-1, 1)}]",
        lambda: f".chunk({rng.randint(1, 3)}, {dim})[{rng.randint(-1, 1)}]",
        lambda: f".tensor_split({rng.randint(1, 3)}, {dim})[{rng.randint(-1, 1)}]",
        lambda: f".unbind({dim})[{rng.randint(-1, 1)}]",
        lambda: f".view({_factors(rng, x.numel())})",
        lambda: f".unflatten({dim}, {_factors(rng, size)})",
        lambda: None if w.is_degenerate(x) else f".reshape({_factors(rng, x.numel())})",
        lambda: None if w.is_degenerate(x) else f".flatten({min(dim, other)})",
        lambda: None if w.is_degenerate(x) else ".contiguous()",
        lambda: ".detach()",
        strided,
        strided,
    ]
    if suffix := rng.choice(options)():
        w.define(name + suffix, parent=name)


def _overlaps_itself(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() < x.numel()


def write(w):
    rng, (name, x) = w.rng, w.pick()
    value = rng.randint(-9, 9)
    options = [f"{name}.fill_({value})"]
    if not _overlaps_itself(x):
        options += [
            f"{name}.add_({value})",
            f"{name}.copy_(torch.arange({name}.numel(), device=device).view({name}.shape))",
            f"{name}[{name} > {value}] = {value}",
            f"{name}[{name} < {value}] *= -1",
            f"{name}[..., {w.number(-2, 2)}] = {value}",
            f"{name}[..., {w.number(-2, 2)}] = {name}.detach().sum()",
            f"{name} += {w.pick()[0]}.clone()",
            f"torch.neg({name}.clone(), out={name})",
        ]
    w.emit(rng.choice(options))


def compute(w):
    rng, (name, x), (other, y) = w.rng, w.pick(), w.pick()
    if not x.dim() or (w.is_degenerate(x) and sum(size > 1 for size in x.shape) > 1):
        return
    dim = rng.randrange(x.dim())
    options = [
        f"{name} * 2 + 1",
        f"{name}.abs()",
        f"{name}.clone()",
        f"{name}.clamp(-50, 50)",
        f"{name} + {name}.numel()",
        f"{name}.sum({dim}, keepdim={rng.random() < 0.5})",
        f"{name}.sum()",
        f"{name}.amax({dim})",
        f"({name}.mean({dim}) * {name}.size({dim})).round()",
        f"{name}.cumsum({dim})",
        f"{name}.flip({dim})",
        f"{name}.roll(1, {dim})",
        f"{name}.sort(dim={dim}, stable=True).values",
        f"{name}.clamp(-9, 9) @ {name}.clamp(-9, 9).mT",
        f"torch.where({name} > 0, {name}, -{name})",
    ]
    if not w.is_degenerate(x):  # pad picks its memory format by the strides of size-1 dimensions
        options.append(f"torch.nn.functional.pad({name}, ({w.number(0, 2)}, 1))")
    if not w.is_degenerate(y) and not w.is_degenerate(x):
        options += [f"{name} - {other}", f"torch.cat([{name}, {other}], {dim})"] * 3
    w.define(rng.choice(options))


def variant(w):
    """Other dtypes and spellings. A result's dtype shows in the values of the tensor it makes."""
    rng, (name, x) = w.rng, w.pick()
    if not x.dim() or w.is_degenerate(x):
        return
    dim, size = rng.randrange(x.dim()), f"{name}.size(axis=0)"
    dtype = rng.choice(["uint8", "int32", "int64", "float64", "bool"])
    cast = f"{name}.detach().nan_to_num().clamp(0, 9).round().to(torch.{dtype}, non_blocking=True)"
    twins = rng.sample(["2", "2.0", "True", size, f"{size} / 1", f"{size} * 1.0", "np.int64(2)"], 2)
    options = [[f"{cast} {sign} ({number})" for number in twins] for sign in ("+", "*", ">")] + [
        [f"{cast}.sum(axis={dim}, keepdims=True)"],
        [f"{cast}.cumsum(axis={dim})"],
        [f"torch.add({cast}, {size}, out={name}.new_empty(0))"],
        [f"{name}[torch.arange({size}, dtype=torch.int32, device=device).flip(0)]"],
        [f"{name}.new({name}.size()).fill_({size})"],
    ]
    for result in rng.choice(options):
        w.define(f"(r := {result}).float() + r.element_size() / 8 + r.is_floating_point()")


def view_chain(rng):
    """Views, ``as_strided`` and writes. Also returns how many lines precede the block."""
    w = Writer(rng)
    w.base()
    for _ in range(rng.choice([0, 0, 1, 2])):
        view(w)
    forgettable = (".detach", ".reshape", ".flatten", ".contiguous")  # the docs list these
    early = next(
        (n for n, line in enumerate(w.lines) if any(f in line for f in forgettable)), len(w.lines)
    )
    for _ in range(rng.choice([0, 1, 1, 2])):
        select(w)
    for _ in range(rng.randint(2, 8)):
        rng.choice([view, view, write])(w)
    return w, early


def _steps(w, steps, differentiable):
    for _ in range(w.rng.randint(3, 9)):
        w.rng.choice(steps)(w)
    if differentiable:
        total = " + ".join(f"({name} * {name}.detach().sin()).sum()" for name in w.names[-3:])
        w.define(f"torch.autograd.grad({total}, leaf)[0].contiguous() * 1")
    return w, 1


def _differentiate(w):
    w.emit("leaf = t0.requires_grad_()")
    w.names.clear()
    w.define("leaf * 1")


def whole_program(rng, writer=Writer):
    """Selections, views, writes, arithmetic and reductions, and the gradient of it all."""
    w = writer(rng)
    w.base()
    if differentiable := rng.random() < 0.6:
        _differentiate(w)
    w.begin()
    return _steps(
        w, [select, view, view, write, compute, compute, compute, variant], differentiable
    )


def reshape(w):
    name, x = w.pick()
    if not w.is_degenerate(x):
        options = [".reshape(-1)", ".contiguous()", ".view(-1)", ".flatten(-2)", ".mT.flatten(-2)"]
        w.define(name + w.rng.choice(options), parent=name)


def one_row_program(rng):
    """A ``reshape`` or ``contiguous`` that may be a view by a size of 1, and writes to both."""
    w = Writer(rng)
    w.compares_layouts, w.dynamic = False, True
    w.base([rng.randint(2, 4) for _ in range(rng.randint(2, 3))])
    if differentiable := rng.random() < 0.5:
        _differentiate(w)
    name, x = w.pick()
    dim, count = rng.randrange(x.dim()), rng.choice([1, 1, 1, 2, 4])
    mask = f"torch.arange({x.shape[dim]}, device=device) < {count}"
    w.define(f"{name}[{':, ' * dim}{mask}].contiguous() * 1")
    cuts = [
        "",
        ".mT",
        "[..., :2]",
        "[..., 1:]",
        "[:, :1]",
        ".transpose(0, 1)",
        f"[:, :{w.names[-1]}.size(0)]",
    ]
    w.define(w.names[-1] + rng.choice(cuts) + rng.choice(cuts))
    source = w.names[-1]
    for _ in range(rng.randint(1, 2)):
        w.define(
            source + rng.choice([".reshape(-1)", ".contiguous()", ".flatten(0, 1)", ".flatten(-2)"])
        )
    for _ in range(rng.randint(1, 3)):
        target = rng.choice(w.names[-4:])
        w.emit(target + rng.choice(["", "[-1]"]) + rng.choice([".mul_(3)", ".add_(2)"]))
    if differentiable:
        total = " + ".join(f"({name} * {name}.detach().sin()).sum()" for name in w.names[-4:])
        w.define(f"torch.autograd.grad({total}, leaf)[0]")
    return w, 1


def by_rows(w):
    rng, (name, x), (other, _) = w.rng, w.pick(), w.pick()
    if x.dim() != 2 or w.is_degenerate(x):
        return
    width, dim, small = x.shape[1], rng.randrange(-2, 2), f"({name} / 16).sin()"
    ramp, labels = f"torch.arange({width}.0, device=device)", f"{name}[:, 0].long() % {width}"
    matrix = f"(leaf.flatten()[:2] * {ramp}[:, None] / 16).cos()"
    reduction = rng.choice(["none", "sum", "mean"])
    options = [
        f"{small}.{rng.choice(['softmax', 'log_softmax'])}({dim})",
        f"{name}.mean({dim}, keepdim=True)",
        f"{name} * {ramp} - {other}",
        f"{name}.double().masked_fill({name} > 3, 1).float()",
        f"{small} @ {matrix}",
        f"{small}.T.mm(({other} / 16).sin())",
        f"torch.addmm(leaf.flatten()[:2], {small}, {matrix})",
        f"torch.nn.functional.linear({small}, {matrix}.T.contiguous())",
        f"torch.layer_norm({small}, [{width}], {matrix}[:, 0], eps=0.1)",
        f"torch.nn.functional.cross_entropy({small}, {labels}, reduction='{reduction}')",
    ]
    if rng.random() < 0.2:
        w.emit(
            f"{name}.{rng.choice(['add_', 'sub_'])}({rng.choice([ramp, other + '.detach() * 1'])})"
        )
    else:
        w.define(rng.choice(options))


def stack_program(rng):
    """Work on the rows of a stack that was flattened across a dynamic dimension."""
    w = Writer(rng)
    w.base([rng.randint(2, 3), *(rng.randint(2, 4) for _ in range(rng.randint(2, 3)))])
    _differentiate(w)
    w.dynamic, rank = True, w.scope["t0"].dim()
    for dim in {1, rng.randrange(rank)}:
        flags = [at < 2 or rng.random() < 0.5 for at in range(w.scope["t0"].shape[dim])]
        w.define(f"{w.names[-1]}[{':, ' * dim}torch.tensor({flags}, device=device)].contiguous()")
    w.define(f"{w.names[-1]}.flatten(0, {rng.randint(1, rank - 2)}).flatten(1)")
    w.define(f"{w.names[-1]} + 1")
    return _steps(w, [*[by_rows] * 6, view, write, compute], differentiable=True)


def window_program(rng):
    """Results on windows one step apart, whose order of strides turns on how many there are."""
    w = Writer(rng)
    w.base([rng.randint(5, 8), *rng.choice([[], [], [2], [5]])])
    if differentiable := rng.random() < 0.4:
        _differentiate(w)
    w.dynamic = True
    flags = [rng.random() < 0.85 for _ in w.scope["t0"]]
    w.define(f"t0[torch.tensor({flags}, device=device)]")
    for _ in range(rng.choice([1, 1, 1, 2])):
        shape = w.scope[w.names[-1]].shape
        dim = max(range(len(shape)), key=lambda d: shape[d] + 3 * rng.random())
        length = rng.randint(2, max(2, shape[dim] - 1))
        w.define(f"{w.names[-1]}.unfold({dim}, {length}, 1){rng.choice(['', '', '.mT'])}")
    if not w.is_degenerate(w.scope[w.names[-1]]):
        w.define(w.names[-1] + rng.choice([" * 2", ".clone()", ".flip(0)"]))
    return _steps(w, [view, reshape, write, compute], differentiable)
