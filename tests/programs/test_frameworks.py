import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.xla

SHORT = "lightning_fit", "trainer_with_lora_and_its_default_optimizer"
SHORT += "supervised_fine_tuning", "diffusion_pipeline"
LONG = "lightning_validates_saves_and_resumes", "trainer_evaluates_saves_and_resumes"


def outcome(name, device, folder):
    done = subprocess.run(
        [sys.executable, "-m", "tests.programs.frameworks", name, device, folder / device],
        env=os.environ | {"USE_TORCH_XLA": str(int(device == "xla"))},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return torch.load(folder / device)


@pytest.mark.parametrize("name", [*SHORT, *(pytest.param(n, marks=pytest.mark.long) for n in LONG)])
def test_a_framework_follows_eager_settles_and_is_followed(name, tmp_path):
    wanted, *_ = outcome(name, "cpu", tmp_path)
    found, compiles, (fields, text, verbose) = outcome(name, "xla", tmp_path)
    print(compiles, text, verbose, sep="\n\n")
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=2e-4)
    assert len(set(compiles[-7:])) <= 2
    assert fields["followed"] >= fields["steps"] / 2
    assert len(text.splitlines()) <= 30
    if "lora" in name:
        assert " in 10 steps" in text.splitlines()[0]
