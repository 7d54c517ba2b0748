"""FSDP, as an accelerate config or the Trainer's own arguments set it up."""

import re
from importlib.util import find_spec
from pathlib import Path

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, not_a, not_one_of, rename_or_delete, rule
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries import accelerate_keys as keys
from ckptlaunch.libraries.configs.fsdp_settings import Fsdp, fsdp_words
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.trainer_keys import FSDP_CONFIG
from ckptlaunch.models.sizes import parameters_named
from ckptlaunch.planning.rules.job_rule import Severity

_SWITCHES = (
    "offload_params",
    "cpu_ram_efficient_loading",
    "activation_checkpointing",
    "activation_checkpointing_offload",
)
_VERSION_SWITCHES = {1: ("use_orig_params", "sync_module_states", "forward_prefetch"), 2: ()}
_FSDP2_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP")
_STRATEGY_OF_A_SWITCH = {True: "FULL_SHARD", False: "SHARD_GRAD_OP", None: None}  # reshard_after_forward's
_PARTIAL_STATE_DICTS = ("LOCAL_STATE_DICT", "SHARDED_STATE_DICT")
_TRL_LORA_DROPOUT = 0.05
_FAINTLY_ALIKE = 0.3  # a similarity, from 0 to 1; another family's layer shares little but its ending


@rule("error")
def fsdp_invalid_value(launch: Launch) -> Faults:
    """An FSDP value, or a pair of them, that accelerate refuses."""
    if (fsdp := launch.fsdp) is None:
        return
    if fsdp.wrap_policy.value not in keys.WRAP_POLICIES:
        yield not_one_of(fsdp.wrap_policy, keys.WRAP_POLICIES, "accelerate")
    types = [name for name in keys.STATE_DICT_TYPES if fsdp.version == 1 or name != "LOCAL_STATE_DICT"]
    if fsdp.state_dict.value not in types:
        yield not_one_of(fsdp.state_dict, types, "accelerate")
    if not fsdp.by_trainer:
        yield from _invalid_launcher_values(launch, fsdp)
        yield from _invalid_pairs(launch, fsdp)


def _invalid_launcher_values(launch: Launch, fsdp: Fsdp) -> Faults:
    version = launch.option("fsdp_version")
    if version.given and str(version.value) not in ("1", "2"):
        yield not_a(version, "2, or 1", "accelerate")
    for name in (*_SWITCHES, *_VERSION_SWITCHES[fsdp.version]):
        setting = launch.option(f"fsdp_{name}")
        if setting.given and setting.switch is None:
            yield not_a(setting, "true or false", "accelerate")
    strategy = launch.option("fsdp_sharding_strategy")
    if fsdp.version == 1 and strategy.given and not strategy.choice(keys.SHARDING_STRATEGIES, numbered=True):
        yield not_one_of(strategy, keys.SHARDING_STRATEGIES, "accelerate")
    prefetch = launch.option("fsdp_backward_prefetch")
    is_known = prefetch.choice(keys.BACKWARD_PREFETCHES, numbered=True) or prefetch.choice(("NO_PREFETCH",))
    if prefetch.value is not None and not is_known:
        yield not_one_of(prefetch, (*keys.BACKWARD_PREFETCHES, "NO_PREFETCH"), "accelerate")
    least = launch.option("fsdp_min_num_params")
    if fsdp.wrap_policy.value == "SIZE_BASED_WRAP" and least.given and not str(least.value).isdigit():
        yield not_a(least, "a whole number written out, such as 100000000", "accelerate")


def _invalid_pairs(launch: Launch, fsdp: Fsdp) -> Faults:
    offload = launch.option("fsdp_activation_checkpointing_offload")
    fsdp2_checkpoints = fsdp.version == 2 and fsdp.checkpointing.value
    if offload.switch and launch.has("fsdp_checkpoint_offload") and not fsdp2_checkpoints:
        message = "accelerate refuses to offload checkpoints without FSDP2's own checkpointing."
        fix = "Set fsdp_version: 2 and fsdp_activation_checkpointing: true, or delete it."
        yield Fault(offload, message, fix)
    sync = launch.option("fsdp_sync_module_states")
    # The launcher tests the raw values, and a flag's "false" is text, which counts as true.
    sync_is_off = sync.given and not sync.value and not launch.launcher.is_flag(sync)
    if sync_is_off and fsdp.one_rank_loads.value:
        message = "accelerate refuses this while fsdp_cpu_ram_efficient_loading is on, as it is by default."
        yield Fault(sync, message, "Set fsdp_sync_module_states to true.")


