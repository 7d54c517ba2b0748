"""Fill in what a job leaves out, apart from the choices that the search makes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.legacy import spec_of
from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.gpus import Gpu, find_gpu
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed, spelled
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.configs import stated_keys
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning import request as source
from ckptlaunch.planning.request import Request, contradiction

ASSUMED_GPU = "a100-80gb"
GPUS_A_NODE = 8
_CLUSTER_CPU_RANK_GIB = 16
_GLOBAL_BATCH = 32
_CONSTANTS: dict[str, Any] = {
    "revision": "main",
    "seq_len": 2048,
    "attention": "sdpa",
    "trainer": "transformers",
    "keep_logits": False,
    "lora_rank": 16,
    "lora_alpha": 32,
    "lora_targets": ("all-linear",),
    "lora_dropout": 0.05,
    "lora_modules_to_save": (),
    "kbit_upcast": False,
    "extra_memory": 0,
    "extra_resident": 0,
    "trust_remote_code": False,
    "reentrant": False,
    "offload_overlap": True,
    "ddp_bucket_view": False,
    "accelerate": {},
    "deepspeed": {},
    "env": {},
    "slurm": {"setup": [], "options": {}},
}


class Filled(NamedTuple):
    job: Job
    sources: dict[str, str]
    notes: list[str]  # the assumptions that the user should hear of


class _Filler:
    def __init__(self, request: Request) -> None:
        self.job, self.sources = request.job, dict(request.sources)
        self.notes: list[str] = []

    def set(self, key: str, value: Any, origin: str) -> None:
        self.job, self.sources[key] = changed(self.job, **{key: value}), origin

    def default(self, key: str, value: Any, origin: str = source.DEFAULT) -> None:
        if getattr(self.job, key) is None:
            self.set(key, value, origin)


def fill_defaults(
    request: Request,
    shape: ModelShape | None,
    *,
    without_gpus: str = ASSUMED_GPU,
    devices: Callable[[], list[detect.Device]] = detect.visible_devices,
) -> Filled:
    """`without_gpus` is the GPU type to assume where the job names none and this machine has none."""
    filler = _Filler(request)
    for key, value in _CONSTANTS.items():
        filler.default(key, value)
    filler.set(
        "versions", versions.in_use(filler.job.versions or {}), filler.sources.get("versions", source.MACHINE)
    )
    _overrides(filler)
    gpu = _hardware(filler, without_gpus, devices)
    _training(filler, shape, gpu)
    if shape and filler.job.lora_dropout and filler.job.mode != "full":
        _expert_dropout(filler, shape)
    _batch(filler, request)
    return Filled(filler.job, filler.sources, filler.notes)


def _overrides(filler: _Filler) -> None:
    """The `accelerate` and `deepspeed` mappings end up in the files, so what they state is a pin."""
    job = filler.job
    for key, value in stated_keys(job.accelerate, job.deepspeed).items():
        given = getattr(job, key)
        if key == "offload" and given is not None:
            value = tuple(name for name in given if name == "activations") + value
        if key == "strategy" and (given, value) == ("fsdp-hybrid", "fsdp"):
            continue  # FSDP2 reshards after forward under both
        if given not in (None, value) and filler.sources[key] != source.SCRIPT_DEFAULT:
            raise InputError(
                f"{key} is {spelled(given)}, but the accelerate or deepspeed overrides make it "
                f"{spelled(value)}. Remove one."
            )
        filler.set(key, value, filler.sources["deepspeed" if job.deepspeed else "accelerate"])


def _hardware(filler: _Filler, without_gpus: str, visible_devices: Callable[[], list[detect.Device]]) -> Gpu:
    job = filler.job
    named = None if job.gpu_type is None else find_gpu(job.gpu_type, job.gpu_memory)
    for_cluster = filler.sources.get("slurm") == source.FLAG  # this machine is then only the login node
    devices = [] if for_cluster or (named and named.name == "cpu") else visible_devices()
    if named and any(device.gpu_type != named.name for device in devices):
        devices = []  # the plan is for another machine
    elif not for_cluster:
        _allocation(filler, has_devices=bool(devices))
        job = filler.job
    if devices:
        smallest = min(devices[: job.gpus], key=lambda device: device.total)
        filler.default("gpu_type", smallest.gpu_type, source.MACHINE)
        filler.default("gpu_memory", smallest.usable, source.MACHINE)
        filler.default(
            "gpus", 1 if job.strategy == "single" else len(devices) * (job.nodes or 1), source.MACHINE
        )
    elif named is None:
        filler.default("gpu_type", without_gpus)
        filler.notes.append(
            f"gpu_type: {without_gpus} is assumed, as this machine has no GPU. --gpu-type names another."
        )
    gpu = find_gpu(filler.job.gpu_type, filler.job.gpu_memory)
    if devices and smallest.capability < 8 and gpu.has_bf16:  # an old card outside the table
        gpu = gpu._replace(generation="turing")
    filler.set("gpu_type", gpu.name, filler.sources["gpu_type"])
    filler.default(
        "gpus", GPUS_A_NODE * job.nodes if (job.nodes or 1) > 1 and gpu.name != "cpu" else job.nodes or 1
    )
    gpus = filler.job.gpus
    a_node = gpus if gpu.name == "cpu" or gpus <= len(devices) else GPUS_A_NODE
    filler.default("nodes", next(nodes for nodes in range(-(-gpus // a_node), gpus + 1) if gpus % nodes == 0))
    if gpus % filler.job.nodes:
        raise InputError(
            f"gpus counts all nodes, so {gpus} must be a multiple of nodes ({filler.job.nodes}). Change one."
        )
    if for_cluster and gpu.name == "cpu" and job.host_memory is None and job.gpu_memory is None:
        filler.default("gpu_memory", _CLUSTER_CPU_RANK_GIB * 2**30)
        filler.notes.append(
            f"A CPU rank is taken to have {_CLUSTER_CPU_RANK_GIB} GiB. --host-memory gives a node's."
        )
    if (gpu.name == "cpu" and not for_cluster) or 0 < gpus // filler.job.nodes <= len(devices):
        filler.default("host_memory", detect.host_memory(), source.MACHINE)
    filler.default("gpu_memory", gpu.memory or (filler.job.host_memory or 0) * filler.job.nodes // gpus)
    for link in ("gpu_link", "node_link", "host_link"):
        filler.default(link, getattr(gpu, link))
    return gpu


def _allocation(filler: _Filler, has_devices: bool) -> None:
    """The nodes and GPUs that SLURM or Kubernetes has given this job, where the job's own counts allow."""
    job, given = filler.job, detect.allocation()
    if job.strategy == "single":
        return
    if given.nodes and (job.gpus or 0) % given.nodes == 0:
        filler.default("nodes", given.nodes, source.MACHINE)
    if given.gpus_a_node and not has_devices:
        filler.default("gpus", given.gpus_a_node * (filler.job.nodes or 1), source.MACHINE)


