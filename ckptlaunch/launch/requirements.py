"""The libraries and compilers that a plan needs."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.legacy import loss_is_liger
from ckptlaunch.job import Job
from ckptlaunch.libraries.arguments import switch
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.versions import installed, require
from ckptlaunch.libraries.zero_settings import section


def missing_libraries(job: Job, script: Script) -> Iterator[str]:
    needs = {"torch": "Launching", "accelerate": "Launching"}
    if job.trainer != "custom" or "from_pretrained" in script.names:
        needs["transformers"] = "The script"
    if job.trainer == "trl":
        needs["trl"] = "The script"
    if job.mode != "full":
        needs["peft"] = f"mode {job.mode}"
    if job.quant in ("nf4", "fp4", "int8"):
        needs["bitsandbytes"] = f"quant {job.quant}"
    if library := find_optimizer(job.optimizer).library:
        needs[library] = f"optimizer {job.optimizer}"
    if job.backend == "deepspeed":
        needs["deepspeed"] = f"strategy {job.strategy}"
    if loss_is_liger(job) and job.trainer != "custom":
        needs["liger_kernel"] = "A fused loss with this trainer"
    if job.attention == "flash" and installed().keys().isdisjoint(("kernels", "flash_attn_3")):
        needs["flash_attn"] = "attention flash"
    for library, purpose in needs.items():
        try:
            require(library, purpose)
        except InputError as error:
            yield str(error)


def missing_compilers(job: Job, script: Script) -> Iterator[str]:
    variables = {**os.environ, **job.env}
    needs = {}
    if op := _deepspeed_op(job):
        purpose = f"DeepSpeed builds its {op} op on first use"
        needs = dict.fromkeys((variables.get("CXX", "c++"), "ninja"), purpose)
        if op != "cpu_adam" and job.gpu_type != "cpu" and not shutil.which("hipcc"):
            cuda = Path(variables.get("CUDA_HOME") or variables.get("CUDA_PATH") or "/usr/local/cuda")
            needs |= {} if (cuda / "bin/nvcc").exists() else {"nvcc": purpose}
    if job.gpu_type != "cpu" and (loss_is_liger(job) or switch(script.settings(), "torch_compile")):
        compiler = variables.get("CC") or ("clang" if shutil.which("clang") else "gcc")
        needs[compiler] = "Triton compiles its kernels on first use"
    for program, purpose in needs.items():
        name = program.partition(" ")[0]
        if not shutil.which(name, path=variables.get("PATH")):
            beside_python = Path(sys.executable).with_name(Path(name).name or "c++").exists()
            fix = (
                "Activate the virtual environment that holds it"
                if beside_python
                else "Install it, or load its module"
            )
            yield f"{purpose}, and needs {name}, which is not on PATH. {fix}."


def _deepspeed_op(job: Job) -> str | None:
    """Our own config needs none. The job's overrides can ask for DeepSpeed's optimizers."""
    if job.backend != "deepspeed":
        return None
    own = section(job.deepspeed, "optimizer")
    adam = str(own.get("type", "")).lower() in ("adam", "adamw") and not section(own, "params").get(
        "torch_adam"
    )
    if "optimizer" in job.offload and (adam or job.deepspeed.get("zero_force_ds_cpu_optimizer")):
        op = "cpu_adam"
    elif adam:
        op = "fused_adam"
    else:
        return None
    package = importlib.util.find_spec("deepspeed")
    prebuilt = package and package.origin and any(Path(package.origin).parent.glob(f"ops/adam/{op}_op*.so"))
    return None if prebuilt else op
