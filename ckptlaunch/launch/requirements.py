"""The libraries and compilers that a plan needs."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import section
from ckptlaunch.job.choices import BITSANDBYTES_QUANTS
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.trainer_table import is_on
from ckptlaunch.libraries.versions import installed, require
from ckptlaunch.spec import Spec

_FOR_TRITON = "Triton compiles its kernels on first use"


def missing_libraries(spec: Spec, script: Script, stored_as: str | None = None) -> Iterator[str]:
    """Yields a message for each library that the job needs and that is absent or of the wrong release.

    `stored_as` is the checkpoint's format, if it is quantised.
    """
    training = spec.training
    strategy = spec.layout.strategy
    needs = {"torch": "Launching", "accelerate": "Launching"}
    if not training.is_own_loop or "from_pretrained" in script.names:
        needs["transformers"] = "The script"
    if training.uses_trl:
        needs["trl"] = "The script"
    if training.generates and training.vllm != "none":
        needs["vllm"] = f"vllm {training.vllm}"
    if training.has_adapters:
        needs["peft"] = f"mode {training.mode}"
    if training.quant in BITSANDBYTES_QUANTS:
        needs["bitsandbytes"] = f"quant {training.quant}"
    if library := find_optimizer(training.optimizer).library:
        needs[library] = f"optimizer {training.optimizer}"
    if strategy.uses_deepspeed:
        needs["deepspeed"] = f"strategy {strategy.name}"
    if spec.liger_arguments:
        needs["liger_kernel"] = (
            "A fused loss with this trainer" if spec.fused_loss == "liger" else "kernels liger"
        )
    if training.attention == "flash" and installed().keys().isdisjoint(("kernels", "flash_attn_3")):
        needs["flash_attn"] = "attention flash"
    if training.attention == "flash3" and "kernels" not in installed():
        needs["flash_attn_3"] = "attention flash3, unless the kernels package fetches it from the hub,"
    if stored_as == "compressed-tensors":
        needs["compressed_tensors"] = "Dequantising the checkpoint"
    for library, purpose in needs.items():
        try:
            require(library, purpose)
        except InputError as error:
            yield str(error)


def missing_compilers(spec: Spec, script: Script) -> Iterator[str]:
    """Yields a message for each program that the job needs to build its kernels and that is not on PATH."""
    variables = {**os.environ, **spec.overrides.env}
    for program, purpose in _compilers_needed(spec, script, variables).items():
        name, _, _options = program.partition(" ")  # as in CXX="ccache g++"
        if shutil.which(name, path=variables.get("PATH")):
            continue
        is_beside_python = Path(sys.executable).with_name(Path(name).name or "c++").exists()
        if is_beside_python:
            fix = "Activate the virtual environment that holds it"
        else:
            fix = "Install it, or load its module"
        yield f"{purpose}, and needs {name}, which is not on PATH. {fix}."
    if _uses_triton(spec, script) and not _has_python_headers(variables):
        yield f"{_FOR_TRITON}, and needs Python.h, which is missing. Install this Python's python3-dev package."


def _has_python_headers(variables: dict[str, str]) -> bool:
    added = [
        folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in variables.get(name, "").split(os.pathsep)
    ]
    return any(Path(folder, "Python.h").exists() for folder in (sysconfig.get_path("include"), *added))


def _compilers_needed(spec: Spec, script: Script, variables: dict[str, str]) -> dict[str, str]:
    """Each program, with what it is needed for."""
    on_gpus = not spec.machine.on_cpu
    needs = {}
    if op := _deepspeed_op(spec):
        purpose = f"DeepSpeed builds its {op} op on first use"
        needs = dict.fromkeys((variables.get("CXX", "c++"), "ninja"), purpose)
        if op != "cpu_adam" and on_gpus and not shutil.which("hipcc"):
            cuda = Path(variables.get("CUDA_HOME") or variables.get("CUDA_PATH") or "/usr/local/cuda")
            if not (cuda / "bin/nvcc").exists():
                needs["nvcc"] = purpose
    if spec.training.compile and not on_gpus:
        needs[variables.get("CXX", "g++")] = "torch.compile builds its kernels on first use"
    if _uses_triton(spec, script):
        compiler = variables.get("CC") or ("clang" if shutil.which("clang") else "gcc")
        needs[compiler] = _FOR_TRITON
    return needs


def _uses_triton(spec: Spec, script: Script) -> bool:
    """Liger, TRL's fused loss and `torch.compile` all run Triton's kernels on a GPU."""
    training = spec.training
    compiles = (
        spec.fused_loss in ("trl", "liger")
        or training.kernels == "liger"
        or training.compile
        or is_on(script.settings, "torch_compile")
    )
    return compiles and not spec.machine.on_cpu


def _deepspeed_op(spec: Spec) -> str | None:
    """The op that DeepSpeed would build, if any. Our own config needs none, but overrides can ask for one."""
    if not spec.layout.strategy.uses_deepspeed:
        return None
    overrides = spec.overrides.deepspeed
    is_adam = str(section(overrides, "optimizer").get("type", "")).lower() in ("adam", "adamw")
    uses_deepspeeds_adam = is_adam and not section(overrides, "optimizer", "params").get("torch_adam")
    if spec.layout.offload.optimizer and (
        uses_deepspeeds_adam or overrides.get("zero_force_ds_cpu_optimizer")
    ):
        op = "cpu_adam"
    elif uses_deepspeeds_adam:
        op = "fused_adam"
    else:
        return None
    package = importlib.util.find_spec("deepspeed")
    prebuilt = package and package.origin and any(Path(package.origin).parent.glob(f"ops/adam/{op}_op*.so"))
    return None if prebuilt else op
