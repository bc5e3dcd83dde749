"""A small Llama, its batches, and the ways to train it on them."""

import contextlib
import copy
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import symshape

LONGEST = 256
Batch = dict[str, Tensor]
Step = Callable[[Batch], Tensor]  # from a batch on the host to its loss


def make_model(width: int = 64, layers: int = 4) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def lengths(count: int) -> list[int]:
    """Log-normal with a median of 40, and one of 250."""
    rng = random.Random(0)
    found = [min(max(round(40 * rng.lognormvariate(0, 0.55)), 8), 250) for _ in range(count)]
    return [*found[:12], 250, *found[13:]]


def power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


def make_batch(seed: int, rows: int, length: int) -> Batch:
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 4 * min(3, length // 5)
    tokens = (
        torch.randint(1, 256, (rows, length), generator=torch.Generator().manual_seed(seed)) * mask
    )
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def moved(batch: Batch) -> Batch:
    return {name: x.to("xla") for name, x in batch.items()}


def padded(batch: Batch) -> Batch:
    length = batch["labels"].shape[1]
    extra = 0, power_of_two(length) - length
    return moved({k: F.pad(x, extra, value=-100 * (k == "labels")) for k, x in batch.items()})


def declared(batch: Batch) -> Batch:
    return symshape.dynamic(batch, dim=1, min=2, max=LONGEST, device="xla")


def trainer(model: nn.Module, device: str = "xla", wrap: Callable = lambda model: model) -> Step:
    model = wrap(copy.deepcopy(model).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def step(batch: Batch) -> Tensor:
        loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def within(block: Callable, prepare: Callable[[Batch], Batch], train: Step) -> Step:
    def step(batch: Batch) -> Tensor:
        with block():
            return train(prepare(batch))

    return step


def _auto() -> contextlib.AbstractContextManager:
    return symshape.track(auto=True)


BY_HAND = "by hand"
WAYS: dict[str, Callable[[Step], Step]] = {
    BY_HAND: lambda train: within(contextlib.nullcontext, padded, train),
    "padded, in a block": lambda train: within(symshape.track, padded, train),
    "track, dynamic": lambda train: within(symshape.track, declared, train),
    "track, auto": lambda train: within(_auto, moved, train),
    "capture, dynamic": lambda train: symshape.capture(lambda batch: train(declared(batch))),
}
