"""Read training arguments leniently: a value that makes no sense is left for a rule to report."""

import json
from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.documents import parse_document


def json_mapping(value: Any) -> dict[str, Any] | None:
    try:
        # Read back through our own limits on depth and size.
        found = parse_document(json.dumps(json.loads(value)), "").data if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def from_fms_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """fms-hf-tuning's arguments, in TRL's names."""
    names = {
        "r": "lora_r",
        "target_modules": "lora_target_modules",
        "modules_to_save": "lora_modules_to_save",
    }
    found = {ours: values[theirs] for theirs, ours in names.items() if theirs in values}
    found["use_peft"] = str(values.get("peft_method")).lower() == "lora"
    if values.get("bnb_qlora"):
        found["load_in_4bit"] = True
    if values.get("use_flash_attn") is True:
        found["attn_implementation"] = "flash_attention_2"
    return found
