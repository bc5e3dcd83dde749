"""torch_xla's import-time settings, its launcher and SPMD, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROCESSES = {
    "XLA_USE_BF16=1": "indices_with_bfloat16_everywhere exact_indices no_floats_in_the_graph "
    "exact_sizes_from_floats",
    "XLA_DOWNCAST_BF16=1": "exact_indices exact_sizes_from_floats",
    "XLA_USE_32BIT_LONG=1": "selection_with_32_bit_longs exact_indices mean_and_gradient",
    "XLA_ALWAYS_ALLREDUCE=1": "training_under_launch all_reduce_after_a_read collectives_on_views "
    "replayed_all_reduce replayed_syncfree_optimizer replay_in_eager_mode "
    "recurrent_layer_in_eager_mode check_inside_a_full_graph no_floats_in_the_graph",
    "CPU_NUM_DEVICES=2": "sharding",
}
LONG = {"XLA_DOWNCAST_BF16=1", "CPU_NUM_DEVICES=2"}


@pytest.mark.xla
@pytest.mark.parametrize(
    "setting", [pytest.param(s, marks=[pytest.mark.long] * (s in LONG)) for s in PROCESSES]
)
def test_programs_pass_in_their_environment(setting):
    environment = os.environ | dict([setting.split("=")])
    environment.pop("XLA_EXPERIMENTAL", None)
    command = [sys.executable, "-m", "tests.programs.xla_processes", *PROCESSES[setting].split()]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
