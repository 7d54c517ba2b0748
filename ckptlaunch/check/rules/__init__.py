"""Every rule, by the heading under which the manual lists it."""

from types import ModuleType

from ckptlaunch.check.rules import (
    accelerate_rules,
    argument_rules,
    deepspeed_rules,
    deepspeed_schema_rules,
    file_rules,
    fsdp_rules,
    memory_rules,
    model_split_rules,
    process_rules,
    recipe_rules,
    release_rules,
    resume_rules,
    sequence_rules,
    training_rules,
    trl_rules,
)
from ckptlaunch.check.rules.definition import Rule
from ckptlaunch.check.rules.shared_rules import SHARED_RULES


def _rules_in(*modules: ModuleType) -> list[Rule]:
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]


RULES_BY_TOPIC = {
    "Files": _rules_in(file_rules),
    "accelerate": _rules_in(accelerate_rules, process_rules),
    "FSDP": _rules_in(fsdp_rules),
    "DeepSpeed": _rules_in(deepspeed_schema_rules, deepspeed_rules),
    "Training arguments": _rules_in(argument_rules, training_rules),
    "TRL": _rules_in(trl_rules),
    "LLaMA-Factory and axolotl": _rules_in(recipe_rules),
    "Resuming": _rules_in(resume_rules),
    "Releases": _rules_in(release_rules),
    "Shared sequences": _rules_in(sequence_rules),
    "Split models and NVMe": _rules_in(model_split_rules),
    "The job, by the planner's own rules": SHARED_RULES,
    "Memory": _rules_in(memory_rules),
}
RULES = [rule for rules in RULES_BY_TOPIC.values() for rule in rules]
