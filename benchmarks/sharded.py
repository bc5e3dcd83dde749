"""A small Llama with FSDPv2 on four devices, beside padding each batch by hand."""

import contextlib
from collections.abc import Callable

import torch_xla
from torch import nn

import symshape
from benchmarks import llama
from benchmarks.measuring import Ratio, apart, print_table


def _race() -> dict[str, Ratio]:
    import torch_xla.distributed.spmd as xs
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel as FSDPv2,
    )

    torch_xla.runtime.use_spmd()
    mesh, model = xs.Mesh(range(4), (4,), ("fsdp",)), llama.make_model()

    def sharded(model: nn.Module) -> nn.Module:
        layers = model.model.layers
        for at, layer in enumerate(layers):
            layers[at] = FSDPv2(layer, mesh=mesh)
        spec = "fsdp", None, None
        return FSDPv2(
            model, mesh=mesh, shard_output=lambda y, m: xs.mark_sharding(y.logits, m, spec)
        )

    def way(block: Callable, prepare: Callable) -> llama.Step:
        def split(batch: llama.Batch) -> llama.Batch:
            for x in (batch := prepare(batch)).values():
                xs.mark_sharding(x, mesh, ("fsdp", None))
            return batch

        return llama.within(block, split, llama.trainer(model, wrap=sharded))

    ways = {
        "padded by hand": way(contextlib.nullcontext, llama.padded),
        "track, auto": way(lambda: symshape.track(auto=True), llama.moved),
    }
    times = llama.race(model, ways, 30, rows=4)
    rows = [(name, str(time), time.compiles) for name, time in times.items()]
    print_table(("Llama with FSDPv2, four devices", "ms a step", "compiles in warm steps"), rows)
    return {"sharded Llama: auto / padded by hand": times["track, auto"] / times["padded by hand"]}


def run() -> dict[str, Ratio]:
    return apart(_race, CPU_NUM_DEVICES="4", XLA_USE_SPMD="1", TF_CPP_MIN_LOG_LEVEL="2")
