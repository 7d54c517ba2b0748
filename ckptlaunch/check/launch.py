"""One launch: the files and arguments that go together, and what the libraries would make of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ckptlaunch.check.config_files import LAUNCH_ARGUMENTS, ConfigFile, Kind
from ckptlaunch.common.mappings import section
from ckptlaunch.hardware.gpu_names import find_gpu
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.tasks import SUPERVISED, Task, task_named
from ckptlaunch.libraries import trainer_keys, trl_configs
from ckptlaunch.libraries.configs.deepspeed_settings import (
    Offloadable,
    inline_deepspeed,
    offloading,
    zero_stage,
)
from ckptlaunch.libraries.configs.fsdp_settings import Fsdp, launcher_fsdp, trainer_fsdp
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.reader import Configs
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.fms_arguments import in_trl_names
from ckptlaunch.libraries.recipes.frameworks import libraries_of
from ckptlaunch.libraries.recipes.recipe_reading import Reading
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.task_arguments import task_keys
from ckptlaunch.libraries.trainer_table import (
    CHECKPOINTING_SWITCHES,
    DEFAULT_EVAL_BATCH,
    TRAINER_DEFAULTS,
    evaluates,
    never_saves,
    readable_job_keys,
    stated_precision,
    trainer_defaults,
)
from ckptlaunch.libraries.trl_configs import TrlConfig
from ckptlaunch.libraries.versions import has, in_use
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.plan import Plan

COMMAND_LINE = "command line"
_LATER_TRL_DEFAULTS = {
    "mixed_precision": "trl_bf16_by_default",
    "activation_checkpointing": "trl_checkpoints_by_default",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Launch:
    files: tuple[ConfigFile, ...] = ()
    accelerate: Config | None = None
    launcher_flags: tuple[Config, ...] = ()  # weakest first, like the next
    argument_layers: tuple[Config, ...] = ()
    deepspeed_file: Config | None = None
    missing_files: tuple[Setting, ...] = ()
    unused_deepspeed: Config | None = None  # given beside a launch that would not read it
    as_planned: bool = False  # the files are as ckptlaunch wrote them
    script: Script | None = None
    own_arguments: frozenset[str] = frozenset()  # those that the script declares itself
    recipe: Reading | None = None  # another framework's, from which the arguments were worked out
    from_shell_script: bool = False  # of the user's own
    sharding_is_open: bool = False  # no launcher's config is given, and ckptlaunch is to choose one

    flags: Mapping[str, Any] = field(default_factory=dict)  # job keys that overrule the files
    job_file: Mapping[str, Any] = field(default_factory=dict)  # job keys that the files overrule
    assumed: Mapping[str, Any] = field(default_factory=dict)  # hardware that nothing states

    shape: ModelShape | None = None
    plan: Plan | None = None  # of the files as they stand
    why_no_plan: str | None = None  # although a model is named

    # The job

    def told(self, key: str) -> Any:
        """A job key as the user told it to us, in a flag or else in the job file."""
        return self.flags.get(key, self.job_file.get(key))

    def job_value(self, key: str) -> Any:
        """A job key: from a flag, else the training arguments, else the job file."""
        return self.flags.get(key, self.argument_keys.get(key, self.job_file.get(key)))

    @property
    def has_adapters(self) -> bool:
        return self.job_value("mode") in ("lora", "qlora")

    @cached_property
    def versions(self) -> dict[str, str]:
        return in_use(self.named_versions)

    @cached_property
    def named_versions(self) -> dict[str, str]:
        of_its_framework = libraries_of(self.recipe.framework) if self.recipe else {}
        return {**of_its_framework, **(self.told("versions") or {})}

    def has(self, feature: str) -> bool:
        return has(feature, self.versions)

    def knows_release(self, library: str) -> bool:
        """Whether a library's release is known. Beside named ones, the installed one says nothing."""
        named = self.named_versions
        return not named or library in named

    @cached_property
    def gpu(self) -> Gpu | None:
        """The card, if it is named or detected. An assumed one is no ground for a finding."""
        if self.plan and self.plan.origins["gpu_type"] is not Origin.DEFAULT:
            return self.plan.spec.machine.gpu
        return find_gpu(self.told("gpu_type"), self.told("gpu_memory")) if self.told("gpu_type") else None

    @property
    def is_recipe(self) -> bool:
        """Whether a file of the user's own says what to train, and leaves the hardware to its reader."""
        kinds = {file.kind for file in self.files}
        is_rendered = Kind.LAUNCH_SCRIPT in kinds
        return self.recipe is not None or (Kind.ARGUMENTS in kinds and not (is_rendered or self.is_fms_job))

    @property
    def assumes_the_card(self) -> bool:
        """Whether the files come from a user who has named no card, so that no fault is found with ours."""
        names_no_card = self.gpu is None and not self.told("gpu_memory")
        return names_no_card and (self.is_recipe or self.from_shell_script)

    def sets_variable(self, name: str) -> bool:
        in_files = any(name in section(layer.data, "env") for layer in self.argument_layers)
        return in_files or name in (self.told("env") or {})

    # The launcher

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(file=self.accelerate, flags=self.launcher_flags, elsewhere=self._last_place)

    def option(self, name: str) -> Setting:
        return self.launcher.option(name)

    @property
    def distributed_type(self) -> str | None:
        return self.launcher.distributed_type

    @cached_property
    def gpus(self) -> int | None:
        """The ranks of the launch."""
        if self.distributed_type == "NO":
            return 1
        in_files = self.option("num_processes").positive or (self.recipe.gpus if self.recipe else None)
        return self.flags.get("gpus") or in_files or self.job_file.get("gpus")

    # The script

    @cached_property
    def arguments(self) -> dict[str, Setting]:
        settings = (setting for layer in self.argument_layers for setting in layer.settings())
        return {s.key: s for s in settings if s.value is not None and s.key not in (LAUNCH_ARGUMENTS, "env")}

    def argument(self, *names: str) -> Setting:
        """The first of these that is given, or the place where it would go."""
        given = (self.arguments[name] for name in names if name in self.arguments)
        return next(given, None) or self._last_place.at(names[0])._replace(value=None, given=False)

    def nested(self, *names: str) -> Config:
        """An argument that holds a mapping, which a flag gives as JSON."""
        setting = self.argument(*names)
        layer = next((layer for layer in self.argument_layers if layer.at(setting.key) == setting), None)
        if layer and isinstance(setting.value, dict):
            return layer.within(setting.key)
        return Config.inside(setting)

    @property
    def sync_each_batch(self) -> Setting:
        return self.nested("accelerator_config").at("gradient_accumulation_kwargs", "sync_each_batch")

    def number(self, name: str) -> float | None:
        """An argument's value, or the Trainer's default where the arguments are known and leave it out."""
        setting = self.argument(name)
        return setting.number if setting.given or not self.knows_arguments else trainer_keys.DEFAULTS[name]

    @cached_property
    def knows_arguments(self) -> bool:
        """Whether a Trainer's arguments were given, so that those left out are at their defaults."""
        return self.trainer != "custom" and bool(self.arguments.keys() - {"fsdp", "fsdp_config", "deepspeed"})

    @cached_property
    def trainer(self) -> str:
        if self.recipe:
            return self.recipe.trainer
        if told := self.told("trainer"):
            return str(told)
        if self.is_fms_job:
            return "transformers"
        names = self.arguments.keys()
        cuts_as_trl_does = "max_length" in names and names & {"dtype", "torch_dtype", "dataset_name"}
        marked = names & set(trainer_keys.TRL_MARKERS) or cuts_as_trl_does
        return "trl" if marked or self._config_by_arguments not in (None, trl_configs.SFT) else "transformers"

    @cached_property
    def task(self) -> Task:
        """As the user told it, else as the script or the arguments show it."""
        if self._stated_task:
            return self._stated_task
        config = self._config_by_arguments if self.trainer == "trl" else None
        return config.task if config else SUPERVISED

    @cached_property
    def trl_config(self) -> TrlConfig | None:
        """The class of TRL's that takes the arguments, if one that we know does."""
        is_another_trainer = self.arguments.keys() & set(trl_configs.OF_OTHER_PAIRED_TRAINERS)
        return (
            self._config_by_arguments
            if self.trainer == "trl" and not (is_another_trainer or self.recipe)
            else None
        )

    @property
    def _stated_task(self) -> Task | None:
        if told := self.told("task"):
            return task_named(told)
        if self.recipe:
            return self.recipe.task
        return self.script.task if self.script else None

    @cached_property
    def _config_by_arguments(self) -> TrlConfig | None:
        files = [file.path.stem for file in self.files if file.kind is Kind.ARGUMENTS]
        output = PurePath(str(self.argument("output_dir").value or "")).name
        labels = " ".join((*files, output))
        return trl_configs.config_for(self.argument_values, labels, self._stated_task)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """What the trainer does, in these releases, where its arguments are silent."""
        defaults = dict(trainer_defaults(self.trainer))
        for key, feature in _LATER_TRL_DEFAULTS.items():
            if self.trainer == "trl" and not self.has(feature):
                defaults[key] = TRAINER_DEFAULTS[key]
        return defaults

    @cached_property
    def is_fms_job(self) -> bool:
        return any(f.kind is Kind.ARGUMENTS and LAUNCH_ARGUMENTS in f.document.data for f in self.files)

    @cached_property
    def argument_values(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self.arguments.items()}

    @cached_property
    def evaluates(self) -> bool:
        schedule = self.argument("eval_strategy", "evaluation_strategy").value or "no"
        return evaluates({"eval_strategy": schedule, "do_eval": self.argument("do_eval").switch})

    @property
    def never_saves(self) -> bool:
        return never_saves(self.argument("save_strategy").value)

    @cached_property
    def argument_keys(self) -> dict[str, Any]:
        """The job keys that the arguments set. A value that cannot be read is left to the rules."""
        values = dict(self.argument_values)
        if self.is_fms_job:
            values = in_trl_names(values) | values
        elif "use_peft" not in values and self.trainer != "trl" and values.keys() & {"lora_r", "lora_rank"}:
            values["use_peft"] = True
        if str(values.get("optim")) not in trainer_keys.CHOICES["optim"]:
            values.pop("optim", None)
        keys = readable_job_keys(values)
        if self.task.usual_generations:
            keys.pop("seq_len", None)  # these trainers have no limit for a whole sample
        keys |= task_keys(values, self.task, self.versions)
        if self.task is not SUPERVISED:
            keys["task"] = self.task.name
        if self.recipe:
            keys |= self.recipe.job_keys
        if self.evaluates:
            keys.setdefault("eval_batch", DEFAULT_EVAL_BATCH)
        return keys

    @cached_property
    def script_precision(self) -> str:
        bf16 = self.argument("bf16")
        is_bf16 = bool(bf16.switch) if bf16.given else None
        stated = stated_precision(bf16=is_bf16, fp16=self.argument("fp16").switch)
        return stated or str(self.defaults.get("mixed_precision", "no"))

    @cached_property
    def precision(self) -> Setting:
        """The mixed precision in force, at the setting that decides it. Its value is None if nothing does."""
        in_configs = self.configs.precision
        bf16_is_off = self.deepspeed is not None and self.deepspeed.at("bf16", "enabled").value is False
        is_on_by_default = self.defaults.get("mixed_precision", "no") != "no"
        if in_configs.value is None and (self.knows_arguments or bf16_is_off) and not is_on_by_default:
            return in_configs.holding("no")
        return in_configs

    @cached_property
    def checkpointing(self) -> Setting:
        """The Trainer's own. Its value is whether it is on."""
        setting = self.argument(*CHECKPOINTING_SWITCHES)
        by_default = self.defaults.get("activation_checkpointing") == "full"
        return setting.holding(bool(setting.switch) if setting.given else by_default)

    @cached_property
    def checkpointing_options(self) -> Config:
        return self.nested(*(f"{name}_kwargs" for name in CHECKPOINTING_SWITCHES))

    @cached_property
    def is_reentrant(self) -> bool:
        options = self.checkpointing_options
        if not self.checkpointing.value:
            return False
        if options.at("use_reentrant").given:
            return bool(options.at("use_reentrant").switch)
        if not self.has("non_reentrant_by_default"):
            return self.trainer != "trl"
        return bool(options.data.keys() - {"every_n_layers", "offload", "selective"})

    # Sharding

    @cached_property
    def configs(self) -> Configs:
        by_the_script = None
        if self.script_precision != "no" and (self.knows_arguments or self.trainer == "trl"):
            by_the_script = self.argument(self.script_precision).holding(self.script_precision)
        return Configs(
            launcher=self.launcher, fsdp=self.fsdp, deepspeed=self.deepspeed, script_precision=by_the_script
        )

    @cached_property
    def fsdp(self) -> Fsdp | None:
        if self.argument("fsdp").value and self.argument("fsdp").switch is not False:
            version = 2 if self.has("trainer_fsdp2_by_default") else 1
            return trainer_fsdp(self.argument("fsdp"), self.nested("fsdp_config"), version)
        return launcher_fsdp(self.launcher) if self.distributed_type == "FSDP" else None

    @cached_property
    def deepspeed(self) -> Config | None:
        """The config that DeepSpeed would get: its file, or the one that accelerate builds."""
        if self.deepspeed_file or self.distributed_type != "DEEPSPEED" or self.names_deepspeed_file:
            return self.deepspeed_file
        return inline_deepspeed(self.launcher)

    @property
    def names_deepspeed_file(self) -> bool:
        named = self.distributed_type == "DEEPSPEED" and self.option("deepspeed_config_file").value
        return bool(named or self.argument("deepspeed").value)

    @property
    def uses_sharding_library(self) -> bool:
        return self.fsdp is not None or self.deepspeed is not None or self.names_deepspeed_file

    @cached_property
    def stage(self) -> int | None:
        return zero_stage(self.deepspeed).value if self.deepspeed else None

    def offloads(self, what: Offloadable) -> Setting | None:
        """The setting by which DeepSpeed is asked to offload something."""
        return offloading(self.deepspeed, what) if self.deepspeed else None

    @property
    def is_ddp(self) -> bool:
        has_several_ranks = self.gpus > 1 if self.gpus else self.distributed_type == "MULTI_GPU"
        return has_several_ranks and not self.uses_sharding_library

    @property
    def strategy_setting(self) -> Setting:
        """Where a finding about the launch as a whole is placed."""
        if self.deepspeed:
            return self.deepspeed.at("zero_optimization", "stage")
        return self.fsdp.at if self.fsdp else self.option("distributed_type")

    @property
    def _last_place(self) -> Config:
        """Where a setting that stands nowhere would be added."""
        if self.argument_layers:
            return self.argument_layers[-1]
        return Config(self.files[0].document.name, {}, {(): 1}) if self.files else Config(COMMAND_LINE, {})
