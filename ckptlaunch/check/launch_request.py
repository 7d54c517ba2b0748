"""The job that a launch's files describe, with everything that they decide as a pin."""

import math
from collections.abc import Iterator
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.job.choices import Checkpointing, Offload
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.strategies import Strategy, unsharded_strategy
from ckptlaunch.libraries import trl_configs
from ckptlaunch.libraries.configs.deepspeed_settings import uses_cpu_adam
from ckptlaunch.libraries.configs.fsdp_settings import REPLICAS_OPTION
from ckptlaunch.libraries.configs.key_classes import unknown_settings
from ckptlaunch.libraries.configs.reader import DEEPSPEEDS_ADAM, EXCHANGE_OPTION
from ckptlaunch.libraries.configs.uncovered import uncovered
from ckptlaunch.libraries.recipes.recipe_reading import OwnAttention
from ckptlaunch.libraries.task_arguments import TRL_COLOCATE_DEFAULTS, default_completion
from ckptlaunch.libraries.trainer_table import model_config_defaults
from ckptlaunch.libraries.understanding import unknown_arguments
from ckptlaunch.libraries.zero_settings import as_overrides
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.reformulations import AS_THE_FILES_STAND
from ckptlaunch.planning.request import Request
from ckptlaunch.render.training_args import checkpoint_spacing
from ckptlaunch.spec.layout import SWITCHED_OFF

_BATCH_KEYS = ("global_batch", "micro_batch", "grad_accum")


def launch_request(launch: Launch, shape: ModelShape | None) -> Request:
    """Stacks, from the strongest: flags, the files, the job file or plan, and the libraries' defaults."""
    in_files = launch.argument_keys | _hardware(launch) | _batch(launch) | _checkpointing(launch, shape)
    in_files |= _placement(launch, in_files) | _stepping(launch)
    in_files |= _of_a_framework(launch, shape, in_files)
    if launch.configs.compile.value:
        in_files["compile"] = True
    if own_attention := _own_attention(launch, shape):
        in_files["attention"] = own_attention.attention
    in_files["trust_remote_code"] = False  # a file under inspection cannot vouch for a model's code
    defaults = _library_defaults(launch, shape)

    passes_give_way = "global_batch" in launch.job_file and "grad_accum" not in in_files
    if "global_batch" in launch.flags or passes_give_way:
        in_files.pop("grad_accum", None)
        defaults.pop("grad_accum", None)
    if "grad_accum" in in_files and not launch.told("global_batch"):
        defaults.setdefault("micro_batch", 1)  # or our default global batch would pass for the script's
    flags = dict(launch.flags)
    if launch.distributed_type == "NO":
        flags.pop("gpus", None)  # it starts one process, however many GPUs there are
    if flags.get("gpus", 0) % in_files.get("nodes", 1):
        del in_files["nodes"]
    layers = (
        Layer(Origin.SCRIPT_DEFAULT, defaults),
        Layer(Origin.JOB_FILE, launch.job_file),
        Layer(Origin.CONFIG_FILES, in_files),
        Layer(Origin.FLAG, flags),
    )
    return Request(
        layers=layers,
        last_words=(Layer(Origin.DEFAULT, {**_fewest_gpus_for_groups(launch), **launch.assumed}),),
        shape=shape,
        notes=(own_attention.note,) if own_attention and "attention" not in flags else (),
        for_cluster="slurm" in flags,
        found_unknown=tuple(_not_understood(launch)),
        ruled_out={} if _is_a_job_alone(launch) else dict.fromkeys(SWITCHED_OFF, AS_THE_FILES_STAND),
    )


def _of_a_framework(launch: Launch, shape: ModelShape | None, in_files: dict[str, Any]) -> dict[str, Any]:
    """What follows from a framework's recipe together with its model and its sharding."""
    recipe = launch.recipe
    if recipe is None:
        return {}
    keys: dict[str, Any] = {"versions": launch.named_versions, "trainer": recipe.trainer}
    is_stored_wide = shape is not None and shape.stored_dtype == "fp32"
    if "dtype" not in in_files and (is_stored_wide or (recipe.upcasts_weights and launch.stage != 3)):
        keys["dtype"] = "fp32"
    elif "dtype" not in in_files:
        keys["dtype"] = "fp16" if launch.script_precision == "fp16" else "bf16"
    return keys


def _own_attention(launch: Launch, shape: ModelShape | None) -> OwnAttention | None:
    recipe = launch.recipe
    if not (recipe and shape and recipe.framework.own_attention):
        return None
    return recipe.framework.own_attention(recipe, shape.model_type)