@rule("error")
def fsdp_version_key_mixup(launch: Launch) -> Faults:
    """A key of one FSDP version under the other, where it is ignored or refused."""
    fsdp = launch.fsdp
    if fsdp is None or fsdp.by_trainer:
        return
    reshard = launch.option("fsdp_reshard_after_forward")
    if fsdp.version == 1:
        yield from _ignored_sharding(fsdp, reshard)
        return
    if reshard.given and reshard.switch is None:
        message = f"FSDP2 takes true or false for {reshard.key}, and crashes on {shown(reshard.value)}."
        yield Fault(reshard, message, "Use true for full sharding, or false to keep weights for backward.")
    yield from _ignored_sharding(fsdp, launch.option("fsdp_sharding_strategy"))
    for name in ("fsdp_forward_prefetch", "fsdp_backward_prefetch"):
        setting = launch.option(name)
        if setting.value not in (None, False, "NO_PREFETCH"):
            yield Fault(setting, f"FSDP2 ignores {name}.", "Delete it.", "warning")


def _ignored_sharding(fsdp: Fsdp, ignored: Setting) -> Faults:
    """The fault of choosing the sharding by the other version's key. It is mild if both choose the same."""
    if not ignored.given:
        return
    in_force = fsdp.sharding.value
    meant = ignored.choice(keys.SHARDING_STRATEGIES, numbered=True) or _STRATEGY_OF_A_SWITCH[ignored.switch]
    if fsdp.version == 1:
        fix = f"Set fsdp_sharding_strategy: {meant or in_force}, or fsdp_version: 2 with true or false here."
    else:
        fix = "Delete it. fsdp_reshard_after_forward and parallelism_config choose the sharding."
    message = f"FSDP{fsdp.version} ignores {ignored.key}, and runs as {in_force}."
    yield Fault(ignored, message, fix, "note" if meant == in_force else "warning")


@rule("note")
def fsdp_default_strategy(launch: Launch) -> Faults:
    """No version or strategy is named, so accelerate uses FSDP1 with full sharding."""
    named = ("fsdp_version", "fsdp_sharding_strategy", "fsdp_reshard_after_forward")
    if launch.fsdp and not launch.fsdp.by_trainer and not any(launch.option(name).given for name in named):
        message = "No FSDP version or strategy is named, so this is FSDP1 with FULL_SHARD."
        yield Fault(launch.option("fsdp_version"), message, "Add fsdp_version: 2, or name the strategy.")


@rule("error")
def fsdp_no_wrap_policy(launch: Launch) -> Faults:
    """Without a wrap policy the whole model is gathered at once, and FSDP2's checkpointing crashes."""
    if (fsdp := launch.fsdp) is None or fsdp.wrap_policy.value != "NO_WRAP":
        return
    fix = f"Set {fsdp.wrap_policy.key} to TRANSFORMER_BASED_WRAP."
    if fsdp.version == 2 and fsdp.checkpointing.value:
        yield Fault(fsdp.wrap_policy, "FSDP2's checkpointing crashes when no layer is wrapped.", fix)
    elif fsdp.sharding.value != "NO_SHARD":
        message = (
            "No layer is wrapped, so each GPU gathers the whole model at once and little memory is saved."
        )
        yield Fault(fsdp.wrap_policy, message, fix, "warning")


@rule("error")
def fsdp_wrong_layer_class(launch: Launch) -> Faults:
    """A class to wrap that the model does not have, or a space after a comma."""
    fsdp = launch.fsdp
    if fsdp is None or fsdp.layer_classes.value is None:
        return
    setting = fsdp.layer_classes
    if fsdp.wrap_policy.value != "TRANSFORMER_BASED_WRAP":
        fix = f"Set {fsdp.wrap_policy.key} to TRANSFORMER_BASED_WRAP."
        yield Fault(setting, f"{setting.key} is ignored under this wrap policy.", fix, "warning")
        return
    classes = _model_classes(launch)
    for name in str(setting.value).split(","):
        if not name.isidentifier():
            message = (
                f"The value is split at commas as it stands, so accelerate finds no class {shown(name)}."
            )
            yield Fault(setting, message, "Write the names as A,B with no spaces or brackets.")
            return
        if classes and name not in classes:
            blocks = [known for known in classes if known.endswith(("DecoderLayer", "Block", "Layer"))]
            match = nearest(name, blocks, _FAINTLY_ALIKE)
            alternative = f"; or use {match}" if match else ""
            fix = f"Delete the key, and the model names its own layers{alternative}."
            yield Fault(setting, f"accelerate stops, as the model has no layer class {name}.", fix)


