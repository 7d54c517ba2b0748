"""Trains the model in ./model: `any_family.py MODE LENGTH [IMAGES SIDE]`.

Each sample has up to IMAGES square images of SIDE patches a side, laid out as the model's processor would.
"""

import sys

import peft
import torch
import transformers

mode, length = sys.argv[1], int(sys.argv[2])
most_images, side = map(int, sys.argv[3:5]) if len(sys.argv) > 3 else (0, 0)

config = transformers.AutoConfig.from_pretrained("model")
four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
quantised = {"quantization_config": four_bits} if mode == "qlora" else {}
has_tower = hasattr(config, "vision_config")
auto_class = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
model = auto_class.from_pretrained("model", **quantised)
if mode != "full":
    names = {
        name.rpartition(".")[2] for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
    }
    unfit = {"llama4": "router", "nemotron_h": "out_proj"}.get(config.model_type)
    targets = sorted(names - {"lm_head", unfit}) if unfit else "all-linear"
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))


def image_inputs(images):
    """Gives the processor's tensors, and the tokens of one image."""
    tower = config.vision_config
    patch = tower.patch_size
    if config.model_type == "gemma4":
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(images, -1, -1)
        return {
            "pixel_values": torch.zeros(images, side**2, 3 * patch**2),
            "image_position_ids": places,
        }, side**2 // 9
    if config.model_type.startswith("qwen"):
        values = torch.zeros(images * side**2, 6 * patch**2)
        return {
            "pixel_values": values,
            "image_grid_thw": torch.tensor([[1, side, side]] * images),
        }, side**2 // 4
    pictures = {"pixel_values": torch.zeros(images, 3, side * patch, side * patch)}
    if config.model_type == "mistral3":
        pictures["image_sizes"] = torch.tensor([[side * patch] * 2] * images)
    return pictures, getattr(config, "mm_tokens_per_image", side**2 // 4)


def collate(samples):
    ids = torch.full((len(samples), length), 5)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if not most_images:
        return batch
    pictures, tokens = image_inputs(sum(sample["images"] for sample in samples))
    for row, sample in zip(ids, samples, strict=True):
        for image in range(sample["images"]):
            start = 1 + image * (tokens + 1)
            row[start : start + tokens] = config.image_token_id
    if config.model_type.startswith(("qwen", "gemma")):
        kinds = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        batch[kinds] = (ids == config.image_token_id).long()
    return batch | pictures


samples = [{"images": most_images}] * 32
arguments = transformers.TrainingArguments("out", bf16=True, remove_unused_columns=False, report_to=[])
transformers.Trainer(model, arguments, train_dataset=samples, data_collator=collate).train()
