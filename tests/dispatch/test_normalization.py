"""Handlers take what torch's own signatures say, however a call is spelt."""

import ast
import inspect
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import symshape.ops  # noqa: F401
from symshape._compat import signatures
from symshape.dispatch import normalization
from symshape.dispatch.registry import FUNCTIONS, REGISTRY
from tests.ops.support import Case, check, table

ALIASES = {proper: alias for alias, proper in normalization.NUMPY_NAMES.items()}


def calls(signature, least):
    """Each argument stands for itself by its name: all of them, or the required and one more."""
    parameters = list(signature.parameters.values())
    required = [p for p in parameters if p.default is p.empty]
    for given in (
        parameters,
        *([p for p in parameters if p in (*required, q)] for q in parameters),
    ):
        leading = itertools.takewhile(
            lambda pair: pair[0] is pair[1] and pair[0].kind != pair[0].KEYWORD_ONLY,
            zip(given, parameters),
        )
        names, most = [p.name for p in given], len(list(leading))
        for count in range(most if least is None else least, most + 1):
            yield tuple(names[:count]), {name: name for name in reversed(names[count:])}


def disagreements(handler, skipped, signature, args, kwargs, overloads=()):
    """Arguments that land on another's parameter, and defaults that are not torch's."""
    own = inspect.signature(handler)
    bound = own.bind(*[None] * skipped, *args, **kwargs).arguments
    theirs = signature.parameters
    for at, (name, parameter) in enumerate(list(own.parameters.items())[skipped:]):
        value = bound.get(name)
        if isinstance(value, str) and value != name and name in theirs and name != "input":
            yield f"{name} gets {value}"
        elif name not in bound and parameter.default is not parameter.empty:
            places = [p for p in theirs.values() if p.kind != p.KEYWORD_ONLY]
            by_place = parameter.kind != parameter.KEYWORD_ONLY and at < len(places)
            by_place &= not any(name in overload.parameters for overload in overloads)
            twin = theirs.get(name) or (places[at] if by_place else None)
            if (
                twin
                and twin.default is not twin.empty
                and not same(parameter.default, twin.default)
            ):
                yield f"{name} defaults to {parameter.default}, not {twin.default}"


def same(ours, theirs):
    if isinstance(theirs, list):  # an empty one means none, and a number stands for all entries
        return theirs == list(ours) if isinstance(ours, tuple) else set(theirs) <= {ours}
    return ours == theirs or (ours, theirs) in ((torch.contiguous_format, 0), (torch.int64, 4))


def is_left_to_torch(signature):
    """Named dimensions, and a result in another dtype, which only CUDA has."""
    return "out_dtype" in signature.parameters or any(
        "str" in p.annotation and "dim" in p.name for p in signature.parameters.values()
    )


def test_function_handlers_take_every_spelling_of_every_overload():
    faults, checked = set(), 0
    for func, handlers in FUNCTIONS.items():
        overloads = signatures.of_function(func)
        for signature in itertools.filterfalse(is_left_to_torch, overloads):
            for args, kwargs in calls(signature, int(inspect.ismethoddescriptor(func))):
                aliased = {ALIASES.get(name, name): value for name, value in kwargs.items()}
                for named in (kwargs, *[aliased] * (len(aliased) == len(kwargs))):
                    able, *call = normalization.normalized(func, handlers, args, named)
                    assert sorted([*call[0], *call[1].values()]) == sorted([*args, *kwargs])
                    found = [] if able == handlers else [f"cannot take {call}"]
                    for handler in able:
                        found += disagreements(handler, 1, signature, *call, overloads)
                    faults |= {f"{func.__name__}: {fault}" for fault in found}
                    checked += 1
    assert checked > 3000
    assert not faults, "\n".join(sorted(faults))


