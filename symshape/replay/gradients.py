"""The backward pass of a caller who differentiates a captured function's results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from symshape._compat import core
from symshape._compat.core import Ctx, Kwargs, Result
from symshape._compat.names import aten
from symshape._compat.transforms import unobserved
from symshape._compat.trees import leaves, map_values
from symshape.dispatch.overloads import info_of
from symshape.dispatch.reentry import resumed
from symshape.errors import SymShapeError
from symshape.layouts.layout import dense
from symshape.replay.graphs import Segment, Values, inputs_of
from symshape.replay.tape import Entry, Ref, Tape
from symshape.runtime.capacity import capacities_of
from symshape.runtime.context import untracked
from symshape.runtime.log.source import Site, user_site
from symshape.tensors.padded.value import fit
from symshape.tensors.tensor import layout_of, unwrap, wrap_buffer

Build = Callable[[list[Entry], list[Ref]], list[Segment]]


class Backward:
    """Traced for all results at once. A graph is cut from that for each set that is used."""

    def __init__(self, results: dict[int, Tensor], inputs: Sequence[Tensor], tape: Tape) -> None:
        start = len(tape.entries)
        with untracked():
            given = [_cotangent_for(result, tape) for result in results.values()]
        with contextlib.ExitStack() as stack:
            for tensor in inputs:  # the caller's own backward runs their hooks
                stack.enter_context(core.hooks_off(tensor))
            grads = torch.autograd.grad(
                list(results.values()), inputs, [grad for grad, _ in given], allow_unused=True
            )
        self.results = list(results)  # their places among the leaves
        with core.no_functions():
            self.cotangents: dict[Ref, tuple[torch.Size, Kwargs]] = {
                ref: (data.shape, {"dtype": data.dtype, "device": data.device})
                for _, ref in given
                for data in [tape.outside.pop(ref)]
            }
            self.inputs = [x for x, grad in zip(inputs, grads) if grad is not None]
            self._grads = [tape.ref(grad) for grad in grads if grad is not None]
            self._entries, tape.entries = tape.entries[start:], tape.entries[:start]
            used = [ref for entry in self._entries for ref in inputs_of(entry)] + self._grads
            made = {ref for entry in self._entries for ref in leaves(entry.result, Ref)}
            self._memory = {ref: tape.memory_of(ref) for ref in (*used, *made, *self.cotangents)}
        self.saved = [
            ref for ref in dict.fromkeys(used) if ref not in made | self.cotangents.keys()
        ]
        self._graphs: dict[tuple[bool, ...], tuple[list[Segment], list[Ref | None]]] = {}
        self.build: Build

    def run(self, values: Values, grads: Sequence[Tensor | None]) -> Result:
        used = tuple(grad is not None for grad in grads)
        for (ref, (shape, kind)), grad in zip(self.cotangents.items(), grads):
            data = torch.zeros(shape, **kind) if grad is None else unwrap(grad).data
            values[ref] = fit(data, shape).contiguous()
        if used not in self._graphs:
            entries, wanted = self._without_unused(used)
            self._graphs[used] = self.build(entries, list(filter(None, wanted))), wanted
        segments, wanted = self._graphs[used]
        for segment in segments:
            segment(values)
        return [ref and values[ref] for ref in wanted]

    def _without_unused(self, used: Sequence[bool]) -> tuple[list[Entry], list[Ref | None]]:
        """Eager never computes what only unused results lead to, and zero times that may be NaN."""
        memory, entries = self._memory, list[Entry]()
        live: dict[Hashable, bool] = {memory[ref]: u for ref, u in zip(self.cotangents, used)}
        for entry in self._entries:
            inputs = [ref for ref in inputs_of(entry) if memory[ref] in live]
            is_live = any(live[memory[ref]] for ref in inputs)
            for ref in inputs if is_live else ():
                if not live[memory[ref]]:
                    entry = self._with_zeros(entry, ref, entries)
            changed = leaves((entry.result, _targets(entry)), Ref) if inputs else ()
            live.update({memory[ref]: is_live for ref in changed if ref in memory})
            entries.append(entry)
        return entries, [ref if live.get(memory[ref], True) else None for ref in self._grads]

    def _with_zeros(self, entry: Entry, ref: Ref, entries: list[Entry]) -> Entry:
        if ref in leaves(_targets(entry), Ref):
            entries.append(Entry(aten.zero_.default, (ref,), {}, None, entry.on_host))
            return entry
        zeros = Ref(-1 - len(entries))
        entries.append(Entry(aten.zeros_like.default, (ref,), {}, zeros, entry.on_host))
        args, kwargs = map_values(lambda v: zeros if v is ref else v, (entry.args, entry.kwargs))
        return entry._replace(args=args, kwargs=kwargs)


def _targets(entry: Entry) -> Result:
    written = info_of(entry.op).written if isinstance(entry.op, core.OpOverload) else ()
    return [entry.args[at] if at < len(entry.args) else entry.kwargs[name] for at, name in written]


def _cotangent_for(result: Tensor, tape: Tape) -> tuple[Tensor, Ref]:
    """A stand-in for the gradient of ``result``, and the place of its padded data."""
    layout = dense(layout_of(result).sizes)
    with unobserved():
        data = torch.zeros(capacities_of(layout.sizes), dtype=result.dtype, device=result.device)
    return (wrap_buffer(data, layout) if layout.symbols else data), tape.ref(data)


class Replayed(torch.autograd.Function):
    """Joins results that are already computed to the graph that gives their gradients."""

    @staticmethod
    def forward(
        ctx: Ctx, backward: Backward, values: Values, results: list[Tensor], *inputs: Tensor
    ) -> Result:
        saved = {ref: values[ref] for ref in backward.saved}
        ctx.graph, ctx.others = (
            backward,
            {r: v for r, v in saved.items() if not isinstance(v, Tensor)},
        )
        ctx.refs = [ref for ref in saved if ref not in ctx.others]
        ctx.save_for_backward(*(saved[ref] for ref in ctx.refs))
        ctx.inputs, ctx.site = inputs, user_site()
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor | None) -> Result:
        values = dict(zip(ctx.refs, ctx.saved_tensors)) | ctx.others
        with torch.no_grad(), resumed(grads), untracked(), core.no_autocast():
            found = ctx.graph.run(values, grads)
        if torch.is_grad_enabled():
            sources = [*ctx.inputs, *(grad for grad in grads if grad is not None)]
            found = [
                grad if grad is None else _Last.apply(ctx.site, grad, *sources) for grad in found
            ]
        return None, None, None, *found


class _Last(torch.autograd.Function):
    """A gradient that was made with ``create_graph``, and has no graph."""

    @staticmethod
    def forward(ctx: Ctx, site: Site, grad: Tensor, *sources: Tensor) -> Tensor:
        ctx.site = site
        return grad.clone()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Result:
        raise SymShapeError(
            f"{ctx.site} calls a captured function, and a second derivative goes through it.\n"
            "Take the first derivative inside the function, or use symshape.track."
        )
