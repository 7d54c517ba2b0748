"""fms-hf-tuning's names for the arguments that TRL has too."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.libraries.trainer_table import LORA_CONFIG_IN_TRL_NAMES


def in_trl_names(arguments: Mapping[str, Any]) -> dict[str, Any]:
    found = {
        trl_name: arguments[name] for name, trl_name in LORA_CONFIG_IN_TRL_NAMES.items() if name in arguments
    }
    found["use_peft"] = str(arguments.get("peft_method")).lower() == "lora"
    if arguments.get("bnb_qlora"):
        found["load_in_4bit"] = True
    if arguments.get("use_flash_attn") is True:
        found["attn_implementation"] = "flash_attention_2"
    return found
