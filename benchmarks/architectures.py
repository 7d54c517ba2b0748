"""Plan default LoRA for every causal and vision-language architecture that the installed transformers has.

    python benchmarks/architectures.py [MODEL_TYPE ...]

An architecture counts if transformers can build it from its default config and PEFT accepts it. Each plan's total and
trained parameters are compared with PEFT's. The script exits with 1 if under 90% get a plan, or if a count differs.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.common.cache import CACHE_VARIABLE

TARGET_SHARE = 0.9


def architectures():
    """The class of each model type. A type that has both kinds is taken with its vision tower."""
    names = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return dict(sorted(names.items()))


def with_adapters(model_class, config, targets):
    """Gives the model's parameters, and those that PEFT trains."""
    with torch.device("meta"):
        model = model_class._from_config(config)
        total = sum(weight.numel() for weight in model.parameters())
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))
    return total, adapted.get_nb_trainable_parameters()[0]


def outcome(model_type, class_name, folder):
    """One of left out, refused, differs and planned, with what there is to say."""
    try:
        model_class = getattr(transformers, class_name)
        transformers.CONFIG_MAPPING[model_type](architectures=[class_name]).save_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        counts = with_adapters(model_class, config, "all-linear")
    except Exception as error:
        return "left out", f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
    start = time.perf_counter()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            plan = make_plan(Job(model=str(folder), gpus=8, gpu_type="h100"))
    except InputError as error:
        return "refused", str(error).replace(str(folder), "it")
    seconds = time.perf_counter() - start
    if plan.job.lora_targets != ("all-linear",):
        counts = with_adapters(model_class, config, list(plan.job.lora_targets))
    model = plan.to_dict()["model"]
    planned = model["parameters"], plan.trainable_parameters
    if planned != counts:
        return "differs", f"{planned} parameters in all and trained, where PEFT has {counts}"
    return "planned", f"{seconds:.1f} s"


def main(chosen):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[CACHE_VARIABLE] = scratch
        for model_type, class_name in architectures().items():
            if not chosen or model_type in chosen:
                results[model_type], detail = outcome(model_type, class_name, Path(scratch, model_type))
                print(f"{model_type:32} {results[model_type]:9} {detail}", flush=True)
    tally = {
        kind: list(results.values()).count(kind) for kind in ("planned", "differs", "refused", "left out")
    }
    share = (tally["planned"] + tally["differs"]) / (len(results) - tally["left out"])
    print(f"\n{json.dumps(tally)}: {share:.1%} get a plan")
    return int(share < TARGET_SHARE or tally["differs"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
