"""Ask the formula and the oracle about the same jobs."""

import json
import subprocess
import sys

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate import margin
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.estimate.workload import workload_for
from ckptlaunch.models.resolve import find_shapes
from tests.support.launching import torchrun_environment
from tests.support.paths import ROOT

TWO_RANKS = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def formula(job):
    """The estimated peak under accelerate, less the temporaries inside kernels, which no trace can see."""
    spec = make_plan(Job(**job)).spec
    shapes = find_shapes(spec.training)
    memory = estimate_memory(spec, shapes, kernel_scratch=False)
    with_fp32_output = memory.phases["loss"] + margin.output_upcast(workload_for(spec, shapes.trained))
    return max(memory.peak_allocated_bytes, with_fp32_output)


def oracle(jobs, folder, real=False, module="tests.oracle.peaks", rank=None):
    """For each job, the result of its fullest rank."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    torchrun = ["-m", "torch.distributed.run", *TWO_RANKS.split()] if real else []
    command = [sys.executable, *torchrun, "-m", module, folder / "jobs.json", *([str(rank)] if rank else [])]
    done = subprocess.run(command, cwd=ROOT, env=torchrun_environment(), capture_output=True, text=True)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"job"')]
    fullest = {result["job"]: result for result in sorted(results, key=lambda result: result["peak"])}
    assert len(fullest) == len(jobs), f"The oracle stopped at {jobs[len(fullest)]}\n{done.stderr[-30000:]}"
    return [fullest[index] for index in range(len(jobs))]
