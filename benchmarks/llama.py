"""Training a small Llama on batches of varying length, beside padding each batch by hand."""

import collections
import contextlib
import copy
import re
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_xla
import transformers
from torch import Tensor, nn

import symshape
from benchmarks.measuring import Ratio, Times, finish, print_table

LONGEST, WARM_UP = 32, 6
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


def make_batch(seed: int, rows: int = 2, length: int = 0) -> Batch:
    """By default over half of the longest length, so that every way pads to the same one."""
    random = torch.Generator().manual_seed(seed)
    length = length or LONGEST // 2 + 1 + seed * 7 % (LONGEST // 2)
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 4 * min(3, length // 5)
    tokens = torch.randint(1, 256, (rows, length), generator=random) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def moved(batch: Batch) -> Batch:
    return {name: x.to("xla") for name, x in batch.items()}


def padded(batch: Batch, length: int = LONGEST) -> Batch:
    extra = 0, length - batch["labels"].shape[1]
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


def _captured(model: nn.Module, prepare: Callable[[Batch], Batch], **options: bool) -> Step:
    return symshape.capture(within(contextlib.nullcontext, prepare, trainer(model)), **options)


def ways(model: nn.Module) -> dict[str, Step]:
    static = _captured(model, dict)
    return {
        "padded by hand": within(contextlib.nullcontext, padded, trainer(model)),
        "padded, in a block": within(symshape.track, padded, trainer(model)),
        "padded, captured": lambda batch: static(padded(batch)),
        "track, dynamic": within(symshape.track, declared, trainer(model)),
        "track, auto": within(lambda: symshape.track(auto=True), moved, trainer(model)),
        "capture, dynamic": _captured(model, declared),
        "capture, auto": _captured(model, moved, auto=True),
    }


def race(model: nn.Module, steps: dict[str, Step], rounds: int, rows: int = 2) -> dict[str, Times]:
    """The ways take turns on each batch, and each has to follow CPU eager's losses."""
    eager, times = trainer(model, "cpu"), {name: Times() for name in steps}
    for seed in range(WARM_UP + rounds):
        batch = make_batch(seed, rows)
        wanted = eager(batch)
        for name, step in steps.items():
            with times[name].measuring() if seed >= WARM_UP else contextlib.nullcontext():
                loss = step(batch)
                finish()
            torch.testing.assert_close(loss.cpu(), wanted, rtol=1e-3, atol=1e-3)
    return times


def graph_text(model: nn.Module, block: Callable, prepare: Callable[[Batch], Batch]) -> str:
    """torch_xla's IR for the loss and the gradients, one node to a line."""
    model = copy.deepcopy(model).to("xla")
    finish()
    with block():
        loss = model(**prepare(make_batch(0))).loss
        loss.backward()
        outputs = [loss, *(parameter.grad for parameter in model.parameters())]
        return torch_xla._XLAC._get_xla_tensors_text(outputs)


def count_nodes(text: str) -> collections.Counter[str]:
    nodes = re.findall(r"^ *%\d+ = (.*?) ([\w:]+)\(", text, re.MULTILINE)
    gathers = ("aten::gather", "aten::index", "aten::index_select")
    return collections.Counter(
        nodes=len(nodes),
        gathers=sum(op in gathers for _, op in nodes),
        float64=sum("f64" in shape for shape, _ in nodes),
    )


def _times(title: str, times: dict[str, Times]) -> None:
    rows = [(name, time, time.compiles) for name, time in times.items()]
    print_table((title, "ms a step", "compiles in warm steps"), rows)


def steps() -> dict[str, Ratio]:
    model = make_model()
    times = race(model, ways(model), 40)
    _times("Llama, width 64", times)
    by_hand = times.pop("padded by hand")
    captured = times.pop("padded, captured")
    ratios = {f"Llama: {name} / padded by hand": time / by_hand for name, time in times.items()}
    like = times["capture, dynamic"] / captured
    return ratios | {"Llama: capture, dynamic / padded, captured": like}


def wide() -> dict[str, Ratio]:
    """The device takes far longer than the host."""
    model, names = make_model(512, 2), ("padded by hand", "track, dynamic", "capture, dynamic")
    times = race(model, {name: step for name, step in ways(model).items() if name in names}, 10, 64)
    _times("Llama, width 512", times)
    by_hand = times.pop("padded by hand")
    return {f"wide Llama: {name} / padded by hand": time / by_hand for name, time in times.items()}


def graphs() -> dict[str, float]:
    model = make_model()
    by_hand = count_nodes(graph_text(model, contextlib.nullcontext, padded))
    ours = count_nodes(graph_text(model, symshape.track, declared))
    rows = [(name, by_hand[name], ours[name]) for name in ("nodes", "gathers", "float64")]
    print_table(("forward and backward", "padded by hand", "track, dynamic"), rows)
    return {
        "Llama: nodes, tracked / padded": ours["nodes"] / by_hand["nodes"],
        "Llama: gathers beyond the padded graph's": ours["gathers"] - by_hand["gathers"],
        "Llama: float64 nodes": ours["float64"],
    }


def run() -> dict[str, Ratio | float]:
    return steps() | graphs() | wide()