def _training(filler: _Filler, shape: ModelShape | None, gpu: Gpu) -> None:
    stored = shape.quantization if shape else None
    stored = stored if stored and stored.stays_packed else None
    filler.default("task", "distill" if filler.job.teacher else "sft")
    filler.default("mode", "qlora" if stored or filler.job.quant else "lora")
    job = filler.job
    if stored and job.mode == "full":
        raise InputError(
            f"{job.model} is a {stored.method} checkpoint, whose weights cannot be trained. Use --mode qlora."
        )
    if stored and job.quant not in (None, stored.method):
        raise InputError(
            f"quant is {job.quant}, but {job.model} is a {stored.method} checkpoint. Leave quant out."
        )
    if stored and job.mode == "lora":
        filler.set("mode", "qlora", filler.sources["mode"])
        filler.notes.append(f"mode: qlora, as adapters on a {stored.method} checkpoint are that.")
    if filler.job.mode == "qlora":
        filler.default("quant", stored.method if stored else "nf4")
    else:
        if job.quant is not None:
            filler.notes.append(f"quant: {job.quant} applies to mode qlora only.")
        filler.set("quant", None, source.DEFAULT)
    filler.default("double_quant", stored.double if stored else True)

    if (
        job.mixed_precision == "bf16"
        and not gpu.has_bf16
        and filler.sources["mixed_precision"] == source.SCRIPT_DEFAULT
    ):
        filler.set("mixed_precision", "fp16", source.PLANNER)
        filler.notes.append(
            f"mixed_precision: bf16 → fp16, as TRL's default needs hardware that a {gpu.name} lacks."
        )
    half = "fp16" if job.dtype == "fp16" or not gpu.has_bf16 else "bf16"
    filler.default("mixed_precision", "no" if gpu.name == "cpu" else half)
    filler.default(
        "optimizer",
        "adamw_torch_fused" if versions.has("fused_adamw_by_default", job.versions) else "adamw_torch",
    )
    # bitsandbytes' optimizers cannot step FSDP2's tensors.
    filler.default("fsdp_version", 1 if find_optimizer(filler.job.optimizer).library == "bitsandbytes" else 2)
    fused = (
        job.trainer == "trl" and job.task in ("sft", "dpo") and versions.has("trl_fused_head", job.versions)
    )
    filler.default("loss", "fused" if fused else "plain")


def _expert_dropout(filler: _Filler, shape: ModelShape) -> None:
    if (
        filler.sources["lora_dropout"] == source.DEFAULT
        and adapter_placement(spec_of(filler.job).training, shape).on_fused_experts
    ):
        filler.set("lora_dropout", 0.0, source.DEFAULT)
        filler.notes.append("lora_dropout: 0, as PEFT has no dropout for adapters on fused experts.")


def _batch(filler: _Filler, request: Request) -> None:
    job = filler.job
    pinned = job.gpus * (job.micro_batch or 1) * (job.grad_accum or 1)
    whole_split = job.micro_batch is not None and job.grad_accum is not None
    if request.samples_a_rank is not None:
        samples, origin = request.samples_a_rank
        own, given = samples * job.gpus, job.global_batch or (pinned if whole_split else None)
        given_by = filler.sources.get("global_batch") or filler.sources.get("grad_accum")
        if given is None or (given_by == source.PRESET and origin == source.SCRIPT):
            filler.set("global_batch", own, origin)
        elif given != own and given_by == source.JOB_FILE and origin == source.SCRIPT:
            raise contradiction("global_batch", given, f"{own} ({samples} a rank × {job.gpus})")
        elif given != own:
            filler.notes.append(f"global_batch: {own} → {given}")
    origin = filler.sources["grad_accum"] if whole_split else source.DEFAULT
    filler.default("global_batch", pinned if whole_split else -(-_GLOBAL_BATCH // pinned) * pinned, origin)
    total = filler.job.global_batch
    if total % pinned or (whole_split and total != pinned):
        nearest = pinned if whole_split else max(pinned, round(total / pinned) * pinned)
        raise InputError(
            f"global_batch ({total}) must equal gpus ({job.gpus}) × micro_batch ({job.micro_batch or 'any'}) × "
            f"grad_accum ({job.grad_accum or 'any'}). Use --global-batch {nearest}, or change the others."
        )
