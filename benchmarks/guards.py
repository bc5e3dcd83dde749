"""What ``capture`` pays on each call to learn that a large model's Python state is unchanged."""

import torch
import torch_xla
from torch import nn

from benchmarks.measuring import interleaved, print_table
from symshape import capture

MODULES = 1000


def run() -> dict[str, float]:
    layers = (make() for _ in range(MODULES // 2) for make in (lambda: nn.Linear(4, 4), nn.Tanh))
    model, x = nn.Sequential(*layers).to("xla"), torch.ones(2, 4).to("xla")

    def step() -> None:
        model.zero_grad()
        model(x).sum().backward()

    def traced() -> None:
        """With nothing launched, so that the device's time flatters nothing."""
        step()
        model.zero_grad()
        bytearray(1 << 14)  # glibc merges the freed graph at the next large allocation

    captured = capture(step)
    captured()
    model.zero_grad()
    torch_xla.sync()
    (traces,) = captured._traces.values()

    def guards() -> None:
        assert not isinstance(traces.programs[0].check([], captured._varying), str)

    time = interleaved({"the guards": guards, "tracing the step lazily": traced}, 41)
    print_table((f"{MODULES:,} modules", "ms"), [(k, v * 1e3) for k, v in time.items()])
    return {"guards / lazy step": time["the guards"] / time["tracing the step lazily"]}


if __name__ == "__main__":
    print(run())
