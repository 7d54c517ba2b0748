"""The traces that ship with the catalogue are whole and fresh. `make traces` makes them again."""

import json
import subprocess
import sys

import pytest

from ckptlaunch.common.tested import TESTED
from ckptlaunch.libraries.versions import installed
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.ship_traces import models_to_ship, settings_to_ship, traced_afresh
from ckptlaunch.models.trace_process import end_trace_process
from ckptlaunch.models.trace_protocol import Setting
from ckptlaunch.models.tracer import SHIPPED, STRUCTURE, key_of, read_shipped, shipped_path

STALE = "The shipped traces are stale. Run `make traces`."
ONE_OF_EACH_TYPE = {config["model_type"]: name for name, config in reversed(models_to_ship().items())}
QUICK = ("qwen3_5", "lfm2")


def test_each_model_has_a_trace_for_every_setting_and_no_file_is_left_over():
    for name, config in models_to_ship().items():
        shipped = read_shipped(config)
        assert shipped, f"{name}: {STALE}"
        structure = json.loads(shipped[STRUCTURE])
        assert structure["traced_with"] == TESTED["transformers"], STALE
        assert {key_of(setting) for setting in settings_to_ship(config, structure)} <= set(shipped), STALE
    assert set(SHIPPED.iterdir()) == set(map(shipped_path, models_to_ship().values())), STALE


@pytest.mark.skipif(
    any(installed().get(library) != TESTED[library] for library in ("torch", "transformers", "peft")),
    reason="the traces are of the tested releases",
)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if kind in QUICK else (pytest.mark.slow, pytest.mark.cold))
        for kind, name in ONE_OF_EACH_TYPE.items()
    ],
)
def test_a_fresh_trace_is_the_shipped_one(name):
    end_trace_process()  # one that an earlier test forked has another hash seed
    config = CATALOGUE[name]
    shipped = read_shipped(config)
    fresh = traced_afresh(config, None)
    of_tower = fresh[STRUCTURE]["vision"] is not None
    fresh |= traced_afresh(config, Setting(of_tower=of_tower, weight_width=4, autocast=True, trained=True))
    assert len(fresh) == 3
    assert {key: json.loads(shipped[key]) for key in fresh} == fresh, STALE


def test_the_catalogue_plans_in_every_mode_with_no_library_and_no_cache(tmp_path):
    program = """
import sys
sys.modules["ckptlaunch.models.trace_process"] = None  # so that importing it fails
from ckptlaunch import Job, make_plan
for model, keys in (
    ("Qwen3.5-35B-A3B", {"mode": "lora", "kernels": "none", "images": 1}),
    ("gemma-3-12b-it", {"mode": "qlora", "kbit_upcast": True, "images": 2, "attention": "eager"}),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B", {"mode": "full", "mixed_precision": "no", "dtype": "fp32"}),
):
    print(make_plan(Job(model=model, gpus=16, gpu_type="h100", **keys)).verdict)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.stdout.split(), done.stderr) == (["fits"] * 3, "")
