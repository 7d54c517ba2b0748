"""Tensor and expert parallelism, in transformers and in DeepSpeed, and offload to NVMe."""

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.parallelism import mesh_size, model_split, splits_the_model, stated, uses_name
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.check.rules.resume_rules import resumes_anywhere
from ckptlaunch.check.rules.shared_rules import job_case
from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.libraries.configs.deepspeed_settings import Offloadable
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.deepspeed_keys import GATHER_ON_SAVE

_BETTER = "FSDP2, which `ckptlaunch plan` sets up."
_USE_FSDP2 = f"Use {_BETTER}"
_OR_FSDP2 = f"Or use {_BETTER}"
_EXPERT_TARGETS = ("all-linear", "gate_proj", "up_proj", "down_proj", "gate_up_proj")
# DeepSpeed's defaults for swapping parameters, and the fewest buffers that were seen to last.
_BUFFER_SIZE = 10**8
_BUFFER_COUNT = 5
_ENOUGH_BUFFERS = 20


@rule("error")
def split_model_cannot_resume(launch: Launch) -> Faults:
    """The Trainer can neither save the optimizer nor resume when `distributed_config` splits the model."""
    size = splits_the_model(launch)
    if size is None or launch.trainer == "custom":
        return
    if resumes := resumes_anywhere(launch):
        yield Fault(resumes, "The Trainer cannot resume a model that distributed_config splits.", _USE_FSDP2)
    elif stated(launch, "save_only_model").switch or launch.never_saves:
        yield Fault(size, "If this run stops, it cannot be resumed.", _USE_FSDP2, "note")
    else:
        message = "The Trainer refuses to start, as it cannot save the optimizer of a model that is split like this."
        yield Fault(size, message, f"Set save_only_model, and do without resuming. {_OR_FSDP2}")


@rule("error")
def split_model_mismatch(launch: Launch) -> Faults:
    """`distributed_config` with FSDP on top or sizes that do not divide, or accelerate's tensor size alone."""
    size = splits_the_model(launch)
    if size is None:
        yield from _tensor_size_alone(launch)
        return
    tensor, experts, shards = (model_split(launch, name).value for name in ("tp", "ep", "fsdp"))
    if launch.fsdp:
        message = "The model is already split by distributed_config, so accelerate's FSDP fails on it."
        yield Fault(launch.fsdp.at, message, "Launch with MULTI_GPU, and shard through its fsdp_size.")
    if launch.gpus and tensor * shards not in (1, launch.gpus):
        message = f"transformers stops, as tp_size {tensor} × fsdp_size {shards} is not {launch.gpus} ranks."
        yield Fault(size, message, "Make them equal.")
    if experts > 1 and tensor * shards > 1 and (tensor * shards % experts or experts % tensor):
        message = f"ep_size ({experts}) must divide tp_size × fsdp_size, and be a multiple of tp_size."
        yield Fault(model_split(launch, "ep"), message, "Change one of them.")
    for keys in {attention.heads.keys for attention in launch.shape.attentions} if launch.shape else ():
        if keys % tensor:
            message = f"The first pass fails, as {keys} key heads do not divide over {tensor} ranks."
            yield Fault(model_split(launch, "tp"), message, "Use a tp_size that divides them.")


def _tensor_size_alone(launch: Launch) -> Faults:
    size = mesh_size(launch, "tp")
    if size.value > 1 and launch.has("distributed_config"):
        message = "This size splits no model by itself, and accelerate fails on one that transformers has not split."
        yield Fault(size, message, _USE_FSDP2, None if launch.knows_arguments else "warning")


@rule("warning")
def split_model_holds_more(launch: Launch) -> Faults:
    """`distributed_config` keeps no fp32 master weights, and leaves adapters and accumulated gradients whole."""
    size = splits_the_model(launch)
    if size is None:
        return
    dtype = stated(launch, "dtype")
    if not launch.has_adapters and dtype.choice(("bfloat16", "float16")):
        message = f"The weights and Adam's state stay {dtype.value}, so small updates are rounded away."
        yield Fault(dtype, message, "Load the model as float32.")
    shards = model_split(launch, "fsdp")
    passes = stated(launch, "gradient_accumulation_steps")
    syncs = launch.sync_each_batch
    if shards.value > 1 and (passes.positive or 1) > 1 and not syncs.switch:
        message = "Each rank holds unsharded gradients between the passes of a step."
        yield Fault(
            passes, message, "Set sync_each_batch in accelerator_config's gradient_accumulation_kwargs."
        )
    if shards.value > 1 and launch.has_adapters:
        yield Fault(shards, "Adapters are added after this sharding, so they stay whole.", _USE_FSDP2, "note")


@rule("error")
def split_model_breaks_adapters(launch: Launch) -> Faults:
    """QLoRA under tensor parallelism, or adapters on the experts under expert parallelism."""
    tensor, experts = model_split(launch, "tp"), model_split(launch, "ep")
    if tensor.value > 1 and launch.job_value("mode") == "qlora":
        yield Fault(tensor, "PEFT's 4-bit layers crash under tensor parallelism.", _USE_FSDP2)
    if experts.value > 1 and launch.has_adapters and _adapts_experts(launch):
        message = "PEFT crashes on adapters for experts that are spread over ranks."
        yield Fault(experts, message, f"Target attention alone. {_OR_FSDP2}")


