"""The files of the presets are what the planner renders today."""

from ckptlaunch import render_files
from ckptlaunch.job.job_files import preset_names
from tests.support.commands import cli
from tests.support.paths import ROOT
from tests.support.render_presets import preset_plan


def test_every_preset_is_current_and_fits():
    folders = sorted(path.name for path in (ROOT / "presets").iterdir() if path.is_dir())
    assert folders == preset_names()
    assert len(folders) == 20
    plans = {name: preset_plan(name) for name in folders}
    for name, plan in plans.items():
        stored = {
            path.name: path.read_text()
            for path in (ROOT / "presets" / name).iterdir()
            if path.name != "job.yaml"
        }
        assert plan.verdict == "fits", name
        assert stored == render_files(plan), f"{name} is stale: run `make presets`"
        assert name in cli("presets").stdout
    jobs = [plan.job for plan in plans.values()]
    assert {job.mode for job in jobs} == {"full", "lora", "qlora"}
    assert {job.strategy for job in jobs} >= {"single", "ddp", "fsdp", "zero2", "zero3"}
    assert any(job.offload == ("activations",) and job.seq_len > 65536 for job in jobs)
    assert any(job.context_parallel > 1 for job in jobs)
    assert any(job.images for job in jobs)
    assert {job.vllm for job in jobs if job.task == "grpo"} == {"none", "colocate"}
    traced = [plan.shape for plan in plans.values() if plan.shape.is_traced]
    assert any(shape.kernel_packages for shape in traced), "a hybrid"
    assert any(shape.has_experts for shape in traced)
