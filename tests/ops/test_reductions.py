"""Reductions, scans and order statistics over a dynamic dimension."""

import torch
import torch.nn.functional as F

from tests.ops.support import Case, check, table

CASES = {
    "sums": Case(lambda x: (x.sum(), x.prod(0), x.nansum(0), x.logsumexp(0))),
    "means": Case(lambda x: (x.mean(), x.mean(0), x.mean(1))),
    "extremes": Case(lambda x: (*x.max(0), x.amin(), x.argmax(), x.argmin(0))),
    "spread": Case(lambda x: (x.var(), x.std(0), *torch.var_mean(x, 0, correction=0))),
    "norms": Case(lambda x: (x.norm(), x.norm(1, 0), F.normalize(x, dim=0), x.renorm(2, 1, 1))),
    "covariance": Case(lambda x: torch.cov(x.T, correction=0)),
    "softmax": Case(lambda x: (x.softmax(0), x.log_softmax(0))),
    "running totals": Case(lambda x: (x.cumsum(0), x.logcumsumexp(0), (x > 0).cumsum(0))),
    "running products": Case(lambda x: (x.cumprod(0), (x * (x > -0.3)).cumprod(0))),
    "running extremes": Case(lambda x: (*x.cummax(0), *x.round().cummin(0))),
    "differences": Case(lambda x: (x.diff(2, 0), torch.trapezoid(x, dim=0))),
    "sort": Case(lambda x: (*x.sort(0), *x.round().sort(dim=0, descending=True, stable=True))),
    "topk": Case(lambda x: (*x.topk(2, 0), *x.kthvalue(2, 0))),
    "median": Case(lambda x: (x.median(), *x.median(0), *x.nanmedian(0))),
    "quantile": Case(lambda x: (x.quantile(0.3), x.nanquantile(x.new_tensor([0.2, 1]), 0))),
    "searchsorted": Case(
        lambda x, y: (
            torch.searchsorted(x[:, 0].sort().values, y),
            torch.bucketize(x, y.sort()[0]),
        ),
        (3,),
        (5,),
    ),
}


@table(CASES)
def test_matches_eager_with_no_sync(case, setting):
    check(case, setting)
