"""Every rule, by the heading under which the manual lists it."""

from ckptlaunch.check.rules import (
    accelerate_rules,
    argument_rules,
    deepspeed_rules,
    deepspeed_schema_rules,
    file_rules,
    fsdp_rules,
    memory_rules,
    process_rules,
    training_rules,
)
from ckptlaunch.check.rules.definition import Rule

_MODULES = {
    "Files": (file_rules,),
    "accelerate": (accelerate_rules, process_rules),
    "FSDP": (fsdp_rules,),
    "DeepSpeed": (deepspeed_schema_rules, deepspeed_rules),
    "Training arguments": (argument_rules, training_rules),
    "Memory": (memory_rules,),
}
RULES_BY_TOPIC = {
    topic: [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
    for topic, modules in _MODULES.items()
}
RULES = [rule for rules in RULES_BY_TOPIC.values() for rule in rules]
