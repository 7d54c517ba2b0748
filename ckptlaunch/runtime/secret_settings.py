"""Give DeepSpeed the settings that deepspeed.json lacks because they are secret."""

import json
import os
from pathlib import Path

from ckptlaunch.common.mappings import merged
from ckptlaunch.job.withholding import references_in, with_secrets
from ckptlaunch.spec import Spec

_CONFIG = "ACCELERATE_DEEPSPEED_CONFIG_FILE"  # accelerate takes a path or the JSON itself


def restore_secret_settings(spec: Spec) -> None:
    overrides = spec.overrides.deepspeed
    if spec.launches_deepspeed and references_in(overrides):
        in_the_file = json.loads(Path(os.environ[_CONFIG]).read_text(encoding="utf-8"))
        os.environ[_CONFIG] = json.dumps(merged(in_the_file, with_secrets(overrides, os.environ)))
