"""A Trainer script that takes TRL's flags. The tests only read it."""

from transformers import AutoModelForCausalLM
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config

arguments, model_arguments = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config()
model = AutoModelForCausalLM.from_pretrained(model_arguments.model_name_or_path)
SFTTrainer(model, arguments, peft_config=get_peft_config(model_arguments)).train()
