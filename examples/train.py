"""Train a small text classifier on batches that are as long as their longest text."""

import importlib.util
import os
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

os.environ.setdefault("PJRT_DEVICE", "CPU")
HAS_XLA = importlib.util.find_spec("torch_xla") is not None
if HAS_XLA:
    import torch_xla
    from torch_xla.debug import metrics

DEVICE = "xla" if HAS_XLA else "cpu"
STEPS, WORDS, WIDTH = 12, 50, 16


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(32, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
        return self.head(x.mean(1))


def batches():
    """A text's label says which half of the vocabulary its words are from."""
    for length in (17 + torch.randperm(16)[:STEPS]).tolist():
        labels = torch.randint(2, (8,))
        yield torch.randint(WORDS // 2, (8, length)) + labels[:, None] * (WORDS // 2), labels


torch.manual_seed(0)
model = Classifier().to(DEVICE)
optimizer, times, compiles = torch.optim.SGD(model.parameters(), lr=0.3), [], []
for ids, labels in batches():
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(ids.to(DEVICE)), labels.to(DEVICE))
    loss.backward()
    optimizer.step()
    if HAS_XLA:
        torch_xla.sync(wait=True)
        compiles.append(metrics.metric_data("CompileTime")[0] - sum(compiles))
    times.append(time.perf_counter() - start)

counted = f"{sum(compiles)} compiles in " if HAS_XLA else ""
milliseconds = statistics.median(times) * 1e3
print(f"{counted}{STEPS} steps, {milliseconds:.0f} ms a step, final loss {loss.item():.4f}")
