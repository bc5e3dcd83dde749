"""SPMD, replicas and launchers, each in processes of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*words, folder=ROOT, devices=4):
    environment = os.environ | {"CPU_NUM_DEVICES": str(devices), "TF_CPP_MIN_LOG_LEVEL": "2"}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    environment.pop("XLA_EXPERIMENTAL", None)
    done = subprocess.run(
        [sys.executable, "-m", *words], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.xla
@pytest.mark.parametrize(
    "names",
    [
        "loops selections_stay_split captured_steps_keep_annotations weights_are_donated "
        "a_selection_from_an_uneven_split a_write_and_a_sort_on_an_uneven_split "
        "scatters_on_an_uneven_split a_recorded_step_compiles_the_graph_of_later_ones",
        pytest.param("a_checkpoint_loads_without_a_block trainer", marks=pytest.mark.long),
    ],
)
def test_sharded_programs(names):
    run("tests.programs.sharded", *names.split())


@pytest.mark.xla
@pytest.mark.long
def test_a_language_model_gathers_no_more_than_when_padded_by_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    run("tests.programs.sharded", "nothing_more_is_gathered_than_by_hand")


def test_ranks_on_gloo():
    wrapped = "ddp", "ddp_after_steps_alone", "fsdp"
    run("tests.programs.ranks", "by_hand", "exchanges", "one_rank_in_a_block", *wrapped)


SCRIPT = """\
import os, sys, torch

def work(rank, device="cpu"):
    weight = torch.ones(2).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    batches = torch.utils.data.DataLoader(range(17, 21), batch_size=None, num_workers=WORKERS)
    for rows in batches:
        x = torch.ones(rows, 2).to(device) * weight
        if rank == 1:
            len(x[x > 0])
        x.mean().backward()
        optimizer.step()
        if device == "xla":
            sys.modules["torch_xla"].sync()
    print("tracked" if type(x) is not torch.Tensor else "plain", flush=True)

WORKERS = 0
if __name__ == "__main__":
    {start}
"""
RUN = "symshape", "run", "--auto"
LAUNCHES = {
    "spawn": ("torch.multiprocessing.spawn(work, nprocs=2)", RUN),
    "torchrun": (
        "work(int(os.environ['RANK']))",
        (
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "-m",
            *RUN,
        ),
    ),
    "launch": ("import torch_xla; torch_xla.launch(work, ('xla',))", RUN),
    "xmp": (
        "import torch_xla.distributed.xla_multiprocessing as xmp; xmp.spawn(work, ('xla',))",
        RUN,
    ),
}
MARKS = {"launch": [pytest.mark.xla], "xmp": [pytest.mark.xla, pytest.mark.long]}
MARKS |= {"spawn": [], "torchrun": [pytest.mark.long]}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS[name]) for name in LAUNCHES])
def test_each_replica_is_tracked_and_the_report_comes_once(name, tmp_path):
    start, command = LAUNCHES[name]
    (tmp_path / "train.py").write_text(SCRIPT.format(start=start))
    done = run(*command, "train.py", folder=tmp_path, devices=2)
    assert done.stdout.count("tracked") == 2
    assert len(re.findall("^symshape: ", done.stderr, re.MULTILINE)) == 1
    assert "of 2 (1 differed)" in done.stderr and "train.py:10" in done.stderr


@pytest.mark.long
def test_accelerate_launches_a_module_whose_loader_has_workers(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(start="WORKERS = 1; work(0)"))
    launch = "accelerate.commands.launch", "--cpu", "--num_processes=1", "-m"
    done = run(*launch, *RUN, "-m", "train", folder=tmp_path)
    assert done.stdout.count("tracked") == 1
    assert len(re.findall("^symshape: .* in 4 steps", done.stderr, re.MULTILINE)) == 1