def test_rules_take_what_their_schemas_declare():
    """The dispatcher passes by position all that it can, and drops trailing defaults."""
    faults, checked = set(), 0
    for info, entry in list(REGISTRY.items()):
        signature = signatures.of_op(info.op)
        handlers = [(h, kind) for kind, found in entry.handlers.items() for h in found]
        handlers += [(entry.annotate, "annotation")] if entry.annotate else []
        for handler, kind in handlers if info.name.startswith("aten::") else ():
            skipped = int(kind != "decomposition")
            for args, kwargs in calls(signature, None):
                if any(
                    signature.parameters[n].kind != inspect.Parameter.KEYWORD_ONLY for n in kwargs
                ):
                    continue
                try:
                    found = list(disagreements(handler, skipped, signature, args, kwargs))
                except TypeError as error:
                    found = [error]
                faults |= {f"the {kind} of {info.op}: {fault}" for fault in found}
                checked += 1
    assert checked > 1000
    assert not faults, "\n".join(sorted(faults))


def handovers():
    """Each of torch's Python functions that calls a mode, with its source and that call."""
    for owner in (torch.functional, F, torch.Tensor, torch.nn.init, torch.autograd):
        inside = owner.backward if owner is torch.Tensor else owner
        for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(inside)))):
            if isinstance(node, ast.FunctionDef) and hasattr(owner, node.name):
                for call in ast.walk(node):
                    if isinstance(call, ast.Call) and "handle_torch_f" in ast.unparse(call.func):
                        yield getattr(owner, node.name), node, call


def test_all_that_python_functions_pass_or_forget_reaches_their_handlers():
    forgotten = {}
    for func, node, call in handovers():
        keywords = [keyword.arg for keyword in call.keywords]
        if None in keywords or node.name == "einsum":  # these repack their arguments first
            continue
        passed = [*call.args[2:], *call.keywords]
        earlier = (
            n for n in ast.walk(node) if isinstance(n, ast.Assign) and n.lineno < call.lineno
        )
        passed += [assignment.value for assignment in earlier]  # passed under another name
        used = {n.id for value in passed for n in ast.walk(value) if isinstance(n, ast.Name)}
        for name in {a.arg for a in (*node.args.args, *node.args.kwonlyargs)} - used:
            forgotten[func] = name
            keywords.append(name)
        for handler in FUNCTIONS.get(func, ()):
            assert normalization.takes(inspect.signature(handler), len(call.args) - 1, keywords), (
                func
            )
    assert F.l1_loss in forgotten or torch.__version__ > "2.14"
    assert forgotten.items() <= normalization.OMITTED.items()


def chain_into(x, w):
    out = w.new_empty(3, 3)
    torch.chain_matmul(w.detach(), w.detach(), w.detach(), out=out)
    return out


CASES = {
    "numpy's names": Case(
        lambda x: (
            *torch.tensor_split(x, axis=1, sections=2),
            *torch.chunk(a=x, axis=1, chunks=3),
            torch.matmul(x2=x, x1=x.T),
            torch.cumsum(axis=0, x=x),
            torch.prod(x, keepdims=True, axis=0),
        )
    ),
    "names that are a function's own": Case(
        lambda x: (torch.trapezoid(x=x * 2, y=x, axis=0), torch.cosine_similarity(x2=x, x1=x + 1))
    ),
    "all by keyword": Case(
        lambda x, w: (
            torch.add(other=x[:1], input=x, out=None),
            F.linear(weight=w, input=x),
            torch.reshape(shape=(-1,), input=x),
            x.where(other=w[0], condition=x > 0),
        ),
        (3,),
        (2, 3),
    ),
    "numpy's integers": Case(
        lambda x: (
            x.var(np.int64(0), correction=0),
            x.flatten(np.int32(0)),
            *x.tensor_split(np.int64(2)),
        )
    ),
    "legacy reductions": Case(
        lambda x, w: [
            F.binary_cross_entropy(x.sigmoid(), (x > 0).float(), w.detach(), **flags)
            for flags in ({"reduce": 0}, {"size_average": 0}, {"reduction": "elementwise_mean"})
        ],
        (3,),
        (3,),
    ),
    "forgotten arguments": Case(
        lambda x, w: (F.l1_loss(x, x * 2, weight=x.exp(), reduction="sum"), chain_into(x, w)),
        (3,),
        (3, 3),
    ),
}


@table(CASES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_matches_eager_with_no_sync(case, device):
    check(case, {"device": device, "padding": "bound"})
