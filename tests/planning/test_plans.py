"""A plan stands by itself."""

import copy
import pickle

from ckptlaunch import Job, make_plan, render_files

JOB = {"model": "1b", "gpu_type": "a100-80gb"}


def test_changing_a_plans_job_changes_no_plan():
    first = make_plan(Job(**JOB))
    before = first.to_dict(), render_files(first)
    for mapping in (first.job.env, first.job.accelerate, first.job.deepspeed, first.job.slurm["options"]):
        mapping["X"] = "1"
    first.job.slurm["setup"].append("true")
    first.to_dict()["job"]["accelerate"]["X"] = "1"
    first.to_dict()["memory"]["parts"].clear()
    for plan in (first, make_plan(Job(**JOB))):
        assert (plan.to_dict(), render_files(plan)) == before


def test_a_job_and_its_plan_share_no_mapping_with_the_caller():
    overrides = {"zero_optimization": {"stage": 2}}
    job = Job(**JOB, deepspeed=overrides)
    plan = make_plan(job)
    overrides["zero_optimization"]["stage"] = 3
    assert job.deepspeed == {"zero_optimization": {"stage": 2}}
    job.deepspeed["zero_optimization"]["stage"] = 1
    assert plan.to_dict()["job"]["deepspeed"] == {"zero_optimization": {"stage": 2}}


def test_jobs_can_be_hashed_and_plans_copied():
    plan = make_plan(Job(**JOB, env={"A": "b"}))
    other = make_plan(Job(**JOB, seq_len=512))
    assert len({plan.job, Job(**plan.job.to_dict()), other.job}) == 2
    for copied in (copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert (copied.spec, copied.to_dict()) == (plan.spec, plan.to_dict())