def _model_classes(launch: Launch) -> set[str]:
    """The names of the classes that the model's code defines or takes from torch. Empty if they are not known.

    The code is read as text from the installed transformers, since importing it would import torch.
    """
    shape = launch.shape
    if shape is None or parameters_named(shape.name):
        return set()
    if not shape.uses_every_weight or launch.job_value("trust_remote_code"):
        return set()  # its classes may come from anywhere
    package = find_spec("transformers")
    if package is None or not package.origin:
        return set()
    family = shape.model_type.removesuffix("_text")
    path = Path(package.origin).parent / "models" / family / f"modeling_{family}.py"
    code = path.read_text(encoding="utf-8") if path.is_file() else ""
    return set(re.findall(r"(?:^class |\bnn\.)([A-Z]\w+)", code, re.MULTILINE))


@rule("error", weighed_by_plan=True)
def sharded_state_dict_saves_nothing(launch: Launch) -> Faults:
    """Under `SHARDED_STATE_DICT`, FSDP2's default, `trainer.save_model()` writes no weights."""
    fsdp = launch.fsdp
    if fsdp is None or fsdp.state_dict.value not in _PARTIAL_STATE_DICTS or launch.trainer == "custom":
        return
    if launch.recipe:
        return  # the frameworks save their models themselves
    setting = fsdp.state_dict
    named = setting.value if setting.given else f"{setting.value}, FSDP2's default"
    fix = f"Set {setting.key} to FULL_STATE_DICT."
    if launch.argument("save_only_model").switch and setting.value == "SHARDED_STATE_DICT":
        yield Fault(setting, f"The Trainer refuses save_only_model with {named}.", fix)
    else:
        message = (
            f"With {named}, trainer.save_model() silently writes no weights, unless the script first "
            "switches the type."
        )
        yield Fault(setting, message, fix, "warning")


def _milder_if_patched(launch: Launch) -> Severity | None:
    """axolotl replaces parts of accelerate's FSDP code, and which parts depends on its release."""
    return "warning" if launch.recipe else None


@rule("error")
def double_checkpointing(launch: Launch) -> Faults:
    """FSDP's checkpointing and the Trainer's are both on. TRL turns the Trainer's on by default."""
    if launch.fsdp and launch.fsdp.checkpointing.value and launch.checkpointing.value:
        theirs = launch.checkpointing.key if launch.checkpointing.given else "which TRL turns on by default"
        message = f"The Trainer refuses FSDP's checkpointing together with its own ({theirs})."
        fix = f"Set {launch.fsdp.checkpointing.name} to false."
        yield Fault(launch.fsdp.checkpointing, message, fix, _milder_if_patched(launch))


@rule("error")
def fsdp2_checkpoint_dropout_wrong_gradients(launch: Launch) -> Faults:
    """FSDP2's own checkpointing draws new dropout masks as it recomputes, so gradients are wrong."""
    if (fsdp := launch.fsdp) is None or fsdp.version != 2 or not fsdp.checkpointing.value:
        return
    dropout = launch.job_value("lora_dropout")
    if dropout is None and launch.trainer == "trl" and launch.has_adapters:
        dropout = _TRL_LORA_DROPOUT
    shape = launch.shape
    fix = "Set it to false and use the Trainer's checkpointing, which keeps the masks."
    cause = "FSDP2's checkpointing recomputes with new dropout masks, so"
    if dropout and launch.job_value("mode") != "full":
        message = f"{cause} lora_dropout {dropout} silently gives wrong gradients."
        yield Fault(fsdp.checkpointing, message, fix, _milder_if_patched(launch))
    elif shape and shape.has_dropout:
        yield Fault(fsdp.checkpointing, f"{cause} this model's dropout silently gives wrong gradients.", fix)
    elif dropout is None and launch.has_adapters:
        message = f"{cause} a lora_dropout above 0 silently gives wrong gradients."
        yield Fault(fsdp.checkpointing, message, fix, "warning")
    elif (shape is None or shape.is_traced) and dropout is None:
        yield Fault(fsdp.checkpointing, f"{cause} any dropout silently gives wrong gradients.", fix, "note")


