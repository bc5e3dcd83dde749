"""An optimizer's step, which no failed check may reach and after which symbols count from 0."""

from __future__ import annotations

from symshape._compat.core import Argument, OpOverload, Result
from symshape._compat.names import Namespace
from symshape.dispatch.reentry import new_scope
from symshape.dispatch.registry import intercept
from symshape.runtime.checks import read_checks
from symshape.runtime.context import here


@intercept(Namespace("profiler")._record_function_enter_new)
def before_step(op: OpOverload, name: str, *args: Argument) -> Result:
    """Every optimizer announces its step to the profiler. A hook would outlast the block."""
    context = here()
    if context.in_block and name.startswith("Optimizer.step#"):
        read_checks()
        context.scope.drop_computed()
        context.scope = new_scope(context.options)
    return NotImplemented
