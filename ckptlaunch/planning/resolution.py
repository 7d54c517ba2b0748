"""Resolve a request once: from here on a job is a Spec, and the search's freedom is its Pins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.visible_gpus import visible_devices
from ckptlaunch.job.choices import Dtype, Offload
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import KEYS
from ckptlaunch.job.strategies import Backend, strategy_named, unsharded_strategy
from ckptlaunch.job.withholding import refuse_unstorable_secrets
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.adapter_defaults import suited_to_the_model
from ckptlaunch.planning.doubts import not_understood
from ckptlaunch.planning.draft import Draft
from ckptlaunch.planning.generation_defaults import fill_generation_batch, fit_assumed_groups
from ckptlaunch.planning.global_batch import fill_global_batch, widest_mesh
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU, FindDevices, fill_machine
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.reformulations import ruled_out
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.training_defaults import fill_constants, fill_training
from ckptlaunch.planning.vllm_defaults import with_leanest_vllm
from ckptlaunch.spec import Mesh, Spec
from ckptlaunch.spec.job_keys import keys_of, spec_from_keys
from ckptlaunch.spec.layout import SWITCHED_OFF


@dataclass(frozen=True, kw_only=True)
class Resolution:
    spec: Spec  # in the plainest layout that keeps the pins
    pins: Pins
    origins: Mapping[str, Origin]  # of each key that the search leaves alone
    notes: tuple[str, ...]
    overridden: tuple[str, ...]  # the keys that the accelerate or deepspeed overrides have set

    def origins_for(self, chosen: Spec) -> dict[str, Origin]:
        """The origin of every job key, once the search has chosen the rest."""
        values = keys_of(chosen)
        unstated = {key: Origin.DEFAULT if values[key] is None else Origin.PLANNER for key in KEYS}
        return unstated | dict(self.origins)


def resolve(
    request: Request,
    shape: ModelShape | None,
    *,
    without_gpus: str = ASSUMED_GPU,
    find_devices: FindDevices = visible_devices,
) -> Resolution:
    """Fills in every default. `without_gpus` is the GPU type to assume if the job and this machine have none."""
    refuse_unstorable_secrets(request.values)
    draft = Draft(dict(request.values), dict(request.origins))
    fill_constants(draft)
    has_overrides = bool(draft["accelerate"] or draft["deepspeed"])
    if has_overrides:
        # Most plans have none, and start faster without the reader.
        from ckptlaunch.planning import override_pins

        override_pins.pin_overrides(draft)
    if not draft["uses_accelerate"]:
        from ckptlaunch.planning.own_layout import take_own_layout

        take_own_layout(draft, request)
    gpu = fill_machine(
        draft,
        find_devices,
        for_cluster=request.for_cluster,
        without_gpus=without_gpus,
        is_replay=request.keeps_stored_machine,
    )
    _keep_logits_from_liger(draft, request)
    fill_training(draft, shape, gpu, has_script=request.script is not None)
    if has_overrides:
        override_pins.refuse_unworkable_overrides(draft)
    mesh = widest_mesh(draft)
    fill_global_batch(draft, mesh, request.script_batch)
    fill_generation_batch(draft, request.script_batch)
    if request.script is None:
        fit_assumed_groups(draft)

    spec = spec_from_keys(_plainest_layout(draft, mesh, gpu, shape) | draft.values)
    if shape:
        spec = replace(spec, training=suited_to_the_model(spec.training, shape, draft))
    spec = with_leanest_vllm(spec, shape)
    pins = _pins(draft, request)
    pins = replace(
        pins, ruled_out=ruled_out(request, spec, pins, shape, not_understood(request, spec, shape))
    )
    if mesh.context > 1 and not pins.has("context_parallel") and "context_parallel" in pins.ruled_out:
        fill_global_batch(draft, Mesh.over(draft["gpus"]), None)  # which says that the batch is too small
    return Resolution(
        spec=spec,
        pins=pins,
        origins=draft.origins,
        notes=tuple(draft.notes),
        overridden=tuple(draft.overridden),
    )


def _keep_logits_from_liger(draft: Draft, request: Request) -> None:
    """Liger's kernels bring its loss along, unless the script may read the logits."""
    objections = request.script.objections if request.script else ()
    if (
        draft["kernels"] == "liger"
        and draft["trainer"] == "transformers"
        and any(each.key == "loss" for each in objections)
    ):
        draft.default("loss", "plain", Origin.SCRIPT)


def _pins(draft: Draft, request: Request) -> Pins:
    is_accelerator_loop = draft["trainer"] == "custom" and draft["uses_accelerate"]
    return Pins(
        strategy=draft["strategy"] and strategy_named(draft["strategy"]),
        backend=draft["backend"] and Backend(draft["backend"]),
        micro_batch=draft["micro_batch"],
        grad_accum=draft["grad_accum"],
        activation_checkpointing=draft["activation_checkpointing"],
        offload=None if draft["offload"] is None else Offload.named(draft["offload"]),
        sync_each_batch=draft["sync_each_batch"],
        dtype=draft["dtype"],
        master_weights=draft["master_weights"],
        loss=draft["loss"],
        mlp_tiles=draft["mlp_tiles"],
        context_parallel=draft["context_parallel"],
        checkpoint_format=draft["checkpoint_format"],
        hazards=request.script.hazards if request.script and is_accelerator_loop else (),
    )


def _plainest_layout(draft: Draft, mesh: Mesh, gpu: Gpu, shape: ModelShape | None) -> dict[str, Any]:
    """Values for the keys that the search will choose, with nothing switched on that the pins do not need."""
    samples_per_rank = draft["global_batch"] // mesh.data_parallel
    offloads_activations = "activations" in (draft["offload"] or ())
    return {
        "strategy": unsharded_strategy(one_process=draft["gpus"] == 1).name,
        "micro_batch": samples_per_rank // (draft["grad_accum"] or 1),
        "activation_checkpointing": "full" if offloads_activations else "none",
        "offload": (),
        "sync_each_batch": False,
        **SWITCHED_OFF,
        "context_parallel": mesh.context,
        "dtype": _usual_dtype(draft, gpu, shape),
    }


def _usual_dtype(draft: Draft, gpu: Gpu, shape: ModelShape | None) -> Dtype:
    """What the weights are loaded in, unless master weights need more."""
    if draft["mixed_precision"] != "no":
        return "fp16" if draft["mixed_precision"] == "fp16" else "bf16"
    half: Dtype = "bf16" if gpu.has_bf16 else "fp16"
    if draft["master_weights"] is False:
        return half
    if gpu.is_cpu:
        return "fp32"
    # Without mixed precision, the checkpoint's dtype is the precision of the whole run.
    stored = shape.stored_dtype if shape else None
    return half if stored in (None, "bf16") else stored
