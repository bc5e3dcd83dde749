"""A fixed part of the cross-reference. ``make conformance`` runs all of it."""

import pytest

from tests.conformance.runner import Setting, outcomes

LAYERS = """
    batch_norm group_norm layer_norm linear conv2d conv_transpose1d max_pool2d avg_pool1d embedding
    scaled_dot_product_attention cross_entropy nll_loss mse_loss huber_loss multi_margin_loss
    kl_div pad.constant pad.reflect glu dropout normalize
"""
OTHERS = """
    add div.floor_rounding where clamp cat stack flip roll repeat tril sort topk median quantile
    searchsorted cumsum cumprod cummin logcumsumexp var std_mean logsumexp linalg.vector_norm amax
    argmin softmax gather scatter_add scatter_reduce.mean index_add index_put masked_scatter
    nonzero unique_consecutive matmul bmm cdist diag unfold reshape
"""
EVERYWHERE = [*OTHERS.split(), *(f"nn.functional.{name}" for name in LAYERS.split())]
# XLA runs these on the host, or compiles them slowly.
ON_THE_CPU = """
    unique linalg.inv linalg.det linalg.cholesky linalg.eigh linalg.solve_triangular
    fft.irfft2 linalg.multi_dot nn.functional.ctc_loss nn.functional.multi_head_attention_forward
"""
SYNCING = "linalg.lstsq linalg.svd mode histogram split squeeze equal"


def _faults(setting, names):
    found = list(outcomes(setting, names))
    assert [outcome.name for outcome in found if outcome.samples] == names
    return [outcome for outcome in found if not _is_good(outcome)]


def _is_good(outcome):
    if outcome.name in SYNCING.split():
        return outcome.is_right
    return outcome.is_sync_free and not outcome.backward_syncs


@pytest.mark.parametrize("dim", [0, pytest.param(-1, marks=pytest.mark.long)])
def test_ops_match_eager_and_those_with_rules_do_not_sync(dim):
    names = [*EVERYWHERE, *ON_THE_CPU.split(), *SYNCING.split()]
    assert not _faults(Setting("cpu", dim, samples=4), names)


@pytest.mark.long
@pytest.mark.parametrize(
    ("subject", "names"),
    [
        ("autocast", "matmul inner cdist native_batch_norm nn.functional.linear prod linalg.pinv"),
        ("second derivatives", "var prod cumprod matmul softmax nn.functional.layer_norm"),
        ("variants", "sum cumsum index_select nn.functional.cross_entropy sort cat"),
        ("few rows", "cumsum nn.functional.group_norm bincount nn.functional.pad.reflect"),
        ("few rows", "_softmax_backward_data linalg.ldl_solve nn.functional.interpolate.area"),
        ("bad arguments", "aminmax gather narrow roll complex"),
        ("modules", "nn.BatchNorm1d nn.LayerNorm nn.GRUCell nn.Conv1d nn.CrossEntropyLoss"),
    ],
)
def test_the_other_columns_match_eager(subject, names):
    samples = 40 if subject == "bad arguments" else 3
    found = list(outcomes(Setting("cpu", 0, samples, subject), names.split()))
    assert [o.name for o in found if o.samples and o.is_right] == names.split()


@pytest.mark.xla
@pytest.mark.long
def test_xla_counts_no_transfer_and_no_op_on_the_host():
    assert not _faults(Setting("xla", 0, samples=1), EVERYWHERE)


@pytest.mark.xla
def test_a_static_count_is_not_read_back_from_the_device():
    assert not _faults(Setting("xla", 0, samples=2), ["var_mean"])


def test_out_has_the_strides_that_each_factorization_gives_it():
    names = ["cholesky", "cholesky_inverse", "cholesky_solve"]
    found = list(outcomes(Setting("cpu", 0, samples=2, subject="variants"), names))
    assert [(outcome.name, outcome.failures) for outcome in found] == [(n, []) for n in names]
