"""cuDNN's batch norm, which hides that it writes, and its recurrent layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules.rnn import GRU
from torch.nn.utils import rnn

import symshape
from tests.cuda.support import WAYS, assert_same, batches, in_each_way

pytestmark = pytest.mark.cuda


def check(module, forward, shape, way, tolerance=1e-4):
    """Results, gradients and buffers, over several steps."""

    def stepper(module):
        def step(x, mask):
            results = forward(module, x, mask)
            score = sum(result.float().sin().sum() for result in results)
            grads = torch.autograd.grad(score, [x, *module.parameters()])
            return *(result.detach() for result in results), *grads

        return step

    reference, module = copy.deepcopy(module).cuda(), module.cuda()
    ours = way(stepper(module))
    for x, mask in batches(*shape):
        x.requires_grad_()
        assert_same(ours(x, mask), stepper(reference)(x, mask), tolerance)
        assert_same(list(module.buffers()), list(reference.buffers()), tolerance)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


INPUTS = {
    "static": lambda x, mask: x,
    "static view of a selection": lambda x, mask: x[mask][:4],
    "static, channels last": lambda x, mask: channels_last(x[mask][:4]),
    "dynamic batch": lambda x, mask: x[mask],
    "dynamic batch, channels last": lambda x, mask: channels_last(x[mask]),
    "dynamic height": lambda x, mask: x[mask].transpose(0, 2),
}


def test_eager_runs_cudnn_here():
    result = nn.BatchNorm2d(3).cuda()(torch.randn(4, 3, 2, 2).cuda())
    assert "Cudnn" in result.grad_fn.name()


@in_each_way
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("select", INPUTS.values(), ids=INPUTS)
def test_batch_norm(select, training, way):
    def forward(module, x, mask):
        return [module(select(x, mask))]

    check(nn.BatchNorm2d(3).train(training), forward, (3, 4, 5), way)


@in_each_way
@pytest.mark.parametrize("select", ["static", "dynamic batch"])
def test_instance_norm(select, way):
    module = nn.InstanceNorm2d(3, affine=True, track_running_stats=True)
    check(module, lambda module, *batch: [module(INPUTS[select](*batch))], (3, 4, 5), way)


@pytest.mark.parametrize("padding", ["exact", "bound"])
def test_batch_norm_updates_statistics_that_are_tracked_views(padding):
    def program(x, mask):
        running = (x[mask][:2, :, 0, 0].abs() + 1).T.contiguous()
        ones = x.new_ones(3)
        return torch.batch_norm(x, ones, ones, *running.view(2, 3), True, 0.1, 1e-5, True), running

    batch = next(batches(3, 4, 5))
    assert_same(WAYS[padding](program)(*batch), program(*batch))


@in_each_way
@pytest.mark.parametrize("select", ["static", "dynamic batch"])
def test_a_failed_check_leaves_the_statistics(select, way):
    module = nn.BatchNorm2d(3).cuda()

    @way
    def step(x, mask):
        peak = x[x > 9].max()
        return (module(INPUTS[select](x, mask)) * peak).sum().detach()

    x, mask = next(batches(3, 4, 5))
    step(x * 9, mask)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(symshape.CheckError):
        step(x, mask)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert before["num_batches_tracked"] == 1 and before["running_mean"].all()


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2),
    "gru": lambda: GRU(3, 4),
    "rnn": lambda: nn.RNN(3, 4, bias=False),
}
SEQUENCES = {
    "static": lambda x, mask: x,
    "static view of a selection": lambda x, mask: x[mask][:4],
    "dynamic length": lambda x, mask: x[mask],
    "dynamic batch": lambda x, mask: x[mask].transpose(0, 1),
}


def flat(output, state):
    return output, *(state if isinstance(state, tuple) else [state])


@pytest.mark.parametrize("way", ["exact", "bound", "capture"])
@pytest.mark.parametrize("low", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("select", SEQUENCES.values(), ids=SEQUENCES)
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_recurrent_layers(make, select, low, way):
    def forward(module, x, mask):
        with torch.autocast("cuda", low, enabled=low is not None):
            return flat(*module(select(x, mask)))

    torch.manual_seed(0)
    check(make(), forward, (2, 3), WAYS[way], 0.05 if low else 1e-4)


def test_a_captured_update_of_weights_in_one_block_is_refused():
    module = nn.LSTM(3, 4).cuda()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    @symshape.capture
    def step(x, mask):
        module(x[mask])[0].sum().backward()
        optimizer.step()

    with pytest.raises(symshape.SymShapeError, match="writes to a view from outside"):
        step(*next(batches(2, 3)))


@pytest.mark.parametrize("padding", ["exact", "bound"])
@pytest.mark.parametrize("low", [None, torch.float16], ids=str)
def test_packed_sequences(low, padding):
    def forward(module, x, mask):
        packed = rnn.pack_padded_sequence(x[mask], [2, 5], enforce_sorted=False)
        with torch.autocast("cuda", low, enabled=low is not None):
            output, state = module(packed)
        return flat(rnn.pad_packed_sequence(output)[0], state)

    torch.manual_seed(0)
    check(LAYERS["lstm"](), forward, (2, 3), WAYS[padding], 0.05 if low else 1e-4)


@in_each_way
@pytest.mark.parametrize("low", [None, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells(kind, low, way):
    def forward(module, x, mask):
        with torch.autocast("cuda", low, enabled=low is not None):
            state = module(x[mask])
        return state if isinstance(state, tuple) else [state]

    torch.manual_seed(0)
    check(kind(3, 4), forward, (3,), way, 0.01 if low else 1e-4)
