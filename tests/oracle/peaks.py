"""`python -m tests.oracle.peaks JOBS.json [RANK]` prints one JSON line for each pinned job in the file.

Alone, it is one rank of a fake process group and its tensors are fake: that covers one GPU and FSDP2 at any
size. Under torchrun its ranks and tensors are real, which DDP, FSDP1, ZeRO and bitsandbytes need; keep those small.
The jobs in one file must use the same number of GPUs, or one, and must all use DeepSpeed or none.
"""

import contextlib
import gc
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
import transformers

from ckptlaunch import Job, make_plan
from ckptlaunch.common import patching
from ckptlaunch.hardware.gpu_names import find_gpu
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.job.tasks import Objective, task_named
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.resolve import local_config
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.ring.on_cpu import use_ring_attention_on_cpu
from ckptlaunch.runtime.trained_dtypes import keep_half_shards
from ckptlaunch.weightless.cuda_paths import cuda_paths, trl_kernels
from ckptlaunch.weightless.fake import config_from, meta_model
from ckptlaunch.weightless.meter import Meter
from tests.oracle import real_training
from tests.oracle.fake_tensors import WeightlessMode, make_fake


def load(job, name, mode, trained):
    """Builds a model with random weights, or with fake ones if there is a `mode`."""
    path = local_config(name)
    config = config_from(json.loads(path.read_text()) if path else CATALOGUE[catalogue_name(name)])
    config.use_cache = False
    config.pad_token_id = 1
    config.num_labels = job.labels or task_named(job.task).usual_labels or 1
    dtype = real_training.DTYPES[job.dtype]
    scores = task_named(job.task).objective is Objective.SEQUENCE_SCORE
    model = meta_model(config, dtype, job.attention, scores=scores)
    if mode is None:
        model = type(model)._from_config(model.config, dtype=dtype)
        if job.mode == "qlora":
            model = real_training.quantised(job, model)
    model = real_training.adapted(job, model).train() if trained else model.eval().requires_grad_(False)
    return model if mode is None else make_fake(model, mode)


def tensors_of(model):
    """A model's weights and buffers, and the scales that bitsandbytes hangs on its weights."""
    states = [weight.quant_state for weight in model.parameters() if getattr(weight, "quant_state", None)]
    scales = [(state.absmax, getattr(state.state2, "absmax", None)) for state in states]
    return [*model.parameters(), *model.buffers(), *scales]


def metered_step(plan, real):
    """Trains a job, and returns the meter after a step that starts with the optimizer's state in place."""
    job = plan.job
    strategy = strategy_named(job.strategy)
    mode = None if real else WeightlessMode()
    meter = Meter(label=lambda operation, tensor: f"{operation} {tuple(tensor.shape)} {tensor.dtype}")
    with contextlib.ExitStack() as stack:
        own_attention = torch.nn.functional.scaled_dot_product_attention
        padded = job.padded and job.context_parallel == 1
        stack.enter_context(cuda_paths(padded=padded, has_flash=find_gpu(job.gpu_type).has_flash_attention))
        if job.context_parallel > 1:  # the ring is made of calls to torch's own kernel
            stack.enter_context(
                patching.replace("torch.nn.functional:scaled_dot_product_attention", by=own_attention)
            )
            # On fake tensors a wait returns a copy, where a real one returns its input.
            stack.enter_context(
                patching.replace("torch.distributed._functional_collectives:wait_tensor", by=lambda x: x)
            )
        # ZeRO-3 changes these two for the whole process, and the next job must not find them changed.
        stack.enter_context(patching.decorate("torch.nn.functional:linear", by=lambda linear: linear))
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()

        if plan.spec.keeps_half_shards:
            stack.enter_context(
                patching.decorate("accelerate.accelerator:fsdp2_prepare_model", by=lambda own: own)
            )
            keep_half_shards()

        model = load(job, job.model, mode, trained=True)
        teacher = job.teacher and load(job, job.teacher, mode, trained=False)
        real_training.run_in_pieces(plan.spec, model)
        if plan.spec.fused_loss == "trl":
            from trl.trainer.utils import add_fused_lm_head

            stack.enter_context(trl_kernels())
            add_fused_lm_head(model if job.mode == "full" else model.get_base_model())
        real_training.checkpoint(job, model)
        accelerator = real_training.accelerator_for(plan)

        stack.enter_context(mode or contextlib.nullcontext())
        stack.enter_context(meter.running())
        meter.track([tensors_of(each) for each in (model, teacher) if each])
        loop = real_training.Loop(job, accelerator, model, teacher)
        # DDP rebuilds its buckets, and ZeRO-3 starts to prefetch, after the first step.
        for _ in range(3 if strategy.uses_ddp or strategy.partitions_on_load else 2):
            gc.collect()
            meter.reset_peak()
            loop.step()
    return meter


def start_ranks(plans, rank=0):
    """Starts the process group that these jobs need. Returns whether its ranks are real."""
    real = "RANK" in os.environ
    ranks = max(plan.job.gpus for plan in plans)
    if real:
        torch.distributed.init_process_group("gloo")
    elif ranks > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1"
        )
        torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    uses_deepspeed = strategy_named(plans[0].job.strategy).uses_deepspeed
    os.environ["ACCELERATE_USE_DEEPSPEED"] = str(uses_deepspeed).lower()
    os.environ["ACCELERATE_USE_FSDP"] = str(not uses_deepspeed).lower()
    use_cpu_ranks()
    use_ring_attention_on_cpu()
    return real


def read_plans(path):
    return [make_plan(Job(**job)) for job in json.loads(Path(path).read_text())]


def report(index, **result):
    """Prints a job's result in one write, so that the lines of several ranks do not mix."""
    os.write(1, (json.dumps({"job": index, **result}) + "\n").encode())


def main(path, rank="0"):
    plans = read_plans(path)
    real = start_ranks(plans, int(rank))
    gc.freeze()  # the libraries' own objects need no collecting between steps
    for index, plan in enumerate(plans):
        meter = metered_step(plan, real)
        largest = Counter()
        for allocation in meter.at_peak:
            largest[allocation.label] += allocation.size
        report(index, peak=meter.peak, largest=largest.most_common(16))


if __name__ == "__main__":
    main(*sys.argv[1:])
