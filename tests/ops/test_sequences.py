"""Recurrent layers over a dynamic length, and sequences that are padded or packed."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.modules.rnn import GRU
from torch.nn.utils import rnn

import symshape
from tests.ops.support import Case, check, table
from tests.support import assert_matches_eager, xla_counts

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

# The loops in `tests/auto` cover XLA sooner.
in_each_setting = pytest.mark.parametrize(
    "setting",
    [
        *(pytest.param({"device": "cpu", "padding": p}, id=p) for p in ("exact", "bound")),
        pytest.param(
            {"device": "xla", "padding": "auto"},
            id="xla",
            marks=[pytest.mark.xla, pytest.mark.long],
        ),
    ],
)


def call(module, weights, *args):
    """Its output and states, with ``weights`` for its parameters."""
    output, state = functional_call(module, dict(zip(module.state_dict(), weights)), args)
    return output, *(state if isinstance(state, tuple) else [state])


def layer(module, run, shape):
    return Case(
        lambda x, *weights: run(lambda *args: call(module, weights, *args), x),
        shape,
        *(p.shape for p in module.parameters()),
    )


def with_a_state(run, x):
    """Its batch is as long as its sequences."""
    batch = x[:, None] * x[None].cos()
    return run(batch, x[None, :, :2].repeat(2, 1, 1))


def second_derivative(run, x):
    return torch.autograd.grad(run(x)[0].square().sum(), x, create_graph=True)


CASES = {
    "lstm": layer(nn.LSTM(3, 3, bidirectional=True, proj_size=2), lambda run, x: run(x), (2, 3)),
    "gru": layer(GRU(3, 2, 2, bias=False, batch_first=True), with_a_state, (3,)),
    "unbatched": layer(nn.RNN(3, 2, nonlinearity="relu"), lambda run, x: run(x), (3,)),
    "pad_sequence": Case(
        lambda x, y: (
            rnn.pad_sequence([x, y, x[x[:, 0] > 0]], padding_value=-1),
            rnn.pad_sequence([x[1:], x], batch_first=True, padding_side="left"),
        ),
        (3,),
        (2, 3),
    ),
}


@table(CASES)
@in_each_setting
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)


def test_a_second_derivative():
    check(layer(nn.RNN(3, 2), second_derivative, (2, 3)), {"device": "cpu", "padding": "bound"})


def test_a_transform_over_a_dynamic_length():
    module = GRU(3, 2).requires_grad_(False)
    case = Case(
        lambda x: torch.func.grad(lambda y: module(y)[1].square().sum())(x), takes_none=False
    )
    check(case, {"device": "cpu", "padding": "bound"})


@in_each_setting
def test_packed_sequences_match_eager(setting):
    module = nn.LSTM(3, 2, bidirectional=True)

    def program(mask, x, *weights):
        packed = rnn.pack_padded_sequence(x[mask], [2, 4, 1], enforce_sorted=False)
        output, *states = call(module, weights, packed)
        padded, lengths = rnn.pad_packed_sequence(output, True, -1.0)
        longer, _ = rnn.pad_packed_sequence(packed, total_length=9)
        return output.data, *states, padded, longer, lengths.to(x.device)

    inputs = Case(None, (3, 3), *(p.shape for p in module.parameters())).inputs((0, 2, 3, 5))
    assert_matches_eager(program, *inputs, **setting, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lengths", [[1, 2], [2, 0], [2], [4, 1]])
def test_lengths_that_do_not_fit_are_refused(lengths):
    x = torch.ones(5, 2, 1)
    with pytest.raises(RuntimeError), symshape.track(padding="bound"):
        rnn.pack_padded_sequence(x[torch.arange(5) < 3], lengths)


# Without AVX-512, eager itself raises if it gives a bfloat16 LSTM to oneDNN.
ONEDNN = [False, True] if torch.backends.cpu.get_cpu_capability() == "AVX512" else [False]


@pytest.mark.parametrize("kind", [nn.LSTM, GRU, nn.RNN])
@pytest.mark.parametrize("onednn", ONEDNN)
def test_autocast_gives_eagers_dtypes(kind, onednn):
    module = kind(3, 2)

    def program(mask, x):
        kernels = torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None)
        with kernels, torch.autocast("cpu", torch.bfloat16):
            return module(x[mask])

    inputs = Case(None, (2, 3)).inputs((0, 2, 3))
    assert_matches_eager(program, *inputs, padding="bound", rtol=0.03, atol=0.03)


@pytest.mark.xla
@pytest.mark.core
def test_torch_xlas_gru_takes_packed_sequences_of_any_lengths_in_one_graph():
    import torch_xla  # noqa: F401

    reference, module, compiles = GRU(3, 2), nn.GRU(3, 2), []
    assert type(module) is not GRU
    module.load_state_dict(reference.state_dict())
    module.to("xla")

    def step(module, x, lengths):
        output, last = module(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output)[0].mean(0) + last

    for lengths in ([2, 7, 3], [1, 2, 3], [8, 8, 5]):
        x = torch.randn(max(lengths), 3, 3)
        with xla_counts() as counts, symshape.track(strict=True), torch.no_grad():
            found = step(module, symshape.dynamic(x, dim=0, max=8, device="xla"), lengths)
        torch.testing.assert_close(found.cpu(), step(reference, x, lengths))
        compiles.append(counts.compiles)
    assert compiles[1:] == [0, 0]


@pytest.mark.xla
def test_the_graph_does_not_grow_with_the_capacity():
    import torch_xla

    def nodes(capacity):
        with symshape.track():
            x = symshape.dynamic(torch.ones(3, 2, 3), dim=0, max=capacity, device="xla")
            last = nn.LSTM(3, 2).to("xla")(x)[1][0]
        return len(torch_xla._XLAC._get_xla_tensors_hlo([last]).splitlines())

    assert nodes(8) == nodes(512)
