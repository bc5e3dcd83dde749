"""The size of the Llama's graph with a dynamic length, beside that of one padded by hand."""

import collections
import contextlib
import copy
import re
from collections.abc import Callable

import torch_xla
from torch import nn

import symshape
from benchmarks.llama import Batch, declared, make_batch, make_model, padded
from benchmarks.measuring import finish, print_table


def graph_text(model: nn.Module, block: Callable, prepare: Callable[[Batch], Batch]) -> str:
    """torch_xla's IR for the loss and the gradients, one node to a line."""
    model = copy.deepcopy(model).to("xla")
    finish()
    with block():
        loss = model(**prepare(make_batch(0, 2, 17))).loss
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


def run() -> dict[str, float]:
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
