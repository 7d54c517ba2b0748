"""Every rule, by the heading under which the manual lists it."""

from ckptlaunch.check.rules import (
    accelerate,
    arguments,
    deepspeed,
    deepspeed_schema,
    files,
    fsdp,
    memory,
    processes,
    training,
)
from ckptlaunch.check.rules.base import Rule

_MODULES = {
    "Files": (files,),
    "accelerate": (accelerate, processes),
    "FSDP": (fsdp,),
    "DeepSpeed": (deepspeed_schema, deepspeed),
    "Training arguments": (arguments, training),
    "Memory": (memory,),
}
RULES_BY_TOPIC = {
    topic: [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
    for topic, modules in _MODULES.items()
}
RULES = [rule for rules in RULES_BY_TOPIC.values() for rule in rules]
