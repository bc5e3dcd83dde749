"""Random ops, which match eager in distribution."""

import pytest
import torch
import torch.nn.functional as F

import symshape

COUNT = 3000


def drawn(function, setting):
    """``function`` of ``COUNT`` rows of ones, with no sync."""
    torch.manual_seed(0)
    mask = (torch.arange(COUNT + 500) >= 500).to(setting["device"])
    ones = torch.ones(len(mask), 2).to(setting["device"])
    with symshape.track(padding=setting["padding"], strict=True):
        result = function(ones[mask])
    return result.cpu()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.25),
        lambda x: F.dropout(x.clone(), 0.5, inplace=True),
        lambda x: F.dropout1d(x[..., None], 0.25),
        lambda x: F.alpha_dropout(x, 0.25, training=True),
        lambda x: F.rrelu(-x, training=True),
        lambda x: torch.bernoulli(x / 4),
        torch.randn_like,
    ],
)
def test_moments_are_eagers(function, setting):
    result, expected = drawn(function, setting), function(torch.ones(COUNT, 2))
    assert result.shape == expected.shape
    torch.testing.assert_close(torch.std_mean(result), torch.std_mean(expected), rtol=0, atol=0.08)


def test_multinomial_follows_the_weights_and_never_draws_padding(setting):
    def draw(x):
        weights = x[:, 0] * (1 + 2 * (torch.arange(x.shape[0], device=x.device) % 2))
        return torch.multinomial(weights, 2000, replacement=True)

    result = drawn(draw, setting)
    assert 0 <= result.min() <= result.max() < COUNT
    assert (result % 2).float().mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda x: torch.randperm(x.shape[0], device=x.device),
        lambda x: torch.multinomial(x[:, 0], COUNT),
    ],
)
def test_draws_without_replacement_take_each_true_row_once(shuffle, setting):
    result = drawn(shuffle, setting).tolist()
    assert sorted(result) == list(range(COUNT)) != result
