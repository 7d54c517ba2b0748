"""One launch: the files and arguments that go together, and what the libraries would make of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptlaunch.check.arguments import from_fms_names, json_mapping
from ckptlaunch.check.config_files import LAUNCH_ARGUMENTS, Kind, Source
from ckptlaunch.check.findings import Config, Setting
from ckptlaunch.check.sharding import Fsdp, inline_deepspeed, launcher_fsdp, trainer_fsdp
from ckptlaunch.hardware.gpus import Gpu, find_gpu
from ckptlaunch.job import Job
from ckptlaunch.libraries import accelerate_keys, trainer_keys
from ckptlaunch.libraries.arguments import readable_job_keys
from ckptlaunch.libraries.versions import has, in_use
from ckptlaunch.libraries.zero_settings import section
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import DEFAULT

COMMAND_LINE = "command line"


class Estimate(NamedTuple):
    plan: Plan | None = None  # of the files as they stand
    assumed: tuple[str, ...] = ()
    failure: str | None = None  # why there is no plan, although a model is named


@dataclass(frozen=True)
class Launch:
    sources: tuple[Source, ...] = ()
    accelerate: Config | None = None
    launcher_flags: tuple[Config, ...] = ()  # weakest first, like the next
    argument_layers: tuple[Config, ...] = ()
    deepspeed_file: Config | None = None
    missing_files: tuple[Setting, ...] = ()
    unused_deepspeed: Config | None = None  # given beside a launch that would not read it
    flags: Mapping[str, Any] = field(default_factory=dict)  # job keys that overrule the files
    described: Mapping[str, Any] = field(default_factory=dict)  # job keys that the files overrule
    as_planned: bool = False  # the files are as ckptlaunch wrote them
    own_arguments: frozenset[str] = frozenset()  # those that the script declares itself
    estimate: Estimate = Estimate()  # noqa: RUF009  a tuple, so it cannot change

    @cached_property
    def job(self) -> Job:
        return Job(**{**self.described, **self.flags})

    @cached_property
    def versions(self) -> dict[str, str]:
        return in_use(self.job.versions or {})

    def has(self, feature: str) -> bool:
        return has(feature, self.versions)

    @cached_property
    def gpu(self) -> Gpu | None:
        """Named or detected. An assumed card is no ground for a finding."""
        plan = self.estimate.plan
        job = plan.job if plan and plan.sources["gpu_type"] != DEFAULT else self.job
        return find_gpu(job.gpu_type, job.gpu_memory) if job.gpu_type else None

    @property
    def shape(self) -> ModelShape | None:
        return self.estimate.plan.shape if self.estimate.plan else None

    # The launcher

    @cached_property
    def options(self) -> dict[str, Setting]:
        """By flag name. The launcher pours every section of its file into one namespace."""
        found: dict[str, Setting] = {}
        if self.accelerate:
            found = {setting.key: setting for setting in self.accelerate.settings()}
            for name in accelerate_keys.SECTIONS:
                found |= {option_name(setting): setting for setting in self.accelerate.settings(name)}
        return found | {setting.key: setting for flags in self.launcher_flags for setting in flags.settings()}

    def option(self, name: str) -> Setting:
        if name in self.options:
            return self.options[name]
        home = next((key for key, names in accelerate_keys.SECTION_KEYS.items() if name in names), None)
        if self.accelerate:
            return self.accelerate.at(home, name) if home else self.accelerate.at(name)
        return self.launcher_flags[-1].at(name) if self.launcher_flags else self._absent(name)

    def is_flag(self, setting: Setting) -> bool:
        return any(setting == flags.at(setting.key) for flags in self.launcher_flags)

    @cached_property
    def distributed_type(self) -> str | None:
        for flag, name in accelerate_keys.TYPE_FLAGS.items():
            if self.option(flag).switch:
                return name
        setting = self.option("distributed_type")
        if setting.given and not setting.value:  # an unquoted NO, or nothing: either starts one process
            return "NO"
        return setting.choice(accelerate_keys.DISTRIBUTED_TYPES)

    @cached_property
    def gpus(self) -> int | None:
        """The ranks of the launch."""
        if self.distributed_type == "NO":
            return 1
        return self.flags.get("gpus") or self.option("num_processes").positive or self.job.gpus

    # The script

    @cached_property
    def arguments(self) -> dict[str, Setting]:
        settings = (setting for layer in self.argument_layers for setting in layer.settings())
        return {s.key: s for s in settings if s.value is not None and s.key not in (LAUNCH_ARGUMENTS, "env")}

    def argument(self, *names: str) -> Setting:
        """The first of these that is given."""
        return next(
            (self.arguments[name] for name in names if name in self.arguments), self._absent(names[0])
        )

    def nested(self, *names: str) -> Config:
        """An argument that holds a mapping, which a flag gives as JSON."""
        setting = self.argument(*names)
        layer = next((layer for layer in self.argument_layers if layer.at(setting.key) == setting), None)
        if layer and isinstance(setting.value, dict):
            return layer.within(setting.key)
        return Config(
            setting.file, json_mapping(setting.value) or {}, {(): setting.line} if setting.line else {}
        )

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
        if self.job.trainer:
            return self.job.trainer
        names = self.arguments.keys()
        marked = names & set(trainer_keys.TRL_MARKERS) or {"max_length", "dtype"} <= names
        return "trl" if marked and not self.is_fms_job else "transformers"

    @cached_property
    def is_fms_job(self) -> bool:
        return any(s.kind is Kind.ARGUMENTS and LAUNCH_ARGUMENTS in s.document.data for s in self.sources)

    @cached_property
    def stated(self) -> dict[str, Any]:
        """The job keys that the arguments set. A value that cannot be read is left to the rules."""
        values = {name: setting.value for name, setting in self.arguments.items()}
        if self.is_fms_job:
            values = from_fms_names(values) | values
        elif "use_peft" not in values and self.trainer != "trl" and values.keys() & {"lora_r", "lora_rank"}:
            values["use_peft"] = True
        if str(values.get("optim")) not in trainer_keys.CHOICES["optim"]:
            values.pop("optim", None)
        return readable_job_keys(values)

    def fact(self, key: str) -> Any:
        """A job key: from a flag, else the arguments, else the job file."""
        return next((layer[key] for layer in (self.flags, self.stated, self.described) if key in layer), None)

    @property
    def has_adapters(self) -> bool:
        return self.fact("mode") in ("lora", "qlora")

    @cached_property
    def script_precision(self) -> str:
        if self.argument("fp16").switch:
            return "fp16"
        bf16 = self.argument("bf16")
        return "bf16" if bf16.switch or (self.trainer == "trl" and not bf16.given) else "no"

    @cached_property
    def precision(self) -> Setting:
        """The mixed precision in force, at the setting that decides it. Its value is None if nothing does."""
        if self.script_precision != "no" and (self.knows_arguments or self.trainer == "trl"):
            return self.argument(self.script_precision)._replace(value=self.script_precision)
        for key, name in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
            if self.deepspeed and (enabled := self.deepspeed.at(key, "enabled")).switch:
                return enabled._replace(value=name)
        option = self.option("mixed_precision")
        if not option.given and self.option("fp16").switch:
            return self.option("fp16")._replace(value="fp16")
        value = "no" if option.value is False else option.choice(accelerate_keys.PRECISIONS)
        unsaid = self.knows_arguments or (
            self.deepspeed and self.deepspeed.at("bf16", "enabled").value is False
        )
        return option._replace(value=value or ("no" if unsaid and self.trainer != "trl" else None))

    @cached_property
    def checkpointing(self) -> Setting:
        """The Trainer's own. Its value is whether it is on."""
        setting = self.argument("activation_checkpointing", "gradient_checkpointing")
        return setting._replace(value=bool(setting.switch) if setting.given else self.trainer == "trl")

    @cached_property
    def checkpointing_options(self) -> Config:
        return self.nested("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")

    @cached_property
    def is_reentrant(self) -> bool:
        options = self.checkpointing_options
        if not self.checkpointing.value or options.at("use_reentrant").given:
            return bool(self.checkpointing.value and options.at("use_reentrant").switch)
        if not self.has("non_reentrant_by_default"):
            return self.trainer != "trl"
        return bool(options.data.keys() - {"every_n_layers", "offload", "selective"})

    # Sharding

    @cached_property
    def fsdp(self) -> Fsdp | None:
        if self.argument("fsdp").value and self.argument("fsdp").switch is not False:
            version = 2 if self.has("trainer_fsdp2_by_default") else 1
            return trainer_fsdp(self.argument("fsdp"), self.nested("fsdp_config"), version)
        return launcher_fsdp(self.option) if self.distributed_type == "FSDP" else None

    @cached_property
    def deepspeed(self) -> Config | None:
        """The config that DeepSpeed would get: its file, or the one that accelerate builds."""
        if self.deepspeed_file or self.distributed_type != "DEEPSPEED" or self.names_deepspeed_file:
            return self.deepspeed_file
        return inline_deepspeed(self.option)

    @property
    def names_deepspeed_file(self) -> bool:
        named = self.distributed_type == "DEEPSPEED" and self.option("deepspeed_config_file").value
        return bool(named or self.argument("deepspeed").value)

    @cached_property
    def stage(self) -> int | None:
        if self.deepspeed is None:
            return None
        setting = self.deepspeed.at("zero_optimization", "stage")
        return 2 if setting.value == "auto" else setting.whole if setting.given else 0

    def offloads(self, what: str) -> Setting | None:
        """The setting by which DeepSpeed is asked to offload `optimizer` or `param`."""
        if self.deepspeed is None:
            return None
        device = self.deepspeed.at("zero_optimization", f"offload_{what}", "device")
        old = self.deepspeed.at(
            "zero_optimization", "cpu_offload" if what == "optimizer" else "cpu_offload_param"
        )
        return device if device.choice(("cpu", "nvme")) else old if old.switch else None

    @property
    def is_ddp(self) -> bool:
        replicated = self.fsdp is None and self.deepspeed is None and not self.names_deepspeed_file
        return replicated and (self.gpus or 2 * (self.distributed_type == "MULTI_GPU")) > 1

    @property
    def strategy_setting(self) -> Setting:
        """Where a finding about the launch as a whole is placed."""
        if self.deepspeed:
            return self.deepspeed.at("zero_optimization", "stage")
        return self.fsdp.at if self.fsdp else self.option("distributed_type")

    def sets_variable(self, name: str) -> bool:
        in_files = any(name in section(layer.data, "env") for layer in self.argument_layers)
        return in_files or name in (self.job.env or {})

    def _absent(self, name: str) -> Setting:
        if self.argument_layers:
            return self.argument_layers[-1].at(name)._replace(value=None, given=False)
        file, line = (self.sources[0].document.name, 1) if self.sources else (COMMAND_LINE, None)
        return Setting((name,), None, file, line, given=False)


def option_name(setting: Setting) -> str:
    prefix = accelerate_keys.PREFIXES.get(setting.path[0], "")
    return setting.key if setting.key.startswith(prefix) else prefix + setting.key
