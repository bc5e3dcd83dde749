"""What eager checks: proved, or checked on the host if it knows, or left to a flag on the device.

``require`` states a condition on sizes, and ``require_all`` one on a tensor's values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Argument
from symshape.backends import traits
from symshape.backends.traits import backend_of
from symshape.errors import CheckError
from symshape.runtime.context import current_site, here, settle, untracked
from symshape.runtime.handlers import would_catch
from symshape.runtime.log.remedies import CAUGHT
from symshape.runtime.pending import REMEDY, Failure, Pending, read_checks
from symshape.runtime.sizes import device_value, fetch, is_on_host, to_term, was_read
from symshape.runtime.syncs import peek, sync
from symshape.symbolic import terms
from symshape.symbolic.terms import Condition, Term

_NARROW = torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16
_ASSUMED = "Loosen the assumption, or change the data so that it holds."


def require(
    condition: Condition | torch.SymBool,
    message: str | Callable[[], str],
    error: type[Exception] = RuntimeError,
) -> None:
    """Raise ``error`` now if ``condition`` cannot hold, or ``CheckError`` if it proves false."""
    if condition is True:
        return
    fact = to_term(condition)
    answer = here().scope.prove(fact)
    if answer:
        return
    message = message if isinstance(message, str) else message()
    if answer is False:
        read_checks()  # the proof may rest on one that failed
        raise error(message)
    # A fact about a value that was read would change capacities from step to step.
    learn = not was_read(fact) or _relates_inputs(fact)
    if not (_is_immediate() or was_read(fact)) and would_catch(error):
        sync(CAUGHT, fact.symbols, is_on_host(fact), is_routine=True)
        peek(fact)
        learn = False
    _check_fact(fact, message, learn, error=error)


def _relates_inputs(fact: Term) -> bool:
    """As when two tensors that came from the host have one length, which will be so again."""
    return len(fact.symbols) > 1 and here().scope.is_auto(fact.symbols)


def require_fits(number: Term, dtype: torch.dtype) -> None:
    """As eager does when it converts a number. A negative one may wrap into an unsigned dtype."""
    if dtype in _NARROW and number.kind is not bool:
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        fits = terms.all_of(number >= int(limits.min or -limits.max), number <= int(limits.max))
        if dtype.is_floating_point and number.kind is float:  # an infinity is no overflow
            fits = terms.any_of(fits, terms.opaque("fabs", number) >= sys.float_info.max)
        require(fits, f"value cannot be converted to type {dtype} without overflow")


def require_all(passed: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raise ``CheckError`` unless all of ``passed`` is true, before anything reaches the host."""
    if backend_of(passed.device).has_values:
        failure = Failure(current_site(), message, eager=error)
        if not (_is_immediate() or would_catch(error)):
            return _defer(passed.all(), failure)
        if not _is_immediate():
            sync(CAUGHT, on_host=passed.is_cpu, is_routine=True)
        read_checks()  # earlier ones, which are not this handler's
        try:
            _defer(passed.all(), failure)
            read_checks()
        except CheckError:
            raise failure.error() from None
    return None


def _check_fact(
    fact: Term,
    message: str,
    learn: bool,
    remedy: str = REMEDY,
    error: type[Exception] = RuntimeError,
) -> None:
    """Check a condition that the prover cannot decide."""
    context, scope = here(), here().scope
    used = scope.used_by(fact)
    where = traits.most_static(variable.value.device for variable in used)
    if not backend_of(where).has_values:
        pass
    elif _is_immediate() or all(variable.known is not None for variable in used):
        names = sorted(fact.symbols)
        for name in names:
            if scope.variables[name].known is None:
                fetch(name)
        if not scope.on_host(fact):
            read_checks()
            told = ", ".join(f"{name} = {fetch(name)}" for name in names)
            details, symbols = f"It needs {fact}, but {told}.", scope.described(fact.symbols)
            raise Failure(current_site(), message, details, remedy, error, symbols).error()
    elif context.engine and context.engine.is_deferring:  # as for `assume`, or in `1 / n`
        with core.without_function_mode(context.engine):
            return context.engine.call(_check_fact, (fact, message, learn, remedy, error), {})
    else:
        with untracked():
            passed = device_value(fact, where)
        details, symbols = f"It needs {fact}.", scope.described(fact.symbols)
        context.state[Pending].facts[fact] = None
        _defer(passed, Failure(current_site(), message, details, remedy, error, symbols))
    if learn:
        scope.learn(fact)


def _defer(passed: Tensor, failure: Failure) -> None:
    settle()
    context = here()
    with untracked():
        context.state[Pending].add(passed, failure)
    context.recorder.check(failure.site, failure.message)
    if _is_immediate():
        read_checks()


def _is_immediate() -> bool:
    context = here()
    return not context.in_block or context.options.checks == "immediate"


def assume(fact: Argument) -> None:
    scope, message = here().scope, f"the assumption {fact} is false"
    answer, symbols = scope.prove(fact), terms.symbols_of([fact])
    if answer is False:
        read_checks()
        raise Failure(current_site(), message, scope.describe(symbols), _ASSUMED).error()
    if answer is None:
        _check_fact(fact, message, learn=True, remedy=_ASSUMED)
        scope.restate_bounds(symbols)