def _fewest_gpus_for_groups(launch: Launch) -> dict[str, Any]:
    """Where nothing says how many GPUs there are, the fewest on which the batch holds whole groups."""
    keys = launch.argument_keys
    if launch.gpus or not launch.task.usual_generations or "generation_batch" in keys:
        return {}
    keys = {**launch.defaults, "num_generations": launch.task.usual_generations, **keys}
    per_rank = keys.get("micro_batch", 1) * keys.get("steps_per_generation", keys.get("grad_accum", 1))
    gpus = keys["num_generations"] // math.gcd(per_rank, keys["num_generations"])
    return {"gpus": gpus} if gpus > 1 else {}


def _is_a_job_alone(launch: Launch) -> bool:
    """Whether there is only a job file, which is planned as `plan` would."""
    return not (launch.accelerate or launch.deepspeed or launch.arguments)


def _not_understood(launch: Launch) -> Iterator[str]:
    recipe = launch.recipe
    arguments = dict(launch.argument_values)
    arguments.pop("evaluation_strategy", None)  # it is counted under its new name
    for name in unknown_arguments(arguments):
        yield recipe.own_names.get(name, name) if recipe else name
    if recipe:
        yield from recipe.not_understood
        if recipe.image_key and launch.told("images") is None:
            yield recipe.image_key
    if launch.trl_config is trl_configs.GKD and not launch.told("task") and "lmbda" not in launch.arguments:
        yield "lmbda"  # by default it generates half of its batches
    for setting in unknown_settings(launch.configs):
        # Nearly every file names the model's own block there, and a rule reports a class that it lacks.
        if setting.key != "fsdp_transformer_layer_cls_to_wrap":
            yield setting.name
    yield from (found.at.name for found in uncovered(launch.configs) if not found.at.given)


def _library_defaults(launch: Launch, shape: ModelShape | None) -> dict[str, Any]:
    if _is_a_job_alone(launch):
        return {}
    defaults: dict[str, Any] = {"trainer": launch.trainer, "offload_overlap": False}
    if launch.knows_arguments:
        defaults |= {**launch.defaults, "eval_batch": 0}
        if launch.trainer == "trl" and not launch.recipe:
            defaults |= model_config_defaults(launch.argument_values) | _generation_defaults(launch)
    # With no sign of adapters everything is trained, which is also the side that needs more memory.
    defaults["mode"] = "full"
    if shape and shape.quantization and shape.quantization.stays_packed:
        del defaults["mode"]
    return defaults


def _generation_defaults(launch: Launch) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if launch.trl_config is trl_configs.DISTILLATION and not launch.told("task"):
        defaults["completion_len"] = default_completion(launch.versions)
    if launch.job_value("vllm") == "colocate":
        defaults |= TRL_COLOCATE_DEFAULTS
    return defaults


def _hardware(launch: Launch) -> dict[str, Any]:
    gpus = launch.gpus
    nodes = 1 if launch.distributed_type == "NO" else launch.configs.counts["nodes"].positive
    if gpus is None and launch.deepspeed:
        total, micro_batch, passes = (launch.configs.counts[key].positive for key in _BATCH_KEYS)
        gpus = total // (micro_batch * (passes or 1)) if total and micro_batch else None
    if gpus and nodes:
        gpus -= gpus % nodes  # as the launcher rounds it
    return {key: value for key, value in {"gpus": gpus, "nodes": nodes}.items() if value}


def _batch(launch: Launch) -> dict[str, Any]:
    """The batch split from DeepSpeed's numbers, where the arguments give none."""
    if launch.deepspeed is None:
        return {}
    total, micro_batch, passes = (launch.configs.counts[key].positive for key in _BATCH_KEYS)
    micro_batch = launch.argument_keys.get("micro_batch", micro_batch)
    passes = launch.argument_keys.get("grad_accum", passes)
    if total and not (micro_batch and passes):
        samples_per_rank = total // (launch.gpus or _hardware(launch).get("gpus", 1))
        micro_batch = micro_batch or samples_per_rank // (passes or 1)
        if micro_batch and not passes:
            passes = samples_per_rank // micro_batch
    return {key: value for key, value in {"micro_batch": micro_batch, "grad_accum": passes}.items() if value}


def _checkpointing(launch: Launch, shape: ModelShape | None) -> dict[str, Any]:
    if launch.fsdp and launch.fsdp.checkpointing.value:
        return {"activation_checkpointing": "full"}
    if not launch.knows_arguments:
        return {}
    if not launch.checkpointing.value:
        return {"activation_checkpointing": "none"}
    amount = _checkpointed_layers(launch, shape.layers) if shape else "full"
    return {"activation_checkpointing": amount, "reentrant": launch.is_reentrant}


