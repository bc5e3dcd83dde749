"""Training the Llama on lengths with a long tail, beside padding each to a power of two by hand."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks import llama
from benchmarks.measuring import Times, apart, beside, finish, print_table

Job = tuple[list[Times], list[Times]]  # each step by hand, and each of the other way
_CHECKED, _COMPARED = 40, 100  # steps, after which training has blown rounding errors up


def race(model: nn.Module, trainer: Callable, way: str, rows: int, count: int) -> Job:
    """The two take turns on each batch, and have to follow eager's losses and each other's."""
    batches = [llama.make_batch(at, rows, n) for at, n in enumerate(llama.lengths(count))]
    wanted = list(map(llama.trainer(model, "cpu"), batches[:_CHECKED]))
    steps = [llama.WAYS[name](trainer(model)) for name in (llama.BY_HAND, way)]
    job = [Times() for _ in batches], [Times() for _ in batches]
    for at, batch in enumerate(batches):
        losses = []
        for step, times in zip(steps, job):
            with times[at].measuring():
                losses.append(step(batch))
                finish()
        if at < _COMPARED:
            torch.testing.assert_close(*(loss.cpu() for loss in losses), rtol=1e-4, atol=1e-4)
        if at < _CHECKED:
            torch.testing.assert_close(losses[1].cpu(), wanted[at], rtol=1e-3, atol=1e-3)
    return job


def summary(title: str, jobs: dict[str, Job], *spans: range) -> dict[str, float]:
    """A span leaves out the steps in which either compiled. The whole job has them."""
    rows, figures = [], {}
    for way, job in jobs.items():
        compiles = [sum(step.compiles for step in steps) for steps in job]
        times = {"whole job": [sum(step.median for step in steps) for steps in job]}
        for span in spans:
            warm = [at for at in span if not any(steps[at].compiles for steps in job)]
            means = [1e3 * statistics.mean(steps[at].median for at in warm) for steps in job]
            times[f"steps {span.start} to {span.stop}"] = means
        rows.append((way, *(beside(*pair) for pair in (compiles, *times.values()))))
        figures |= {f"{title}, {way}: {what}": b / a for what, (a, b) in times.items()}
    headings = (f"mean ms, steps {span.start} to {span.stop}" for span in spans)
    print_table((title, "compiles", "whole job, seconds", *headings), rows)
    return figures


def _race(width: int, layers: int, way: str, rows: int, count: int) -> Job:
    return race(llama.make_model(width, layers), llama.trainer, way, rows, count)


def _races(width: int, layers: int, ways: Sequence[str], rows: int, count: int) -> dict[str, Job]:
    """A process for each, so that none finds a graph that another has compiled."""
    return {way: apart(_race, width, layers, way, rows, count) for way in ways}


def narrow() -> dict[str, float]:
    """The host takes far longer than the device."""
    ways = [way for way in llama.WAYS if way != llama.BY_HAND]
    return summary("Llama 64", _races(64, 4, ways, 2, 200), range(100, 200))


def wide() -> dict[str, float]:
    """The device takes far longer than the host."""
    jobs = _races(256, 4, ["track, auto"], 16, 600)
    figures = summary("Llama 256", jobs, range(30, 90), range(500, 600))
    figures["Llama 256, track, auto: compiles"] = sum(t.compiles for t in jobs["track, auto"][1])
    jobs = _races(512, 2, ["capture, dynamic"], 16, 90)
    return figures | summary("Llama 512", jobs, range(30, 90))
