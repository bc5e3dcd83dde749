"""Greedy ``generate`` on prompts of new lengths: stock, with a static cache, and ``auto``."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

import symshape
from benchmarks.llama import make_model
from benchmarks.measuring import Ratio, Times, finish, print_table

LONGEST_PROMPT, NEW_TOKENS = 48, 16
WARM_UP, LENGTHS = (33, 48, 40), (35, 45, 38, 47, 42, 36, 44, 39, 41)
STOCK_TOKENS = 3  # it compiles for each, so a few tell its speed


def run() -> dict[str, Ratio]:
    on_host = make_model().eval()
    model = copy.deepcopy(on_host).to("xla")

    def generate(prompt: Tensor, mask: Tensor, count: int, **options: str) -> Tensor:
        inputs = {"input_ids": prompt.to("xla"), "attention_mask": mask.to("xla")}
        return model.generate(**inputs, max_new_tokens=count, **options)[:, -count:].cpu()

    def stock(prompt: Tensor) -> Tensor:
        return generate(prompt, torch.ones_like(prompt), STOCK_TOKENS)

    def static(prompt: Tensor) -> Tensor:
        left = LONGEST_PROMPT - prompt.shape[1], 0
        mask = F.pad(torch.ones_like(prompt), left)
        options = {"cache_implementation": "static", "disable_compile": True}
        return generate(F.pad(prompt, left), mask, NEW_TOKENS, **options)

    def auto(prompt: Tensor) -> Tensor:
        with symshape.track(auto=True):
            return generate(prompt, torch.ones_like(prompt), NEW_TOKENS)

    ways = {"stock": stock, "static cache, padded prompt": static, "track, auto": auto}
    times, speeds = {name: Times() for name in ways}, {name: [] for name in ways}
    for length in (*WARM_UP, *LENGTHS):
        prompt = torch.randint(1, 256, (1, length), generator=torch.manual_seed(length))
        wanted = on_host.generate(prompt, max_new_tokens=NEW_TOKENS)[:, length:]
        for name, way in ways.items():
            if length in WARM_UP and way is stock:  # which no warming helps
                continue
            with (Times() if length in WARM_UP else times[name]).measuring():
                tokens = way(prompt)
                finish()
            assert torch.equal(tokens, wanted[:, : tokens.shape[1]]), name
            if length in LENGTHS:
                speeds[name].append(tokens.shape[1] / times[name].samples[-1])
    rows = [(name, Ratio.median(speeds[name]), times[name].compiles) for name in ways]
    print_table(("generate", "tokens a second", "compiles in warm prompts"), rows)
    ours = speeds.pop("track, auto")
    return {
        f"generate: track, auto / {name}": Ratio.median(b / a for a, b in zip(ours, others))
        for name, others in speeds.items()
    }