def _adapts_experts(launch: Launch) -> bool:
    case = job_case(launch)
    if case and case.shape and "lora_targets" in case.origins:
        return adapter_placement(case.spec.training, case.shape).on_experts
    targets = launch.job_value("lora_targets") or ()
    return stated(launch, "lora_target_parameters").given or any(name in targets for name in _EXPERT_TARGETS)


@rule("warning")
def batched_experts_in_training(launch: Launch) -> Faults:
    """`experts_implementation: batched_mm`, which copies an expert for each token that is routed to it."""
    setting = stated(launch, "experts_implementation")
    if setting.value == "batched_mm":
        message = (
            "batched_mm keeps a copy of an expert for each routed token, which multiplies the activations."
        )
        yield Fault(setting, message, "Delete it, or use grouped_mm.")


@rule("error")
def autotp_trains_wrongly(launch: Launch) -> Faults:
    """DeepSpeed's AutoTP gives SFTTrainer a wrong loss in silence, crashes on LoRA, and by default saves no model."""
    config = launch.deepspeed
    size = config.at("tensor_parallel", "autotp_size") if config else None
    if config is None or size is None or (size.positive or 1) == 1:
        return
    if launch.has_adapters:
        yield Fault(size, "DeepSpeed crashes on adapters under AutoTP.", _USE_FSDP2)
    wrong_loss = "Under AutoTP, TRL's chunked loss reads only part of the head, and is wrong with no error."
    if launch.trainer == "trl" or uses_name(launch, "SFTTrainer"):
        yield Fault(size, wrong_loss, _USE_FSDP2, None if launch.has("trl_fused_head") else "warning")
    elif not (launch.told("trainer") or launch.script):
        yield Fault(size, wrong_loss, "Use it only with the plain Trainer.", "warning")
    if not any(config.at("zero_optimization", name).switch for name in GATHER_ON_SAVE):
        message = "Under AutoTP, save_model() writes no weights unless they are gathered."
        yield Fault(size, message, f"Set zero_optimization.{GATHER_ON_SAVE[0]} to true.", "warning")


@rule("error")
def autoep_saves_no_model(launch: Launch) -> Faults:
    """DeepSpeed's AutoEP trains, but saves renamed experts under ZeRO-2 and fails to save under ZeRO-3."""
    config = launch.deepspeed
    if config is None or not (switch := config.at("expert_parallel", "enabled")).switch:
        return
    if launch.stage == 3:
        yield Fault(switch, "Under AutoEP and ZeRO-3, save_model() fails.", _USE_FSDP2)
        return
    message = (
        "Under AutoEP, save_model() writes the experts under other names, which transformers does not load."
    )
    yield Fault(switch, message, _USE_FSDP2)
    if not config.at("optimizer").value:
        yield Fault(config.at("optimizer"), "AutoEP stops unless this file names the optimizer.", _USE_FSDP2)


def _on_nvme(launch: Launch, what: Offloadable) -> Setting | None:
    device = launch.offloads(what) if launch.stage == 3 else None
    return device if device and device.value == "nvme" else None


@rule("error")
def nvme_resume_is_inexact(launch: Launch) -> Faults:
    """With offload to NVMe, a resumed run restarts Adam's step count, and its next updates are wrong in silence."""
    device = _on_nvme(launch, "optimizer") or _on_nvme(launch, "param")
    if device is None:
        return
    message = (
        "A resume from NVMe offload restarts Adam's step count, so the next updates are wrong with no error."
    )
    if resumes := resumes_anywhere(launch):
        yield Fault(resumes, message, "Offload to cpu.")
    elif not launch.never_saves:
        yield Fault(device, message, "Offload to cpu, or never resume this run.", "warning")


@rule("error")
def nvme_buffers_too_small(launch: Launch) -> Faults:
    """Parameters on NVMe need a `buffer_size` that holds a rank's part of the largest, and more than 5 buffers."""
    if launch.deepspeed is None or not _on_nvme(launch, "param"):
        return
    size, count = (
        launch.deepspeed.at("zero_optimization", "offload_param", f"buffer_{key}")
        for key in ("size", "count")
    )
    if launch.shape and launch.gpus and size.value != "auto":
        part = -(-launch.shape.vocab * launch.shape.hidden // launch.gpus)
        if part > (size.positive or _BUFFER_SIZE):
            message = f"DeepSpeed stops, as a rank's part of the embeddings has {part:,} values, more than a buffer."
            yield Fault(size, message, f"Set buffer_size to {part} or more.")
    if (count.positive or _BUFFER_COUNT) <= _BUFFER_COUNT:
        message = f"{count.positive or _BUFFER_COUNT} swap buffers can run out after the first step."
        yield Fault(count, message, f"Set buffer_count to {_ENOUGH_BUFFERS}.", "warning")


@rule("note")
def nvme_folder_is_wiped(launch: Launch) -> Faults:
    """NVMe offload empties its swap folder at the start, and needs libaio, a compiler and direct I/O."""
    if device := _on_nvme(launch, "optimizer") or _on_nvme(launch, "param"):
        message = (
            "DeepSpeed empties its folder under nvme_path at the start. It also builds its I/O library on first use, "
            "and each checkpoint copies the optimizer's swap files."
        )
        fix = "Give each job its own path on a local disk, and install libaio-dev, g++ and ninja."
        yield Fault(device, message, fix)
