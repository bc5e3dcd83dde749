"""Train a small attention model on batches of sequences, each batch of another length.

With ``--pad``, each batch is padded and masked by hand.
"""

import importlib.util
import os
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

os.environ.setdefault("PJRT_DEVICE", "CPU")
HAS_XLA = importlib.util.find_spec("torch_xla") is not None
if HAS_XLA:
    import torch_xla
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.debug import metrics

DEVICE = "xla" if HAS_XLA else "cpu"
STEPS, FEATURES, WIDTH = 10, 8, 16
LAYERS, LONGEST = 4, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.mlp(F.scaled_dot_product_attention(q, k, v, attn_mask=mask))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, 2)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, frames, mask=None):
        places = torch.arange(frames.shape[1], device=frames.device)
        x = self.embed(frames + places[:, None] / 32)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x.mean(1) if mask is None else (x * mask.T).sum(1) / mask.sum())


def padded(frames):
    length = frames.shape[1]
    return F.pad(frames, (0, 0, 0, LONGEST - length)), torch.arange(LONGEST)[None] < length


def batches():
    for length in (17 + torch.randperm(16)[:STEPS]).tolist():
        labels = torch.randint(2, (8,))
        yield torch.randn(8, length, FEATURES) + labels[:, None, None] - 0.5, labels


torch.manual_seed(0)
model = Classifier().to(DEVICE)
optimizer, times, compiles = torch.optim.SGD(model.parameters(), lr=0.1), [], []
for frames, labels in batches():
    start = time.perf_counter()
    optimizer.zero_grad()
    inputs = padded(frames) if "--pad" in sys.argv else [frames]
    loss = F.cross_entropy(model(*[x.to(DEVICE) for x in inputs]), labels.to(DEVICE))
    loss.backward()
    optimizer.step()
    if HAS_XLA:
        torch_xla.sync()
        wait_device_ops()
        compiles.append(metrics.metric_data("CompileTime")[0] - sum(compiles))
    times.append(time.perf_counter() - start)

counted = f"{sum(compiles)} compiles in " if HAS_XLA else ""
milliseconds = statistics.median(times[2:]) * 1e3
print(f"{counted}{STEPS} steps, {milliseconds:.1f} ms a warm step, final loss {loss.item():.4f}")