@rule("warning", repaired_by_run=True)
def fsdp_accumulation_unshards_gradients(launch: Launch) -> Faults:
    """With accumulation, each rank holds whole gradients unless `sync_each_batch` is set."""
    passes = launch.argument("gradient_accumulation_steps")
    accumulates = (passes.positive or 1) > 1
    shards = launch.fsdp and launch.fsdp.sharding.value != "NO_SHARD" and launch.gpus != 1
    sync = launch.sync_each_batch
    syncing_would_drop_gradients = launch.fsdp and launch.fsdp.version == 1 and launch.fsdp.offload.switch
    if shards and accumulates and not (sync.given or syncing_would_drop_gradients):
        yield Fault(
            passes,
            "Between passes FSDP keeps whole gradients on every GPU, so accumulating takes more memory than not.",
            'Set accelerator_config to {"gradient_accumulation_kwargs": {"sync_each_batch": true}}.',
            "note" if launch.has_adapters else None,
        )


@rule("warning")
def lora_fsdp1_orig_params(launch: Launch) -> Faults:
    """Adapters under FSDP1 need `fsdp_use_orig_params` false with the Trainer, and true in a hand-written loop."""
    if (fsdp := launch.fsdp) is None or fsdp.version != 1 or not launch.has_adapters:
        return
    setting = fsdp.original_parameters
    is_own_loop = launch.trainer == "custom"
    if setting.value and not is_own_loop:
        message = (
            f"With {setting.key} true, frozen weights get gradient memory too, and LoRA's saving is lost."
        )
        yield Fault(setting, message, "Set it to false, or use FSDP2.")
    elif is_own_loop and not setting.value:
        message = "FSDP1 cannot flatten frozen and trained weights together, unless the loop uses PEFT's wrap policy."
        yield Fault(setting, message, "Set it to true, or use FSDP2.")


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def fsdp1_resume_drops_adapters(launch: Launch) -> Faults:
    """From PEFT 0.20 on, a Trainer that resumes under FSDP1 loads none of its adapters, and gives no error."""
    is_affected = launch.fsdp is not None and launch.fsdp.version == 1 and launch.has_adapters
    if is_affected and launch.trainer != "custom" and launch.has("peft_misnames_fsdp1_adapters"):
        message = "Under FSDP1 this PEFT release resumes from untrained adapters, and gives no error."
        yield Fault(launch.strategy_setting, message, "Set fsdp_version: 2.")


@rule("error", repaired_by_run=True)
def trainer_fsdp_flag(launch: Launch) -> Faults:
    """The script's own `fsdp` argument is invalid, meets DeepSpeed, or replaces the accelerate config's."""
    config = launch.nested("fsdp_config")
    if (fsdp := launch.fsdp) is None or not fsdp.by_trainer:
        if config.data:
            message = "fsdp_config is ignored without the fsdp argument."
            yield Fault(launch.argument("fsdp_config"), message, "Add fsdp, or delete it.", "warning")
        return
    if launch.deepspeed or launch.names_deepspeed_file:
        yield Fault(fsdp.at, "The Trainer refuses fsdp together with DeepSpeed.", "Keep one.")
    elif launch.distributed_type == "NO":
        yield Fault(fsdp.at, "The Trainer refuses fsdp in a single process.", "Launch several, or delete it.")
    elif launch.distributed_type == "FSDP":
        message = "The Trainer builds its own FSDP settings, which replace the accelerate config's."
        yield Fault(fsdp.at, message, "Configure FSDP in one place.", "warning")
    strategies = _FSDP2_STRATEGIES if fsdp.version == 2 else keys.SHARDING_STRATEGIES
    options = (*(name.lower() for name in strategies), "auto_wrap", "offload")
    for word in fsdp_words(fsdp.at):
        if word not in options:
            yield not_one_of(fsdp.at.holding(word), options, f"the Trainer's FSDP{fsdp.version}")
    if not launch.has("trainer_fsdp2_by_default"):
        return
    for setting in config.settings():
        if setting.key.removeprefix("fsdp_") not in FSDP_CONFIG:
            message = f"The Trainer ignores {shown(setting.key)} in fsdp_config."
            yield Fault(setting, message, rename_or_delete(setting.key, FSDP_CONFIG), "warning")
