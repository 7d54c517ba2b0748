"""The Job: every key, with its parser, its help text and the libraries' own spellings of it."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from ckptlaunch.common.errors import InputError, nearest, shown
from ckptlaunch.common.units import GIB
from ckptlaunch.job import values
from ckptlaunch.job.choices import (
    Attention,
    CheckpointFormat,
    Checkpointing,
    Dtype,
    Kernels,
    Loss,
    Mode,
    Precision,
    Quant,
    Reference,
    TrainerKind,
    Vllm,
)
from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.job.tasks import DISTILLATION, TASKS
from ckptlaunch.job.values import Parser, boolean, choice, count

MAX_TOKENS = 2**24
MAX_GPUS = 2**17
MAX_BATCH = 2**24
MAX_TILES = 2**10

_FLOATS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_NO_PRECISION = dict.fromkeys(("false", "none", "off", "fp32"), "no")
# The last of these meant `flash` before there was a `flash3`, and job files still say so.
_FLASH = dict.fromkeys(("flash_attention", "flash_attention_2", "flash_attention_3"), "flash")
_STRATEGY_ALIASES = {alias: name for name, strategy in STRATEGIES.items() for alias in strategy.aliases}

_dtype = choice(*get_args(Dtype), float32="fp32", **_FLOATS)
_precision = choice(*get_args(Precision), **_NO_PRECISION, **_FLOATS)
_attention = choice(*get_args(Attention), **_FLASH)
_loss = choice(*get_args(Loss), liger="fused", chunked="fused")
_task = choice(*TASKS, distillation=DISTILLATION.name)
_strategy = choice(*STRATEGIES, **_STRATEGY_ALIASES)
_backend = choice(*(backend.value for backend in Backend))


def _one_of(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}."


class Key(NamedTuple):
    parse: Parser
    help: str
    aliases: tuple[str, ...]


def _key(parse: Parser, help: str, *aliases: str) -> Any:
    return field(default=None, metadata={"key": Key(parse, help, aliases)})


@dataclass(frozen=True, kw_only=True, repr=False)
class Job:
    """A fine-tune to plan. Values are parsed as in a job file, so `seq_len="8k"` works.

    A key that is left out is open, and holds None. In a plan's job, every key that applies is filled in.
    This is the public form of a job. Inside ckptlaunch it is resolved once, into a `spec.Spec`.
    """

    # What to train
    model: str | None = _key(
        values.text, "A size (7b), catalogue name, hub id or folder.", "model_name_or_path"
    )
    mode: Mode | None = _key(choice(*get_args(Mode)), "full, lora or qlora. [lora]")
    revision: str | None = _key(values.text, "The hub branch or commit. [main]", "model_revision")
    task: str | None = _key(_task, _one_of(TASKS))
    seq_len: int | None = _key(
        count(1, MAX_TOKENS), "Tokens in the longest sample. [2048]", "max_length", "max_seq_length"
    )
    global_batch: int | None = _key(
        count(1, MAX_BATCH), "Samples in one optimizer step, over all GPUs. [32 or more]"
    )
    completion_len: int | None = _key(
        count(1, MAX_TOKENS),
        "Tokens to generate, which count within seq_len. [the trainer's]",
        "max_completion_length",
    )
    num_generations: int | None = _key(
        count(1, MAX_BATCH), "Completions to generate for each prompt. [the trainer's]"
    )
    generation_batch: int | None = _key(
        count(1, MAX_BATCH), "Completions generated at once, over all GPUs.", "generation_batch_size"
    )
    steps_per_generation: int | None = _key(
        count(1, MAX_BATCH), "The generation batch, counted in micro-batches."
    )
    iterations: int | None = _key(
        count(1, 2**10), "How often each completion is trained on. [1]", "num_iterations"
    )
    reference: Reference | None = _key(
        choice(*get_args(Reference)),
        "The reference model's scores: none, computed or precomputed. [the trainer's]",
    )
    reward_models: tuple[str, ...] | None = _key(values.names, "Models that score the completions.")
    vllm: Vllm | None = _key(
        choice(*get_args(Vllm), false="none"), "Where vLLM generates: none, colocate or server. [none]"
    )
    eval_batch: int | None = _key(
        count(0, MAX_BATCH),
        "Samples on each GPU in evaluation; 0 for no evaluation.",
        "per_device_eval_batch_size",
    )
    dtype: Dtype | None = _key(_dtype, "What the weights are loaded in: bf16, fp16 or fp32.", "torch_dtype")
    master_weights: bool | None = _key(boolean, "Keep trainable weights and optimizer state in fp32. [true]")
    mixed_precision: Precision | None = _key(
        _precision, "What the GPU computes in: bf16, fp16 or no. [the GPU's best]"
    )
    optimizer: str | None = _key(values.lower_case_text, "A name from TrainingArguments.optim.", "optim")
    attention: Attention | None = _key(
        _attention, "sdpa, flash, flash3 or eager. [sdpa]", "attn_implementation"
    )
    padded: bool | None = _key(boolean, "Batches may hold padding. [true above a micro-batch of 1]")
    trainer: TrainerKind | None = _key(
        choice(*get_args(TrainerKind)), "transformers, trl or custom (your own loop)."
    )
    uses_accelerate: bool | None = _key(
        boolean, "The script trains through an Accelerator or a Trainer. [true]"
    )
    kernels: Kernels | None = _key(
        choice(*get_args(Kernels)), "Faster layers: none, hub or liger. [what the run would use]"
    )
    compile: bool | None = _key(boolean, "Run the blocks under torch.compile. [false]", "torch_compile")
    keep_logits: bool | None = _key(boolean, "The loop holds the model's output through backward.")
    lora_rank: int | None = _key(count(1, 2**16), "The adapters' rank. [16]", "lora_r")
    lora_alpha: float | None = _key(values.positive, "The adapters' scale. [32]")
    lora_targets: tuple[str, ...] | None = _key(
        values.targets, "Layers to adapt. [all-linear]", "lora_target_modules"
    )
    lora_dropout: float | None = _key(values.probability, "The adapters' dropout. [0.05]")
    lora_modules_to_save: tuple[str, ...] | None = _key(
        values.names, "Modules trained whole, such as lm_head."
    )
    lora_dora: bool | None = _key(boolean, "Use DoRA in place of plain LoRA.", "use_dora")
    adapter_dtype: Dtype | None = _key(_dtype, "The adapters' dtype. [what PEFT and TRL would use]")
    labels: int | None = _key(count(1, 2**24), "Outputs of a classifier's head. [2]", "num_labels")
    images: int | None = _key(count(0, 2**16), "Images in a sample. Their tokens count within seq_len. [0]")
    image_pixels: int | None = _key(
        count(1, 2**32), "Pixels in the largest image. [the processor's limit]", "max_pixels"
    )
    train_vision: bool | None = _key(boolean, "Train the vision tower too. [depends on the mode]")
    quant: Quant | None = _key(choice(*get_args(Quant)), _one_of(get_args(Quant)), "bnb_4bit_quant_type")
    double_quant: bool | None = _key(
        boolean, "Quantise the 4-bit scales too. [true]", "bnb_4bit_use_double_quant"
    )
    kbit_upcast: bool | None = _key(boolean, "The script calls prepare_model_for_kbit_training.")
    teacher: str | None = _key(values.text, "A second, frozen model: a teacher or DPO's reference.")
    extra_memory: int | None = _key(
        count(0, 2**40), "Bytes for each token that the script's loss holds beyond the estimate."
    )
    extra_resident: int | None = _key(
        count(0, 2**50), "Bytes that the script always holds beyond the estimate."
    )
    tokens: int | None = _key(values.token_total, "Tokens to train on (500M), to estimate the total time.")
    dataset: str | None = _key(values.text, "A file, folder or hub id, to take lengths and tokens from.")
    epochs: float | None = _key(values.epochs, "Epochs to train for, to estimate the total time. [1]")
    trust_remote_code: bool | None = _key(boolean, "Let the model's own code run when it must be traced.")
    understood: tuple[str, ...] | None = _key(
        values.names, "Flags and classes of the script that you know need no extra memory."
    )
    versions: Mapping[str, str] | None = _key(values.versions, "Library versions, as transformers=4.48.1.")

    # On what
    gpus: int | None = _key(count(1, MAX_GPUS), "GPUs in all. [this machine's, else 1]", "num_processes")
    nodes: int | None = _key(count(1, MAX_GPUS), "How many machines. [one for every 8 GPUs]", "num_machines")
    gpu_type: str | None = _key(
        values.lower_case_text, "A name from `ckptlaunch gpus`, or cpu. [this machine's]"
    )
    gpu_memory: int | None = _key(values.memory, "Memory of one GPU, as 24GiB. [from `ckptlaunch gpus`]")
    host_memory: int | None = _key(values.memory, "RAM of one node, as 512GiB.")
    headroom: float | None = _key(
        values.probability, "The share of the card and of the host to leave free above the margin. [0.05]"
    )
    gpu_context: int | None = _key(
        values.memory, "Memory that CUDA itself takes on a GPU, if that is more than usual."
    )
    gpu_tflops: float | None = _key(values.positive, "TFLOPS that large 16-bit matrix products reach.")
    gpu_link: float | None = _key(values.bandwidth, "GB/s between the GPUs of one node.")
    node_link: float | None = _key(values.bandwidth, "GB/s of one node's network, or 400Gbps.")
    host_link: float | None = _key(values.bandwidth, "GB/s between a GPU and host memory.")
    price: float | None = _key(values.price, "The price of one GPU for an hour, to estimate the cost.")

    # How: each one given is a pin
    strategy: str | None = _key(_strategy, _one_of(STRATEGIES))
    backend: str | None = _key(_backend, f"Consider only this library's strategies: {_one_of(Backend)}")
    fsdp_version: int | None = _key(count(1, 2), "Which FSDP to use: 2 or 1. [2]")
    micro_batch: int | None = _key(
        count(1, MAX_BATCH), "Samples that each GPU takes in one pass.", "per_device_train_batch_size"
    )
    grad_accum: int | None = _key(
        count(1, MAX_BATCH), "Passes in each optimizer step.", "gradient_accumulation_steps"
    )
    activation_checkpointing: Checkpointing | None = _key(
        values.checkpointing,
        "Layers to recompute in backward: none, full or a number.",
        "gradient_checkpointing",
    )
    reentrant: bool | None = _key(
        boolean, "The script uses torch's older, reentrant checkpointing.", "use_reentrant"
    )
    offload: tuple[str, ...] | None = _key(
        values.offloads, "What to keep in host memory: any of activations, optimizer, params; or none."
    )
    offload_overlap: bool | None = _key(boolean, "Copy offloaded activations while the GPU computes. [true]")
    sync_each_batch: bool | None = _key(
        boolean, "Exchange gradients after every pass, not only after a step's last."
    )
    loss: Loss | None = _key(
        _loss, "plain, fused (never holds all the logits) or half (your own, on 16-bit logits)."
    )
    mlp_tiles: int | None = _key(
        count(1, MAX_TILES), "Run each MLP on this many pieces of the sequence, in turn."
    )
    context_parallel: int | None = _key(count(1, MAX_GPUS), "GPUs that share each sequence.", "cp_size")
    checkpoint_format: CheckpointFormat | None = _key(
        choice(*get_args(CheckpointFormat)), "full, or sharded: each rank saves its own part."
    )
    gather_for_generation: bool | None = _key(
        boolean, "ZeRO-3 gathers the whole model to generate. [true]", "ds3_gather_for_generation"
    )
    vllm_memory: float | None = _key(
        values.share, "The share of each card that vLLM takes.", "vllm_gpu_memory_utilization"
    )
    vllm_sleep: bool | None = _key(boolean, "vLLM frees its share during training.", "vllm_enable_sleep_mode")
    vllm_tensor_parallel: int | None = _key(
        count(1, MAX_GPUS), "GPUs that share one copy of vLLM's weights.", "vllm_tensor_parallel_size"
    )
    vllm_gpus: int | None = _key(
        count(0, MAX_GPUS), "Further GPUs for a vLLM server; 0 if it runs elsewhere."
    )
    ddp_bucket_view: bool | None = _key(
        boolean, "Keep DDP's gradients inside its buckets.", "gradient_as_bucket_view"
    )
    reduce_dtype: Dtype | None = _key(_dtype, "The dtype in which FSDP exchanges gradients.")
    accelerate: Mapping[str, Any] | None = _key(values.mapping, "Keys merged last into accelerate.yaml.")
    deepspeed: Mapping[str, Any] | None = _key(values.mapping, "Keys merged last into deepspeed.json.")
    env: Mapping[str, str] | None = _key(values.environment, "Variables for the ranks, as NAME=value.")
    required_env: tuple[str, ...] | None = _key(
        values.variable_names, "Variables that must be set at launch, such as secrets."
    )
    slurm: Mapping[str, Any] | None = _key(values.slurm, "{setup: [shell lines], options: {partition: ...}}")

    if TYPE_CHECKING:  # each key takes whatever a job file may hold for it

        def __init__(self, **keys: object) -> None: ...

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            self.__dict__[name] = parse_value(name, value)

    def __hash__(self) -> int:
        return hash(tuple(value for value in self.__dict__.values() if not isinstance(value, Mapping)))

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"

    def given(self) -> dict[str, Any]:
        """The keys that are not open."""
        return {name: value for name, value in self.__dict__.items() if value is not None}

    def to_dict(self) -> dict[str, Any]:
        """Every key, as JSON holds it. `Job(**job.to_dict()) == job`."""
        return json_values(self.__dict__)


KEYS: dict[str, Key] = {entry.name: entry.metadata["key"] for entry in fields(Job)}
_SPELLINGS = {spelling: name for name, key in KEYS.items() for spelling in (name, *key.aliases)}


def json_values(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Clean job values as JSON holds them. The result shares no mapping with them."""
    return {
        name: list(value) if isinstance(value, tuple) else deepcopy(value) for name, value in keys.items()
    }


