"""Train a masked-language-model head on a fresh mask each step, stock and tracked."""

import contextlib
import importlib.util
import os
import statistics
import time

import torch
import torch.nn.functional as F

import symshape

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.pop("XLA_EXPERIMENTAL", None)  # under which the stock run raises
HAS_XLA = importlib.util.find_spec("torch_xla") is not None
if HAS_XLA:
    import torch_xla
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.debug import metrics

DEVICE = "xla" if HAS_XLA else "cpu"
STEPS, WORDS, WIDTH = 8, 200, 32


def loss_of(head, hidden, labels):
    masked = labels != -100
    return F.cross_entropy(head(hidden[masked]), labels[masked])


def batches():
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(WORDS, WIDTH, generator=generator)
    for _ in range(STEPS):
        words = torch.randint(WORDS, (8, 64), generator=generator)
        density = 0.1 + 0.2 * torch.rand((), generator=generator)
        unmasked = torch.rand(words.shape, generator=generator) > density
        yield embeddings[words].to(DEVICE), words.masked_fill(unmasked, -100).to(DEVICE)


def train(name, block):
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.LayerNorm(WIDTH)
    head = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WORDS)).to(DEVICE)
    optimizer, times = torch.optim.SGD(head.parameters(), lr=1.0), []
    if HAS_XLA:
        metrics.clear_all()
    for hidden, labels in batches():
        start = time.perf_counter()
        optimizer.zero_grad()
        with block():
            loss = loss_of(head, hidden, labels)
        loss.backward()
        optimizer.step()
        if HAS_XLA:
            torch_xla.sync()
            wait_device_ops()
        times.append(time.perf_counter() - start)
    compiles = f"{metrics.metric_data('CompileTime')[0]:3} compiles, " if HAS_XLA else ""
    milliseconds = statistics.median(times) * 1e3
    print(f"{name:8} {compiles}{milliseconds:6.1f} ms a step, final loss {loss.item():.4f}")


def show_layouts():
    hidden, labels = next(batches())
    with symshape.track(padding="bound") as trace:
        masked = labels != -100
        rows = hidden[masked]
        shown = {"hidden[masked]": rows, "rows[1:, ::2]": rows[1:, ::2]}
        shown["masked.nonzero()[:, 1]"] = masked.nonzero()[:, 1]
    print(*trace.symbols, sep="\n")
    for name, tensor in shown.items():
        print(f"{name:23} {symshape.layout(tensor)}")


if __name__ == "__main__":
    if HAS_XLA:
        print(f"{STEPS} steps on XLA's {os.environ['PJRT_DEVICE']} device, each with a new mask.\n")
    else:
        print("torch_xla is not installed: running the padded path on the CPU instead.\n")
    train("stock", contextlib.nullcontext)
    train("tracked", lambda: symshape.track(padding="bound"))
    print()
    show_layouts()
