"""`python -m tests.oracle.references JOBS.json` prints what rank 0 holds of each FSDP2 job's reference model."""

import sys

from trl.models.utils import prepare_fsdp

from ckptlaunch.weightless.meter import Meter
from tests.oracle import peaks, real_training


def main(path):
    plans = peaks.read_plans(path)
    peaks.start_ranks(plans)
    for index, plan in enumerate(plans):
        reference = peaks.load(plan.job, plan.job.model, mode=None, trained=False)
        sharded = prepare_fsdp(reference, real_training.accelerator_for(plan))
        meter = Meter()
        meter.track(sharded.parameters())
        peaks.report(index, peak=meter.live)


if __name__ == "__main__":
    main(sys.argv[1])