def job_of_clean_values(clean_values: Mapping[str, Any]) -> Job:
    """A Job of values that need no parsing, because planning made them. It shares no mapping with them."""
    job = Job()
    for name, value in clean_values.items():
        if name not in KEYS:
            raise KeyError(name)
        job.__dict__[name] = deepcopy(value) if isinstance(value, dict) else value
    return job


def key_named(spelling: str) -> str:
    name = _SPELLINGS.get(spelling.strip().lower().replace("-", "_").replace(" ", "_"))
    if name is None:
        close = nearest(spelling, _SPELLINGS)
        hint = f" Did you mean {_SPELLINGS[close]}?" if close else " `ckptlaunch plan --help` lists the keys."
        raise InputError(f"Unknown key {shown(spelling)}.{hint}")
    return name


def parse_value(name: str, value: Any) -> Any:
    try:
        return KEYS[name].parse(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def parse_values(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Clean values for job keys that came back from JSON. None stays None."""
    return {name: None if value is None else parse_value(name, value) for name, value in keys.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, tuple | list):
        return ",".join(value) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def change_flags(change: Mapping[str, Any]) -> list[str]:
    """The words that make a change of job keys on the command line."""
    words = []
    for key, value in change.items():
        typed = f"{value / GIB:.6g}GiB" if KEYS[key].parse is values.memory else spelled(value)
        words += [flag(key), typed]
    return words
