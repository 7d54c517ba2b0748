"""Train random models for a few steps on one card, in a hand-written loop, and measure each one's peak and speed."""

import gc
import time
import traceback
from typing import Any

import torch
import transformers

from ckptlaunch import Job, make_plan
from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.writing import write_report
from ckptlaunch.runtime.adapters import lora_config_for
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.checkpointing import checkpoint_blocks
from ckptlaunch.runtime.loading import quantisation_config
from ckptlaunch.runtime.observe import DTYPES
from ckptlaunch.runtime.sdpa import group_queries_only_for_flash
from ckptlaunch.selftest.task_files import REPORT, TASK
from ckptlaunch.spec import Spec
from ckptlaunch.weightless.fake import config_from

_WARM_UP_STEPS = 2


def _build(spec: Spec, settings: dict[str, Any]) -> Any:
    training, dtype = spec.training, DTYPES[spec.layout.dtype]
    config = config_from(settings)
    config.use_cache, config.pad_token_id = False, None
    attention = {"attn_implementation": "eager"} if training.attention == "eager" else {}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **attention)
    if training.is_quantised:
        model = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            dtype=dtype,
            quantization_config=quantisation_config(spec),
        )
    if training.has_adapters:
        from peft import get_peft_model

        model = get_peft_model(model, lora_config_for(training, model))
    blocks = find_blocks(model)
    if layers := spec.layout.checkpointed_layers(len(blocks)):
        offload = spec.layout.offload.activations
        checkpoint_blocks(blocks[:layers], offload=offload, keep_last=layers == len(blocks))
    return model.train()


def _optimizer(spec: Spec, model: Any) -> Any:
    arguments = transformers.TrainingArguments(optim=spec.training.optimizer, report_to="none")
    kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    return kind([parameter for parameter in model.parameters() if parameter.requires_grad], **options)


def _measure(spec: Spec, settings: dict[str, Any], steps: int) -> dict[str, Any]:
    training = spec.training
    model = _build(spec, settings)
    optimizer = _optimizer(spec, model)
    ids = torch.randint(model.config.vocab_size, (spec.layout.micro_batch, training.seq_len), device="cuda")
    mask = None
    if spec.padded:
        mask = torch.ones_like(ids)
        mask[:, -1] = 0

    def train(count: int) -> None:
        for _ in range(count):
            for _ in range(spec.grad_accum):
                with torch.autocast("cuda", DTYPES[training.mixed_precision]):
                    loss = model(input_ids=ids, attention_mask=mask, labels=ids).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    gc.collect()  # the model from which a quantised one was made
    train(_WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    train(steps - _WARM_UP_STEPS)
    tokens = (steps - _WARM_UP_STEPS) * spec.grad_accum * ids.numel()
    return {
        "outcome": "ok",
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "tokens_per_second_per_gpu": tokens / (time.perf_counter() - start),
    }


def main() -> None:
    task = read_json(TASK)
    deadline = time.monotonic() + task["seconds"]
    group_queries_only_for_flash()
    measured: dict[str, Any] = {}
    for name, each in task["jobs"].items():
        try:
            measured[name] = _measure(make_plan(Job(**each["job"])).spec, each["config"], task["steps"])
        except torch.OutOfMemoryError:
            measured[name] = {"outcome": "oom"}
        except Exception as error:  # one architecture's trouble leaves the others to be measured
            traceback.print_exc()
            measured[name] = {"error": traceback.format_exception_only(error)[0].strip()}
        write_report(REPORT, measured)
        if time.monotonic() > deadline:
            return
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
