"""Greedy ``generate`` on prompts with a long tail: stock, with a static cache, and ``auto``."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

import symshape
from benchmarks.llama import lengths, make_model, power_of_two
from benchmarks.measuring import Ratio, Times, finish, print_table

PROMPTS, WARM_UP, NEW_TOKENS = 50, 25, 16
STOCK_PROMPTS, STOCK_TOKENS = 3, 3  # it compiles for each, so a few tell its speed
BY_HAND, OURS = "static cache, padded prompt", "track, auto"


def run() -> dict[str, Ratio | float]:
    on_host = make_model().eval()
    model = copy.deepcopy(on_host).to("xla")

    def generate(prompt: Tensor, mask: Tensor, count: int, **options: str) -> Tensor:
        inputs = {"input_ids": prompt.to("xla"), "attention_mask": mask.to("xla")}
        return model.generate(**inputs, max_new_tokens=count, **options)[:, -count:].cpu()

    def stock(prompt: Tensor) -> Tensor:
        return generate(prompt, torch.ones_like(prompt), STOCK_TOKENS)

    def static(prompt: Tensor) -> Tensor:
        left = power_of_two(prompt.shape[1]) - prompt.shape[1], 0
        mask = F.pad(torch.ones_like(prompt), left)
        options = {"cache_implementation": "static", "disable_compile": True}
        return generate(F.pad(prompt, left), mask, NEW_TOKENS, **options)

    def auto(prompt: Tensor) -> Tensor:
        with symshape.track(auto=True):
            return generate(prompt, torch.ones_like(prompt), NEW_TOKENS)

    ways = {"stock": stock, BY_HAND: static, OURS: auto}
    times, speeds = {name: Times() for name in ways}, {name: {} for name in ways}
    for at, length in enumerate(lengths(PROMPTS)):
        prompt = torch.randint(1, 256, (1, length), generator=torch.manual_seed(at))
        wanted = on_host.generate(prompt, max_new_tokens=NEW_TOKENS)[:, length:]
        for name, way in ways.items():
            if way is stock and at < PROMPTS - STOCK_PROMPTS:
                continue
            before = times[name].compiles
            with times[name].measuring():
                tokens = way(prompt)
                finish()
            assert torch.equal(tokens, wanted[:, : tokens.shape[1]]), name
            if way is stock or (at >= WARM_UP and times[name].compiles == before):
                speeds[name][at] = tokens.shape[1] / times[name].samples[-1]
    totals = {name: sum(times[name].samples) for name in (BY_HAND, OURS)}
    rows = [
        (name, Ratio.median(speeds[name].values()), times[name].compiles, totals.get(name, ""))
        for name in ways
    ]
    print_table(("generate", "tokens a second", "compiles", "whole job, seconds"), rows)
    ours = speeds.pop(OURS)
    return {
        f"generate: {OURS} / {name}": Ratio.median(
            others[at] / ours[at] for at in ours.keys() & others.keys()
        )
        for name, others in speeds.items()
    } | {"generate: whole job": totals[OURS] / totals[BY_HAND]}
