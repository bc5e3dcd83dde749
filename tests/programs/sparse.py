"""Programs with sparse tensors. Each takes the ``X`` and ``W`` of ``transforms``."""

import torch
import torch.nn.functional as F

from tests.programs.transforms import rows


def adjacency(x, weights=None):
    """Of the pairs of rows that point the same way."""
    pairs = (x @ x.T > 0.5).nonzero().T
    values = (x[pairs[0]] * (1 if weights is None else weights)).sum(1)
    return torch.sparse_coo_tensor(pairs, values, (len(x), len(x)))


def with_gradient(result, w):
    return result, torch.autograd.grad(result.sin().sum(), w)[0]


def pattern(h):
    return torch.eye(4).roll(1, 0).mul(2)[:, : len(h)]


def embedding_step(x, w, optimizer):
    table = torch.nn.Parameter(x.clone())
    ids = (x.argmax(1) * 2)[x[:, 0] > 0]
    (F.embedding(ids, table, padding_idx=2, sparse=True) * w).square().mean().backward()
    optimizer([table], lr=0.1).step()
    return table, table.grad.is_sparse, table.grad.to_dense()


def embedding_bag(x, w):
    table = torch.nn.Parameter(x.clone())
    ids = (x.argmax(1) * 2)[x[:, 0] > 0]
    F.embedding_bag(ids, table, torch.tensor([0, 1]), sparse=True).square().sum().backward()
    return table.grad.to_dense()


def added_in_place(x, w):
    h = rows(x)
    view = h[1:]
    return h.add_(pattern(h)[:, :3].to_sparse()), view


def written_through_values(x, w):
    matrix = adjacency(x).coalesce()
    matrix.values().mul_(rows(x).mean())
    return matrix.to_dense()


def written_through_its_source(x, w):
    values = rows(x)[:, 0] * 1
    vector = torch.sparse_coo_tensor(torch.arange(values.shape[0])[None], values, (9,))
    values.mul_(2)
    return vector.to_dense()


def from_compressed_rows(x, w):
    mask = x > 0.5
    starts = F.pad(mask.sum(1).cumsum(0), (1, 0))
    matrix = torch.sparse_csr_tensor(starts, mask.nonzero()[:, 1], x[mask], x.shape)
    return with_gradient(matrix @ w.outer(w), w)


PROGRAMS = {
    "coo product": lambda x, w: with_gradient(
        torch.sparse.mm(pattern(x).to_sparse(), rows(x) * w), w
    ),
    "coo matmul": lambda x, w: with_gradient(pattern(x).to_sparse() @ (rows(x) * w), w),
    "csr matmul": lambda x, w: with_gradient(pattern(x).to_sparse_csr() @ (rows(x) * w), w),
    "csr vector": lambda x, w: pattern(x).to_sparse_csr() @ rows(x)[:, 0],
    "on the right": lambda x, w: with_gradient((rows(x) * w) @ torch.eye(3).to_sparse(), w),
    "linear": lambda x, w: F.linear(rows(x), torch.eye(3).to_sparse_csr(), w.detach()),
    "addmm": lambda x, w: with_gradient(
        torch.addmm(rows(x) * w, pattern(x).to_sparse(), rows(x)), w
    ),
    "selected edges": lambda x, w: with_gradient(torch.sparse.mm(adjacency(x, w), x * w), w),
    "softmax": lambda x, w: with_gradient(torch.sparse.softmax(adjacency(x, w), 1).to_dense(), w),
    "there and back": lambda x, w: with_gradient((rows(x) * w).to_sparse().to_dense(), w),
    "to csr": lambda x, w: rows(x).relu().to_sparse_csr().col_indices(),
    "elementwise": lambda x, w: with_gradient(
        (rows(x) * w + rows(x).to_sparse()) + (rows(x).to_sparse() * rows(x)).to_dense(), w
    ),
    "sparse_mask": lambda x, w: rows(x).sparse_mask(pattern(x)[:, :3].to_sparse()).to_dense(),
    "selected rows": lambda x, w: (
        x.to_sparse().index_select(0, (x[:, 0] > 0).nonzero()[:, 0]).to_dense()
    ),
    "sizes": lambda x, w: torch.sparse_coo_tensor([[0]], [1.0], (rows(x).shape[0],)).to_dense(),
    "inferred sizes": lambda x, w: torch.sparse_coo_tensor(
        (x > 1).nonzero().T, x[x > 1]
    ).to_dense(),
    "printing": lambda x, w: torch.tensor(list(repr(adjacency(x).coalesce()).encode())),
    "embedding, SGD": lambda x, w: embedding_step(x, w, torch.optim.SGD),
    "embedding, SparseAdam": lambda x, w: embedding_step(x, w, torch.optim.SparseAdam),
    "embedding, Adagrad": lambda x, w: embedding_step(x, w, torch.optim.Adagrad),
    "embedding_bag": embedding_bag,
    "added in place": added_in_place,
    "written through values": written_through_values,
    "written through its source": written_through_its_source,
    "from compressed rows": from_compressed_rows,
}
