"""The rules for a plan that is about to run: its script's arguments, and the job's overrides."""

from collections.abc import Iterator
from dataclasses import replace

from ckptlaunch.check.apply import faults, finding, in_order
from ckptlaunch.check.findings import Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules import RULES
from ckptlaunch.common.documents import KeyPath, parse_document
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.script_arguments import parse_flags
from ckptlaunch.libraries.trainer_table import CHECKPOINTING_SWITCHES
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.render.training_args import training_arguments

# What a finding names in place of a file.
_SCRIPT = "the script's arguments"
_PLAN = "the plan"
_OVERRIDES = {"accelerate": "the job's accelerate key", "deepspeed": "the job's deepspeed key"}
# The ranks replace these, whatever the script says.
_REPLACED = (
    "fsdp",
    "fsdp_config",
    "deepspeed",
    *CHECKPOINTING_SWITCHES,
    *(f"{name}_kwargs" for name in CHECKPOINTING_SWITCHES),
)


def run_findings(plan: Plan, script: Script | None) -> list[Finding]:
    """Checks a plan before its run, leaving out the faults that `run` repairs or the plan has reported."""
    script_layers = _script_layers(script) if script else []
    launch = _as_launched(plan, script, script_layers)
    script_places = {layer.name for layer in script_layers} | ({str(script.file)} if script else set())
    overridden = set(_overridden_settings(plan))

    def is_the_users(setting: Setting) -> bool:
        return setting.file in script_places or (setting.file, setting.path) in overridden

    rules = (rule for rule in RULES if not rule.repaired_by_run)
    return in_order(finding(rule, fault) for rule, fault in faults(launch, rules) if is_the_users(fault.at))


def _as_launched(plan: Plan, script: Script | None, script_layers: list[Config]) -> Launch:
    """The launch that the plan's rendered files and the script's arguments make together."""
    files = render_files(plan)

    def rendered(name: str, job_key: str) -> Config | None:
        if name not in files:
            return None
        return Config(_OVERRIDES[job_key], parse_document(files[name], name).data)

    planned = {argument.name: argument.value for argument in training_arguments(plan)}
    if plan.spec.overrides.accelerate.get("fsdp_config") and not plan.spec.layout.reentrant:
        planned["activation_checkpointing"] = False  # the ranks checkpoint the blocks themselves
    own_arguments = script.flag_defaults.keys() - script.literals.keys() if script else set()
    return Launch(
        accelerate=rendered("accelerate.yaml", "accelerate"),
        deepspeed_file=rendered("deepspeed.json", "deepspeed"),
        argument_layers=(*script_layers, Config(_PLAN, planned)),
        job_file=plan.job.given(),
        script=script,
        own_arguments=frozenset(own_arguments),
        shape=plan.shape,
        plan=plan,
    )


def _overridden_settings(plan: Plan) -> Iterator[tuple[str, KeyPath]]:
    """The place and path of each setting that the job overrides, and of the sections that hold it."""
    for job_key, place in _OVERRIDES.items():
        for setting in Config(place, getattr(plan.spec.overrides, job_key)).leaves():
            for depth in range(1, len(setting.path) + 1):
                yield place, setting.path[:depth]


def _script_layers(script: Script) -> list[Config]:
    """The script's arguments. Its flags count only where a library parses them, as its own may have any name."""
    layers = [Config(_SCRIPT, script.literals)]
    if script.uses_library_parser:
        if file := script.arguments_file.document:
            layers.append(Config.of(file))
        layers.append(Config(_SCRIPT, parse_flags(script.arguments)))
    return [
        replace(layer, data={name: value for name, value in layer.data.items() if name not in _REPLACED})
        for layer in layers
    ]
