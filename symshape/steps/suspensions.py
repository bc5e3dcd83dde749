"""Stretches whose step has ended before their backward: going on with one, or making it real."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from symshape._compat import core
from symshape.errors import SymShapeError
from symshape.runtime.context import Context, active, local
from symshape.runtime.log.source import user_site
from symshape.runtime.pending import Pending
from symshape.steps import flushing, replaying
from symshape.steps.stretch import Stretch
from symshape.steps.stretches import Stretches
from symshape.tensors.placeholder import Placeholder


class Suspensions(Stretches):
    def take_up_all(self, tensors: Sequence[Tensor]) -> bool:
        """Deal with placeholders of other stretches. Whether one of those is now the open one."""
        others = {x._stretch for x in tensors if type(x) is Placeholder} - {self.stretch}
        if not others:
            return False
        self.settle()
        stretch, *rest = others
        assert isinstance(stretch, Stretch)
        with self.working():
            is_free = not (rest or self.held or self.context.state[Pending].facts)
            if is_free and stretch.may_go_on():
                stretch.owner, stretch.witnesses, stretch.has_departed = self, None, False  # type: ignore[assignment]
                stretch.flushed = None
                self.stretch, self.context.scope, self.is_paused = stretch, stretch.scope, False
                self.steps.has_worked = True
        if self.stretch:
            self.begin()  # type: ignore[attr-defined]
        else:
            for other in others:
                other.realize()
        return True

    def value_of(self, tensor: Placeholder) -> Tensor:
        """A real tensor to read in place of one whose stretch is not this block's."""
        stretch = tensor._stretch
        assert isinstance(stretch, Stretch)
        if stretch.witnesses is None:
            stretch.realize()
            return tensor
        (flush, values), outer = stretch.flushed, self.context.scope
        with self.working(), flushing.plainly():
            self.context.scope = stretch.scope
            try:
                maker = flushing.Maker(stretch, flush, values)
                return maker.read(flush.kept[tensor._slot], flush.histories.get(tensor._slot))
            finally:
                self.context.scope = outer

    def realize(self, stretch: Stretch) -> None:
        with self.lock:
            if stretch is self.stretch:
                return self.make_real("a tensor is needed for real")
            if stretch.witnesses is None:
                raise SymShapeError(
                    f"{user_site()} uses the result of a call that came after one that failed."
                )
            if (context := active()) and context.engine:
                context.engine.settle()
            context = Context(stretch.scope, in_block=True)
            outer, local.context = local.context, context
            try:
                with core.no_functions():
                    if stretch.is_stale():
                        flushing.without_history(stretch)
                    else:
                        with stretch.unflipped():
                            replaying.replay(stretch, context)
            finally:
                local.context = outer
                stretch.close()
        return None
