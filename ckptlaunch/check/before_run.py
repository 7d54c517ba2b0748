"""The rules for a plan that is about to run: its script's arguments, and the job's overrides."""

from dataclasses import replace

from ckptlaunch.check.apply import faults, finding, in_order
from ckptlaunch.check.findings import Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules import RULES
from ckptlaunch.common.documents import parse_document, read_document
from ckptlaunch.libraries.configs.settings import Config
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.script_arguments import arguments_file, parse_flags
from ckptlaunch.libraries.trainer_table import CHECKPOINTING_SWITCHES
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.render.training_args import training_arguments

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
    overrides = plan.spec.overrides
    files = render_files(plan)
    configs = {
        key: Config(_OVERRIDES[key], parse_document(files[name], name).data)
        for key, name in (("accelerate", "accelerate.yaml"), ("deepspeed", "deepspeed.json"))
        if name in files
    }
    own = _script_layers(script) if script else []
    planned = {argument.name: argument.value for argument in training_arguments(plan)}
    if overrides.accelerate.get("fsdp_config") and not plan.spec.layout.reentrant:
        planned["activation_checkpointing"] = False  # the ranks checkpoint the blocks themselves
    launch = Launch(
        accelerate=configs["accelerate"],
        deepspeed_file=configs.get("deepspeed"),
        argument_layers=(*own, Config(_PLAN, planned)),
        job_file=plan.job.given(),
        own_arguments=frozenset(script.flag_defaults.keys() - script.literals.keys() if script else ()),
        plan=plan,
    )
    overridden = {
        (name, setting.path[:size])
        for key, name in _OVERRIDES.items()
        for setting in Config(name, getattr(overrides, key)).leaves()
        for size in range(1, len(setting.path) + 1)
    }
    return in_order(
        finding(rule, fault)
        for rule, fault in faults(launch, (rule for rule in RULES if not rule.repaired_by_run))
        if fault.at.file in (layer.name for layer in own) or (fault.at.file, fault.at.path) in overridden
    )


def _script_layers(script: Script) -> list[Config]:
    """The script's arguments. Its flags count only where a library parses them, as its own may have any name."""
    layers = [Config(_SCRIPT, script.literals)]
    if script.uses_library_parser:
        if file := arguments_file(script.arguments):
            layers.append(Config.of(read_document(file)))
        layers.append(Config(_SCRIPT, parse_flags(script.arguments)))
    return [
        replace(layer, data={name: value for name, value in layer.data.items() if name not in _REPLACED})
        for layer in layers
    ]
