"""Rehearse a trainer that generates: read its prompts, shorten its steps, and fill a cache without decoding."""

import inspect
import itertools
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ckptlaunch.runtime import observe

_SURVEY_SECONDS = 20
_PROMPTS_AT_ONCE = 256
_IMAGE_COLUMNS = ("image", "images")


class Prompts(NamedTuple):
    longest: int
    are_all_read: bool


def read_prompts(trainer: Any) -> Prompts:
    """Tokenises the training prompts as the trainer would, for as long as time allows."""
    samples = iter(trainer.train_dataset)
    deadline = time.monotonic() + _SURVEY_SECONDS
    longest = 0
    has_images = False  # their tokens are added only as a batch is made
    while batch := list(itertools.islice(samples, _PROMPTS_AT_ONCE)):
        has_images |= any(batch[0].get(column) for column in _IMAGE_COLUMNS)
        ids, *_ = trainer._tokenize_prompts([sample["prompt"] for sample in batch])
        longest = max(longest, *map(len, ids))
        if time.monotonic() > deadline:
            return Prompts(longest, are_all_read=False)
    return Prompts(longest, are_all_read=not has_images)


def lengthen_prompts(trainer: Any, length: int) -> None:
    """Makes every prompt of text this long, by repeating its first token."""
    tokenise = trainer._tokenize_prompts

    def lengthened(prompts: Any) -> Any:
        ids, images, fields = tokenise(prompts)
        if images:  # the other fields would have to grow too, so the completion makes up the length
            return ids, images, fields
        return [row[:1] * (length - len(row)) + list(row) for row in ids], images, {}

    trainer._tokenize_prompts = lengthened


def generated_per_rank(args: Any) -> int:
    passes = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    return int(args.per_device_train_batch_size * passes)


def generate_for_each_step(trainer: Any) -> None:
    """Has a trainer whose steps were cut short generate just the rows of one such step, before each."""
    args = trainer.args
    if not hasattr(args, "steps_per_generation"):
        return
    args.steps_per_generation = args.gradient_accumulation_steps
    args.generation_batch_size = generated_per_rank(args) * trainer.accelerator.num_processes
    args.num_generations = math.gcd(args.generation_batch_size, args.num_generations)
    trainer.num_generations = args.num_generations
    args.num_iterations = trainer.num_iterations = 1


def fill_cache(model: Any, inputs: Mapping[str, Any], rows: int, completion: int) -> None:
    """Allocates what generation does at its two fullest moments: the prefill, and the last token.

    The batch is repeated up to `rows`. The tokens between the two are never made: their cache is added at once.
    """
    times = math.ceil(rows / len(inputs["input_ids"]))
    batch = {name: torch.cat([value] * times) for name, value in inputs.items() if torch.is_tensor(value)}
    if "pixel_values" not in batch:
        batch = {name: value[:rows] for name, value in batch.items()}
    takes = inspect.signature(type(observe.base_model(model)).forward).parameters
    options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
    output = model(**batch, **options)
    name = next((name for name in ("cache", "past_key_values", "cache_params") if name in output), None)
    if name is None or completion < 2:
        return
    cache = output[name]
    logits = output.logits[:, -1].to(torch.float32, copy=True)
    probabilities = logits.softmax(dim=-1)  # this and the logits live until the next token's replace them
    del output
    for layer in getattr(cache, "layers", ()):
        _extend(layer, completion - 2)
    mask = batch["attention_mask"]
    mask = torch.cat([mask, mask.new_ones(len(mask), completion - 1)], dim=1)
    last = model(input_ids=batch["input_ids"][:, -1:], attention_mask=mask, **{name: cache}, **options)
    logits = last.logits[:, -1].to(torch.float32, copy=True)
    probabilities = logits.softmax(dim=-1)
    del probabilities


def _extend(layer: Any, tokens: int) -> None:
    """A recurrent layer has no keys, and its state does not grow."""
    keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
    if not (isinstance(keys, torch.Tensor) and isinstance(values, torch.Tensor) and keys.ndim == 4):
        return
    more = [each[:, :, -1:].clone().expand(-1, -1, tokens, -1) for each in (keys, values)]
    del keys, values
    layer.update(*more)
    if getattr(layer, "is_sliding", False):  # it would hold all of the above, behind a view of its window
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
