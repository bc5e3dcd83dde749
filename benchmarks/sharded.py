"""A small Llama with FSDPv2 on four devices, beside padding each batch by hand."""

import torch_xla
from torch import Tensor, nn

from benchmarks import llama, training
from benchmarks.measuring import apart


def _race() -> training.Job:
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

    def trainer(model: nn.Module) -> llama.Step:
        train = llama.trainer(model, wrap=sharded)

        def step(batch: llama.Batch) -> Tensor:
            for x in batch.values():
                xs.mark_sharding(x, mesh, ("fsdp", None))
            return train(batch)

        return step

    return training.race(model, trainer, "track, auto", 4, 150)


def run() -> dict[str, float]:
    job = apart(_race, CPU_NUM_DEVICES="4", XLA_USE_SPMD="1", TF_CPP_MIN_LOG_LEVEL="2")
    return training.summary("sharded Llama", {"track, auto": job}, range(100, 150))
