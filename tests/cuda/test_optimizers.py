"""The kernels that update all parameters at once, and loss scaling."""

import pytest
import torch
from torch import nn

from tests.cuda.support import WAYS, assert_same, batches, in_each_way

pytestmark = pytest.mark.cuda

OPTIONS = {
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "capturable": {"capturable": True},
    "fused amsgrad": {"fused": True, "amsgrad": True},
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()


@in_each_way
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_adamw_with_a_schedule(options, way):
    def trained(wrap):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

        @wrap
        def step(x, mask):
            optimizer.zero_grad()
            model(x[mask]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        for batch in list(batches(4)) * 3:
            step(*batch)
            schedule.step()
        state = [x for each in optimizer.state.values() for x in each.values()]
        return [*model.state_dict().values(), *state]

    assert_same(trained(way), trained(lambda function: function))


@pytest.mark.parametrize(
    ("way", "fused"), [("exact", False), ("bound", False), ("bound", True), ("capture", True)]
)
def test_a_scaler_skips_the_steps_that_overflow(way, fused):
    def trained(wrap):
        model, scaler = network(), torch.amp.GradScaler(init_scale=2.0**21)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3, fused=fused)

        @wrap
        def step(x, mask):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(x[mask]).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        for batch in list(batches(4)) * 3:
            step(*batch)
        return list(model.state_dict().values()), scaler.get_scale()

    (found, scale), (wanted, eagers_scale) = trained(WAYS[way]), trained(lambda function: function)
    assert 2**9 < scale == eagers_scale < 2**21
    assert_same(found, wanted, 0.01)
