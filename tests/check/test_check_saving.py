"""The two faults that lose a finished run's weights, in real launches."""

import subprocess
from pathlib import Path

import pytest

from tests.check.check_cases import faults, fsdp, inline
from tests.support.launching import torchrun_environment
from tests.support.paths import SCRIPTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "rules"),
    [
        (fsdp(2, "state_dict_type: null"), ["sharded-state-dict-saves-nothing"]),
        (fsdp(2), []),
        (inline("zero_stage: 3"), ["zero3-saves-no-weights"]),
        (inline("zero_stage: 3", "zero3_save_16bit_model: true"), []),
    ],
    ids=["fsdp2-default", "fsdp2-full", "zero3-default", "zero3-gathered"],
)
def test_save_model_writes_weights_only_where_check_is_silent(config, rules, tiny, here):
    Path("accelerate.yaml").write_text(config + "main_process_port: 0\n")
    assert faults("accelerate.yaml") == rules
    script = SCRIPTS / "saves_model.py"
    launch = ["accelerate", "launch", "--config_file", "accelerate.yaml", "--num_processes", "1"]
    done = subprocess.run(
        [*launch, "-m", "ckptlaunch.runtime.cpu", script, tiny / "model"],
        env=torchrun_environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert Path("out/model.safetensors").exists() == (rules == [])
