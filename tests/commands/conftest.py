import shutil

import pytest

from tests.support.paths import SUPPORT


@pytest.fixture
def project(here, monkeypatch):
    """A working directory with a training script, its configs and shell scripts, and no default config."""
    shutil.copytree(SUPPORT / "shell_project", here, dirs_exist_ok=True)
    monkeypatch.setattr("ckptlaunch.commands.command_configs.default_accelerate_config", lambda _: None)
    monkeypatch.setattr("ckptlaunch.commands.training_command.default_accelerate_config", lambda _: None)
    for name in ("MODEL", "LENGTH", "DEBUG", "EXTRA_ARGS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return here
