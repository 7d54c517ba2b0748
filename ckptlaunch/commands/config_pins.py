"""What the configs of a command decide, as job keys.

A setting that has a job key becomes that key, so that a flag can overrule it. Every other setting goes on to the
rendered files as an override.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.commands.training_command import Command
from ckptlaunch.common.mappings import merged
from ckptlaunch.job.choices import Offload
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.strategies import Strategy, strategy_named
from ckptlaunch.libraries import accelerate_keys
from ckptlaunch.libraries.configs.deepspeed_settings import offload_settings
from ckptlaunch.libraries.configs.fsdp_settings import REPLICAS_OPTION, Fsdp
from ckptlaunch.libraries.configs.reader import EXCHANGE_OPTION
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.configs.uncovered import uncovered
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.trainer_table import readable_job_keys, trainer_defaults
from ckptlaunch.libraries.zero_settings import as_overrides
from ckptlaunch.planning.pins import SPLIT_KEYS

_FSDP_KEYS_OF_THE_JOB = name_list(
    """fsdp_version fsdp_sharding_strategy fsdp_reshard_after_forward fsdp_offload_params fsdp_cpu_offload
    fsdp_activation_checkpointing fsdp_activation_checkpointing_offload"""
)
# `run` loads the weights in its own way, and the rendered files must agree with that.
_LOADING = name_list("fsdp_cpu_ram_efficient_loading fsdp_sync_module_states zero3_init_flag")
_WRAPPED_CLASSES = "fsdp_transformer_layer_cls_to_wrap"
_MESH_OPTIONS = accelerate_keys.SECTION_KEYS["parallelism_config"]
_SHARDS_OPTION = "parallelism_config_dp_shard_size"
_DEEPSPEED_EXTRAS = name_list("deepspeed_moe_layer_cls_names")
_NVME_PATHS = {f"offload_{what}_nvme_path": f"offload_{what}" for what in ("optimizer", "param")}


class ConfigPins:
    """`flags` are ckptlaunch's own. The notes and the gaps are added to the command's."""

    def __init__(self, command: Command, launch: Launch, flags: Mapping[str, Any]) -> None:
        self.command, self.launch, self.flags = command, launch, flags
        self.configs = launch.configs
        self.stated = readable_job_keys(launch.argument_values)
        self.replaced: list[str] = []  # the options for which `run` has a way of its own

    def job_keys(self, gpus: int | None) -> dict[str, Any]:
        strategy = self._strategy(self.flags.get("gpus", gpus))
        script = self.launch.script
        # Such a script reads its own config, and no launcher can change its layout.
        if script and script.own_parallelism:
            is_possible = strategy in script.own_parallelism.strategies
            return {"strategy": strategy.name} if strategy and is_possible else {}
        keys = self._precision() | self._compiling()
        if not (strategy and strategy.uses_fsdp):
            for name in self._mesh_dimensions:
                self.command.gaps[name] = f"`ckptlaunch run` applies {name} only under FSDP."
        if strategy is None or self._is_overruled(strategy):
            return keys
        self._remark_on_idle_options()
        keys["strategy"] = strategy.name
        if strategy.is_sharded and self.configs.offload:
            keys["offload"] = self._offload(self.configs.offload.value)
        if strategy.uses_deepspeed and self.launch.deepspeed:
            keys = merged(keys, self._deepspeed(self.launch.deepspeed, strategy))
        elif strategy.uses_fsdp and self.launch.fsdp:
            keys = merged(keys, self._fsdp(self.launch.fsdp, strategy))
        self._name_what_is_approximated(strategy)
        return keys

    def _strategy(self, gpus: int | None) -> Strategy | None:
        launch, setting = self.launch, self.configs.strategy
        if setting is None or (launch.names_deepspeed_file and launch.deepspeed is None):
            return None
        strategy: Strategy = setting.value
        says_only_where = launch.distributed_type == "MULTI_CPU" and not strategy.is_sharded
        if says_only_where or (strategy.one_process and gpus != 1):
            return None
        return strategy

    def _is_overruled(self, strategy: Strategy) -> bool:
        asked = self.flags.get("strategy")
        backend = strategy_named(asked).backend if asked else self.flags.get("backend", strategy.backend)
        if backend != strategy.backend and strategy.is_sharded:
            self.command.notes.append(
                f"A flag overrules the command's {strategy.name}, so the rest of that config is not used either."
            )
        return bool(backend != strategy.backend)

    def _precision(self) -> dict[str, Any]:
        """A script's own switch, and TRL's default, win over the launcher's, as they do without ckptlaunch."""
        launch, setting = self.launch, replace(self.configs, script_precision=None).precision
        is_loop, own = launch.trainer == "custom", self.stated.get("mixed_precision")
        if own and (is_loop or own != "no"):  # with both its switches off, a Trainer takes the launcher's
            if setting.value not in (None, "no", own):
                self.command.notes.append(
                    f"The script's precision of {own} wins over the command's {setting.value}."
                )
            return {}
        if setting.value == "fp8":
            self.command.gaps[setting.key] = "`ckptlaunch run` cannot train in fp8, and the plan is for bf16."
            return {"mixed_precision": "bf16"}
        if setting.value == "fp16" and launch.script_precision == "bf16":
            if "mixed_precision" not in self.flags:
                self.command.notes.append(
                    "The command asks for fp16, but TRL's default of bf16 wins over a launcher's precision. "
                    "To train in fp16, give the script --fp16."
                )
            return {}
        script = launch.script
        computes_it = script is not None and not script.computed.isdisjoint(
            ("mixed_precision", "bf16", "fp16")
        )
        if setting.value in (None, "no"):
            return {"mixed_precision": "no"} if is_loop and not computes_it else {}
        return {"mixed_precision": setting.value}

    def _compiling(self) -> dict[str, Any]:
        options = self._given(accelerate_keys.SECTION_KEYS["dynamo_config"])
        if self.launch.option("dynamo_backend").switch is False or "dynamo_backend" not in options:
            return {}
        if self.configs.compile.value and len(options) == 1:
            return {"compile": True}
        return {"accelerate": {"dynamo_config": options}}

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        settings = (self.launch.option(name) for name in names)
        return {
            name: each.value for name, each in zip(names, settings, strict=True) if each.value is not None
        }

    @property
    def _mesh_dimensions(self) -> list[str]:
        """The options that spread the ranks in another way than by sharding over all of them."""
        sizes = (name for name in _MESH_OPTIONS if name.endswith("_size") and name != _SHARDS_OPTION)
        return [name for name in sizes if (self.launch.option(name).positive or 1) > 1]

    def _offload(self, of_state: Offload) -> tuple[str, ...]:
        switches = (
            self.launch.option("fsdp_activation_checkpointing_offload"),
            self.launch.argument("activation_offloading"),
            self.launch.checkpointing_options.at("offload"),
        )
        return ("activations", *of_state.names) if any(each.switch for each in switches) else of_state.names

    def _remark_on_idle_options(self) -> None:
        """The flags of a backend that is not in use do nothing under accelerate either."""
        sections = {"fsdp_config": "FSDP", "parallelism_config": "FSDP", "deepspeed_config": "DEEPSPEED"}
        for section, kind in sections.items():
            idle = [name for name in accelerate_keys.SECTION_KEYS[section] if name in self.command.options]
            if idle and self.launch.distributed_type != kind:
                self.command.notes.append(f"accelerate uses --{', --'.join(idle)} only under {kind}.")

    def _name_what_is_approximated(self, strategy: Strategy) -> None:
        deciding = self.configs.strategy
        for found in uncovered(self.configs):
            if deciding and found.at.path == deciding.path:
                why = (
                    f"`ckptlaunch run` has no {found.what.partition(',')[0]}, and would use {strategy.name}."
                )
                self.command.gaps[found.at.name] = why

    # DeepSpeed

    def _deepspeed(self, config: Config, strategy: Strategy) -> dict[str, Any]:
        data = deepcopy(dict(config.data))
        taken = [config.at("zero_optimization", "stage")]
        taken += [config.at(name, "enabled") for name in ("bf16", "bfloat16", "fp16")]
        for device, old_switch in (offload_settings(config, "optimizer"), offload_settings(config, "param")):
            taken += [old_switch] if device.choice(("nvme",)) else [device, old_switch]
        counts = {
            key: each for key, each in self.configs.counts.items() if key in ("global_batch", *SPLIT_KEYS)
        }
        is_loop = self.launch.trainer == "custom"  # whose accumulation DeepSpeed's own numbers decide
        taken += [setting for setting in counts.values() if not (is_loop and setting.positive)]
        for setting in taken:
            _remove(data, setting.path)
        overrides = merged(data, as_overrides(config.data, strategy))
        zero = overrides["zero_optimization"]
        # DeepSpeed takes these with or without their prefix.
        for name in [name for name in zero if f"stage3_{name}" in zero]:
            del zero[name]
        for name, path in self._given(tuple(_NVME_PATHS)).items():
            overrides = merged(overrides, {"zero_optimization": {_NVME_PATHS[name]: {"nvme_path": path}}})
        keys: dict[str, Any] = {"deepspeed": overrides}
        if extras := self._given(_DEEPSPEED_EXTRAS):
            keys["accelerate"] = {"deepspeed_config": extras}
        self.replaced += self._given(_LOADING)
        return keys if is_loop else keys | self._trainers_batch(counts)

    def _trainers_batch(self, counts: Mapping[str, Setting]) -> dict[str, Any]:
        """DeepSpeed's numbers, where the Trainer's own arguments do not contradict them."""
        keys = {}
        for key, setting in counts.items():
            number = setting.positive
            is_stated = not self.stated.keys().isdisjoint(SPLIT_KEYS if key == "global_batch" else [key])
            if number and (not is_stated or number == self.stated.get(key)):
                keys[key] = parse_value(key, number)
            elif number:
                self.command.notes.append(
                    f"{setting.file} has {setting.key} {number}, but the script's own arguments decide the batch."
                )
        own = {**trainer_defaults(self.launch.trainer), **self.stated}
        if "global_batch" not in keys and any(value != own.get(key) for key, value in keys.items()):
            # Together they make the global batch.
            return {key: own[key] for key in SPLIT_KEYS if key in own} | keys
        return keys

    # FSDP

    def _fsdp(self, fsdp: Fsdp, strategy: Strategy) -> dict[str, Any]:
        keys: dict[str, Any] = {"fsdp_version": parse_value("fsdp_version", fsdp.version)}
        if fsdp.checkpointing.value:
            keys["activation_checkpointing"] = "full"
        passed_on = self._fsdp_options(fsdp)
        if (saving := self.configs.checkpoint_format) and saving.given:
            keys["checkpoint_format"] = saving.value
            del passed_on["fsdp_state_dict_type"]
        overrides: dict[str, Any] = {"fsdp_config": passed_on} if passed_on else {}
        if self._mesh_dimensions:
            exchange = {EXCHANGE_OPTION: "allgather"} if self.configs.context_parallel.value > 1 else {}
            mesh = self._given(_MESH_OPTIONS)
            overrides["parallelism_config"] = exchange | mesh  # accelerate's default is not ours
        if REPLICAS_OPTION in self._mesh_dimensions:
            resharding = {"fsdp_reshard_after_forward": not strategy.keeps_gathered_weights}
            overrides["fsdp_config"] = passed_on | resharding
        return keys | ({"accelerate": overrides} if overrides else {})

    def _fsdp_options(self, fsdp: Fsdp) -> dict[str, Any]:
        """The options that no job key stands for, in the launcher's spelling."""
        if fsdp.by_trainer:
            written = self.launch.nested("fsdp_config").data
            options = {f"fsdp_{name.removeprefix('fsdp_')}": value for name, value in written.items()}
        else:
            options = self._given(
                tuple(name for name in self.launch.launcher.options if name.startswith("fsdp_"))
            )
        options.pop("fsdp_config", None)
        if _WRAPPED_CLASSES in options:
            options[_WRAPPED_CLASSES] = fsdp.layer_classes.value
        known = (*accelerate_keys.SECTION_KEYS["fsdp_config"], *accelerate_keys.FILE_ONLY)
        passed_on = {}
        for name, value in options.items():
            setting = Setting((name,), value, "", None)
            # The model's own blocks are wrapped in any case.
            names_one_block = name == _WRAPPED_CLASSES and "," not in str(value) and _is_block(str(value))
            if name in _LOADING or names_one_block:
                self.replaced.append(name)
            elif name in _FSDP_KEYS_OF_THE_JOB or (name == "fsdp_limit_all_gathers" and setting.switch):
                continue  # the last is FSDP's default
            elif name in known or not fsdp.by_trainer:
                passed_on[name] = setting.switch if str(value).lower() in ("true", "false") else value
            elif setting.switch is not False:
                self.command.gaps[name] = f"accelerate has no option {name}, so it is not passed on."
        return passed_on


def _is_block(class_name: str) -> bool:
    return class_name.endswith(("Layer", "Block"))


def _remove(data: dict[str, Any], path: tuple[str, ...]) -> None:
    """Removes a key, and each section that this leaves empty."""
    key, inside = path[0], data.get(path[0])
    if len(path) > 1 and isinstance(inside, dict):
        _remove(inside, path[1:])
    if len(path) == 1 or inside == {}:
        data.pop(key, None)
