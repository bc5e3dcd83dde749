"""Small steps that go wrong under `track(auto=True)`. The oracle is the same step on CPU eager.

Each takes a device and a length, and is called for each of `LENGTHS` in one block, with a
`torch_xla.sync()` after each call. Where eager raises, so must the block, with an error of that type.
Those in `CPU_ONLY` use what stock XLA lacks too, so they run on the CPU, with `padding="bound"`.
"""

import contextlib
import copy
import io
import statistics
import tempfile
import threading

import numpy as np
import torch
import torch.nn.functional as F

CASES, CPU_ONLY = {}, set()
LENGTHS = (5, 7, 6, 3, 8)


def case(step):
    CASES[step.__name__] = step
    return step


def cpu_only(step):
    CPU_ONLY.add(step.__name__)
    return case(step)


def batch(device, n):
    """`n` rows, a size that the host knows."""
    return torch.arange(3.0 * n).view(n, 3).sin().to(device)


def kept(device, n):
    """`n` of nine rows, a size that only the device knows."""
    x = torch.arange(27.0).view(9, 3).cos().to(device)
    return x[(torch.arange(9.0) - n).to(device) < 0]


# ---- A wrong answer, and no error


@case
def count_and_then_half_of_it(device, n):
    ints, count = torch.arange(3).to(device), kept(device, n).shape[0]
    return ints + count, ints + count / 2


@case
def byte_targets(device, n):
    scores = kept(device, n)
    return F.cross_entropy(scores, scores.argmax(1).to(torch.uint8))


@case
def legacy_constructor(device, n):
    x = batch(device, n)
    return x.new(x.size()).zero_()


@case
def numpy_scalar_over_a_length(device, n):
    return str(np.asarray(np.float32(3) / batch(device, n).shape[0]).dtype)


@case
def fill_value_out_of_range(device, n):
    return torch.full((2,), 40 * batch(device, n).shape[0], dtype=torch.uint8, device=device)


@case
def half_precision_equals_a_length(device, n):
    return torch.arange(256.0, 266).bfloat16().to(device) == 252 + batch(device, n).shape[0]


@case
def write_through_data_of_a_loaded_batch(device, n):
    batches = [torch.ones(length, 2) for length in (n, n + 2, n + 1)]
    if device != "cpu":
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        batches = MpDeviceLoader(batches, torch.device(device))
    totals = []
    for x in batches:
        x.data.mul_(2)
        totals.append(x.sum())
    return totals


@case
def result_of_out_is_out(device, n):
    out = torch.empty(0, device=device)
    joined = torch.cat([torch.ones(n, device=device), torch.ones(2, device=device)], out=out)
    joined.add_(1)
    return joined is out, out


@cpu_only
def write_through_numpy(device, n):
    rows = kept(device, n)
    rows.numpy()[0] = 0
    return rows


@case
def deep_copy_keeps_attributes(device, n):
    rows = kept(device, n)
    rows.label = "positives"
    return getattr(copy.deepcopy(rows), "label", None)


# ---- The process dies


@cpu_only
def saved_with_safetensors(device, n):
    from safetensors.torch import load_file, save_file

    with tempfile.NamedTemporaryFile() as file:
        save_file({"rows": kept(device, n)}, file.name)
        return load_file(file.name)["rows"].clone()


@cpu_only
def python_function_applied(device, n):
    return kept(device, n).apply_(lambda value: 2 * value)


@cpu_only
def handed_over_by_capsule(device, n):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(kept(device, n))) + 1


# ---- An error where eager gives an answer


@case
def integers_moved_without_blocking(device, n):
    return torch.arange(n).to(device, non_blocking=True) + 1


@case
def length_in_a_checkpoint_written_by_a_thread(device, n):
    saved, state = io.BytesIO(), {"seen": batch(device, n).shape[0]}
    writer = threading.Thread(target=torch.save, args=(state, saved))
    writer.start()
    writer.join()
    saved.seek(0)
    return torch.load(saved)["seen"]


@case
def mean_of_lengths(device, n):
    rows = batch(device, n).shape[0]
    return statistics.mean([rows, rows + 1]), statistics.mean([rows, rows + 2])


@case
def empty_selection_caught(device, n):
    try:
        return kept(device, 0 if n % 2 else n)[0].cpu()
    except IndexError:
        return torch.zeros(3)


@cpu_only
def ragged_rows_as_a_nested_tensor(device, n):
    return torch.nested.nested_tensor([kept(device, n), kept(device, 2)]).to_padded_tensor(0.0)


@case
def size_by_numpys_keyword(device, n):
    rows = kept(device, n)
    return rows.size(axis=1), rows.sum(axis=0, keepdims=True)


@case
def byte_targets_with_smoothing(device, n):
    scores = kept(device, n)
    return F.cross_entropy(scores, scores.argmax(1).to(torch.uint8), label_smoothing=0.1)


@case
def byte_targets_with_weights_and_smoothing(device, n):
    scores, weight = kept(device, n), torch.tensor([1.0, 2, 3]).to(device)
    return F.cross_entropy(scores, scores.argmax(1).to(torch.uint8), weight, label_smoothing=0.1)


@case
def legacy_constructor_of_a_static_size(device, n):
    x = torch.ones(2, 3).to(device) * 2
    return x.new(x.size()).zero_(), x.new((4, 5))