def _checkpointed_layers(launch: Launch, layers: int) -> Checkpointing:
    spacing = launch.checkpointing_options.at("every_n_layers").positive or 1
    planned = launch.job_file.get("activation_checkpointing")
    # A spacing only comes near a number of layers. Where it is the one rendered for the plan, the plan's holds.
    if isinstance(planned, int) and spacing == checkpoint_spacing(planned, layers, launch.versions):
        return planned
    return "full" if spacing == 1 else math.ceil(layers / spacing)


def _placement(launch: Launch, in_files: dict[str, Any]) -> dict[str, Any]:
    """The strategy and the offload, with the settings of the backend that move memory."""
    strategy = _strategy(launch, in_files.get("gpus") or launch.job_value("gpus"))
    if strategy is None:
        return {}
    of_state = launch.configs.offload
    offload: Offload = of_state.value if of_state and strategy.is_sharded else Offload()
    names = offload.names
    if in_files.get("activation_checkpointing") != "none" and _offloads_activations(launch):
        names = ("activations", *names)
    keys: dict[str, Any] = {"strategy": strategy.name, "offload": names, "accelerate": {}, "deepspeed": {}}
    if strategy.uses_deepspeed and launch.deepspeed:
        keys["deepspeed"] = as_overrides(launch.deepspeed.data, strategy)
    elif strategy.uses_fsdp and launch.fsdp:
        keys["fsdp_version"] = launch.fsdp.version
        replicas = launch.fsdp.replicas or 1
        has_one_on_each_node = strategy.shards_within_node and replicas == in_files.get("nodes")
        if replicas > 1 and not has_one_on_each_node:
            resharding = {"fsdp_reshard_after_forward": not strategy.keeps_gathered_weights}
            keys["accelerate"] = {
                "fsdp_config": resharding,
                "parallelism_config": {REPLICAS_OPTION: replicas},
            }
        keys |= _ring_and_checkpoints(launch, keys["accelerate"])
    return keys


def _ring_and_checkpoints(launch: Launch, overrides: dict[str, Any]) -> dict[str, Any]:
    configs = launch.configs
    keys: dict[str, Any] = {}
    if configs.checkpoint_format:
        keys["checkpoint_format"] = configs.checkpoint_format.value
    if configs.context_parallel.value > 1 and configs.fsdp and configs.fsdp.version == 2:
        keys["context_parallel"] = configs.context_parallel.value
        if configs.gathers_keys.value:
            mesh = {**overrides.get("parallelism_config", {}), EXCHANGE_OPTION: "allgather"}
            keys["accelerate"] = overrides | {"parallelism_config": mesh}
    return keys


def _strategy(launch: Launch, gpus: int | None) -> Strategy | None:
    if setting := launch.configs.strategy:
        strategy: Strategy = setting.value
        if strategy.uses_ddp and gpus == 1 and launch.distributed_type != "MULTI_GPU":
            return unsharded_strategy(one_process=True)
        return strategy
    if launch.knows_arguments and "strategy" not in launch.job_file and not launch.sharding_is_open:
        return unsharded_strategy(one_process=not (launch.is_ddp or _fewest_gpus_for_groups(launch)))
    return None


def _offloads_activations(launch: Launch) -> bool:
    switches = (
        launch.checkpointing_options.at("offload"),
        launch.argument("activation_offloading"),
        launch.option("fsdp_activation_checkpointing_offload"),
    )
    if any(setting.switch for setting in switches):
        return True
    files_could_say_so = launch.knows_arguments and launch.has("checkpoint_offload")
    return not files_could_say_so and "activations" in launch.job_file.get("offload", ())


def _stepping(launch: Launch) -> dict[str, Any]:
    """The precision, the optimizer and the syncing of gradients, where the files decide them."""
    keys: dict[str, Any] = {}
    if precision := launch.precision.value:
        keys["mixed_precision"] = "bf16" if precision == "fp8" else precision
    if launch.configs.optimizer or (launch.deepspeed and uses_cpu_adam(launch.deepspeed)):
        keys["optimizer"] = DEEPSPEEDS_ADAM
    syncs = launch.sync_each_batch.switch
    if syncs or (launch.knows_arguments and not launch.sharding_is_open):
        keys["sync_each_batch"] = bool(syncs)
    return keys
