"""The estimator's oracle: the peak of a job's real code, counted tensor by tensor.

`python -m ckptlaunch.weightless.oracle JOBS.json` prints one JSON line for each pinned job in the file.
Alone, it is rank 0 of a fake process group and its tensors are fake: that covers one GPU and FSDP2 at any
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
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ckptlaunch.common import patching
from ckptlaunch.common.documents import read_document
from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.job import Job
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.resolve import local_config
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import make_plan
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.observe import DTYPES
from ckptlaunch.weightless import training
from ckptlaunch.weightless.cuda_paths import cuda_paths, trl_kernels
from ckptlaunch.weightless.fake import WeightlessMode, config_from, make_fake, meta_model
from ckptlaunch.weightless.meter import Meter


def _model(job: Job, name: str, mode: WeightlessMode | None, trained: bool = True) -> Any:
    path = local_config(name)
    config = config_from(read_document(path).data if path else CATALOGUE[catalogue_name(name) or name])
    config.use_cache, config.pad_token_id, config.num_labels = False, 1, 1
    model = meta_model(config, DTYPES[job.dtype], job.attention, scores=job.task == "reward")
    if mode is not None:
        return make_fake(training.adapted(job, model) if trained else model, mode)
    model = type(model)._from_config(model.config, dtype=DTYPES[job.dtype])
    if job.mode == "qlora":
        model = training.quantised(job, model)
    return training.adapted(job, model) if trained else model


def _forward(job: Job, model: Any, teacher: Any, batch: dict[str, Any]) -> list[Any]:
    """The loss, then whatever else a loop's `outputs` would hold."""
    with training.autocast(job):
        if job.task == "reward":
            return [model(**batch).logits.sum()]
        outputs = model(**batch, **({"fused_lm_head": True} if job.loss == "fused" else {}))
    if job.task != "distill":
        return [outputs.loss, outputs.get("logits")]
    from trl.experimental.gkd import GKDTrainer

    logits = outputs.logits.float() if job.mixed_precision != "no" else outputs.logits
    del outputs
    with torch.no_grad(), training.autocast(job):
        teacher_logits = teacher(**batch).logits.to(logits.dtype)
    return [GKDTrainer.generalized_jsd_loss(logits[:, :-1], teacher_logits[:, :-1], reduction="sum")]


def traced_peak(plan: Plan, real: bool) -> Meter:
    """The meter after a step that starts with the optimizer's state in place."""
    job, mode = plan.job, None if real else WeightlessMode()
    meter = Meter(label=lambda operation, tensor: f"{operation} {tuple(tensor.shape)} {tensor.dtype}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            cuda_paths(padded=job.padded, has_flash=find_gpu(job.gpu_type).has_flash_attention)
        )
        # Undo what an earlier ZeRO-3 job changed for the whole process.
        stack.enter_context(patching.decorate("torch.nn.functional:linear", by=lambda linear: linear))
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        model = _model(job, job.model, mode).train()
        teacher = (
            _model(job, job.teacher, mode, trained=False).eval().requires_grad_(False)
            if job.teacher
            else None
        )
        if job.loss == "fused":
            from trl.trainer.utils import add_fused_lm_head

            stack.enter_context(trl_kernels())
            add_fused_lm_head(model.get_base_model() if job.mode != "full" else model)
        training.checkpoint(plan, model)
        accelerator = None if job.strategy == "single" else training.accelerator_for(plan)
        if job.backend == "fsdp" and job.fsdp_version == 1 and job.mode != "full":
            transformers.integrations.fsdp.update_fsdp_plugin_peft(model, accelerator)

        stack.enter_context(mode or contextlib.nullcontext())
        stack.enter_context(meter.running())
        for module in filter(None, (model, teacher)):
            meter.track([*module.parameters(), *module.buffers(), *_quantisation_scales(module)])
        model, optimizer = _prepared(job, accelerator, model)
        batch, held = training.batch_for(job), list[Any]()
        # DDP rebuilds its buckets, and ZeRO-3 starts to prefetch, after the first step.
        for _ in range(3 if job.strategy in ("ddp", "zero3") else 2):
            gc.collect()
            meter.reset_peak()
            training.train_step(
                job, accelerator, model, optimizer, lambda: _forward(job, model, teacher, batch), held
            )
    return meter


def _prepared(job: Job, accelerator: Any, model: Any) -> tuple[Any, Any]:
    if job.backend == "deepspeed":
        model, optimizer = accelerator.prepare(model, training.make_optimizer(job, model))
        return model, optimizer
    if job.backend == "fsdp" and job.fsdp_version == 2:
        with unset_fake_temporarily():  # FSDP2 reads its mesh, a small tensor of rank numbers
            model, _ = accelerator.prepare(model, training.make_optimizer(job, model))
    elif accelerator is not None:
        model = accelerator.prepare_model(model, device_placement=False)
    # Made anew: accelerate finds an optimizer's sharded parameters by addresses, which fake tensors lack.
    return model, training.make_optimizer(job, model)


def _quantisation_scales(model: Any) -> list[Any]:
    states = [state for p in model.parameters() if (state := getattr(p, "quant_state", None)) is not None]
    return [(state.absmax, getattr(state.state2, "absmax", None)) for state in states]


def main(path: str) -> None:
    plans = [make_plan(Job(**job)) for job in json.loads(Path(path).read_text())]
    real, ranks = "RANK" in os.environ, max(plan.job.gpus for plan in plans)
    if real:
        torch.distributed.init_process_group("gloo")
    elif ranks > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    deepspeed = plans[0].job.backend == "deepspeed"
    os.environ.update(
        ACCELERATE_USE_DEEPSPEED=str(deepspeed).lower(), ACCELERATE_USE_FSDP=str(not deepspeed).lower()
    )
    use_cpu_ranks()
    gc.freeze()  # the libraries' own objects need no collecting between steps
    for index, plan in enumerate(plans):
        meter = traced_peak(plan, real)
        largest = Counter[str]()
        for allocation in meter.at_peak:
            largest[allocation.label] += allocation.size
        result = {
            "job": index,
            "rank": int(os.environ.get("RANK", 0)),
            "peak": meter.peak,
            "largest": largest.most_common(16),
        }
        os.write(1, (json.dumps(result) + "\n").encode())


if __name__ == "__main__":
    main(sys.argv[1])