@case
def empty_maximum_caught_in_a_caller(device, n):
    def peak(rows):
        return rows.amax(0)

    try:
        return peak(kept(device, 0 if n % 2 else n))
    except (ValueError, IndexError):
        return torch.zeros(3)


@cpu_only
def numpy_array_sees_later_writes(device, n):
    rows = kept(device, n)
    array = rows[1:].numpy()
    rows.mul_(2)
    return torch.tensor(array)


@case
def tensor_from_a_list_of_entries(device, n):
    x = batch(device, n) * 2
    return torch.tensor([x[0, 0], x[1, 1], kept(device, n).sum()])


@case
def tensors_swapped(device, n):
    first, second = torch.ones(2).to(device) * n, torch.ones(3).to(device) + 1
    torch.utils.swap_tensors(first, second)
    return first, second


@case
def traced_by_torchscript(device, n):
    return torch.jit.trace(lambda x: x * 2 + 1, torch.ones(2))(torch.ones(2).to(device) * n)


@case
def length_in_a_log(device, n):
    import yaml

    rows = batch(device, n).shape[0]
    return yaml.safe_dump({"rows": rows}), statistics.mean([rows, rows + 1])


@case
def write_through_the_reshape_of_one_row(device, n):
    rows = kept(device, 1 if n % 2 else n) * 1
    rows[:, :2].reshape(-1).zero_()  # a view if there is one row, and otherwise a copy
    return rows


@case
def gradient_through_a_slice_that_covers_all(device, n):
    w = torch.ones(2, 9, device=device, requires_grad=True)
    h = w * 1
    h[:, : kept(device, 9 if n % 2 else n).shape[0]].contiguous().mul_(3)
    return torch.autograd.grad(h.sum(), w)


@case
def grown_parameter_converted(device, n):
    layer = torch.nn.Linear(3, 2).to(device)
    layer.weight.data = torch.cat([batch(device, n), kept(device, 2)])
    layer.double()
    layer.weight.square().sum().backward()
    return layer.weight.detach(), layer.weight.grad, isinstance(layer.weight, torch.nn.Parameter)


@case
def sizes_in_a_checkpoint(device, n):
    save = torch.save if device == "cpu" else __import__("torch_xla").core.xla_model.save
    save({"rows": batch(device, n).shape[0], "kept": kept(device, n).shape}, file := io.BytesIO())
    file.seek(0)
    return [(state := torch.load(file))["rows"], tuple(state["kept"])]


@case
def write_to_the_transpose_of_one_row_on_a_later_step(device, n):
    rows = kept(device, 1 if n % 2 else n) * 1
    columns = rows.t().contiguous()
    if device != "cpu":
        __import__("torch_xla").sync()
    columns.add_(1)
    return rows


@case
def negative_variance_caught(device, n):
    try:
        return F.gaussian_nll_loss(rows := kept(device, n), rows * 2, rows + 1.5 - n % 2 * 2)
    except ValueError:
        return "caught"


@case
def data_set_over_a_selection(device, n):
    return sum(row + 1 for (row,) in torch.utils.data.TensorDataset(kept(device, n)))


@case
def error_suppressed_or_named_by_a_variable(device, n):
    rows, errors, found = kept(device, n), (IndexError, KeyError), []
    with contextlib.suppress(IndexError):
        found.append(rows[5])
    try:
        found.append(rows[6])
    except errors:
        found.append(None)
    return found


@case
def count_in_numpy(device, n):
    count, array = kept(device, n).shape[0], np.ones(2, np.float32)
    alias = array
    array /= count
    dtypes = torch.tensor(np.int32(2) * count).dtype, torch.tensor(np.float64(0.5) * count).dtype
    return alias.tolist(), dtypes, str(np.clip(alias, 0, count).dtype)


@case
def count_hashed_and_scrambled(device, n):
    count = kept(device, n).shape[0]
    return count in {3, 7}, torch.zeros(1, device=device) + (count * 6364136223846793005 + 1) % 1000


@case
def module_converted_after_a_backward(device, n):
    layer = torch.nn.Linear(3, 2).to(device)
    layer(batch(device, n)).sum().backward()
    return layer.bfloat16().weight.grad.dtype


@cpu_only
def written_through_an_address(device, n):
    x = torch.zeros(1)
    array = np.from_dlpack(x)
    array[0] = n
    doubled = x * 2
    array[0] = -1
    return doubled


@cpu_only
def shallow_copy_shares_memory(device, n):
    x = batch(device, n)
    copy.copy(x).add_(1)
    return x


@cpu_only
def as_a_subclass(device, n):
    return batch(device, n).as_subclass(type("Mine", (torch.Tensor,), {})).sum().item()


@case
def gradient_of_a_batch_on_the_host(device, n):
    leaf = torch.ones(n, 3, requires_grad=True)
    leaf.to(device).square().sum().backward()
    return leaf.grad


@case
def embedding_that_renormalizes(device, n):
    table = torch.nn.Embedding.from_pretrained(torch.ones(6, 4), max_norm=1.0).to(device)
    return table((kept(device, n)[:, 0] > 0).long()).sum()


_KEPT = {}


@case
def slice_kept_while_its_base_is_written(device, n):
    base = _KEPT.setdefault(("base", device), torch.zeros(2, 7, device=device)).zero_()
    _KEPT["slice"] = found = base[:, :n].contiguous()
    base.add_(1)
    return found.sum()
