"""Trace an architecture that has no formula, for `models.traced`, which starts this as a child process.

It reads a request from one file and writes the answer to another. Blocks of one kind are alike, so each list
of blocks is cut down to its first few of each kind before it is traced.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.job import Job
from ckptlaunch.runtime.adapters import lora_config
from ckptlaunch.runtime.blocks import find_blocks, find_stacks
from ckptlaunch.weightless.cuda_paths import cuda_paths
from ckptlaunch.weightless.fake import WeightlessMode, config_from, make_fake, meta_model
from ckptlaunch.weightless.meter import Meter

LENGTHS = (128, 256, 384)  # three points fix a + b × length + c × length²
BATCH = 256  # large, so that no peak moves from weights to activations between the lengths
_WIDTHS = {2: torch.bfloat16, 4: torch.float32}


def _build(request: dict[str, Any], dtype: torch.dtype = torch.bfloat16, attention: str = "sdpa") -> Any:
    remote = request["remote"]
    if remote and request["config"].get("auto_map"):
        config = transformers.AutoConfig.from_pretrained(
            remote["location"], revision=remote["revision"], trust_remote_code=True
        )
    else:
        config = config_from(request["config"])
    for part in (config, config.get_text_config()):
        part.use_cache = False
    return meta_model(config, dtype, attention, trust_remote_code=bool(remote))


def _linears(module: nn.Module, skipped: set[nn.Module]) -> Iterator[tuple[str, int, int, bool]]:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and layer not in skipped:
            outputs, inputs = layer.weight.shape[:: 1 if isinstance(layer, nn.Linear) else -1]
            yield name, inputs, outputs, layer.bias is not None


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _kind(block: nn.Module) -> str:
    return f"{type(block).__name__}-{_size(block)}"


def structure(model: Any) -> dict[str, Any]:
    """The weights: each kind of block, the embeddings and head, and everything else."""
    blocks, embedding, head = find_blocks(model), model.get_input_embeddings(), model.get_output_embeddings()
    if not blocks or not isinstance(embedding, nn.Embedding):
        raise ValueError("it has no list of blocks over a token embedding")
    vocab, hidden = embedding.weight.shape
    own_head = (
        head is not None
        and head.weight is not embedding.weight
        and head.weight.shape == embedding.weight.shape
    )
    inside = {module for block in blocks for module in block.modules()}
    return {
        "model_type": model.config.model_type,
        "vocab": vocab,
        "hidden": hidden,
        "tied": not own_head,
        "order": [_kind(block) for block in blocks],
        "kinds": {
            _kind(block): {"linears": list(_linears(block, set())), "size": _size(block)} for block in blocks
        },
        "rest": {
            "linears": list(_linears(model, inside | {head})),
            "size": _size(model) - sum(map(_size, blocks)) - vocab * hidden * (1 + own_head),
        },
    }


def _shorten(model: nn.Module) -> None:
    blocks = set(find_blocks(model))
    for stack in find_stacks(model):
        kinds = [_kind(block) for block in stack]
        if stack[0] in blocks:
            del stack[max(kinds.index(kind) for kind in kinds) + 2 :]


def _one_pass(
    model: Any, kinds: dict[nn.Module, str], length: int, setting: dict[str, Any], mode: WeightlessMode
) -> dict[str, list[int]]:
    """For each kind of block and for the head: forward peak, kept, backward peak, input bytes and flops."""
    meter, flops = Meter(), FlopCounterMode(display=False)
    rows: dict[Any, list[int]] = {}
    entered: dict[nn.Module, tuple[int, int]] = {}
    shared: dict[int, int] = {}  # masks, position biases and an encoder's output, as if one for each sequence
    in_backward: list[tuple[nn.Module | str, int]] = []

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        x = args[0] if args else kwargs["hidden_states"]
        entered[block] = meter.live - x.nbytes, flops.get_total_flops()
        rows[block] = [0, 0, 0, x.nbytes, 0]
        for other in tree_leaves((args, kwargs)):
            if isinstance(other, torch.Tensor) and other is not x and other.ndim > 1:
                storage = other.untyped_storage()
                shared[storage._cdata] = max(storage.nbytes(), other.nbytes * BATCH * (len(other) == 1))
        meter.reset_peak()

    def leave(block: nn.Module, args: Any, output: Any) -> None:
        x, (start, counted) = output[0] if isinstance(output, tuple | list) else output, entered[block]
        rows[block][:2] = meter.peak - start, max(meter.live - start - x.nbytes, 0)
        rows[block][4] = flops.get_total_flops() - counted
        entered[model] = meter.live - x.nbytes, flops.get_total_flops()
        meter.reset_peak()
        if x.requires_grad:
            x.register_hook(lambda grad: backward_of(block, grad.nbytes))

    def backward_of(unit: nn.Module | str, incoming: int) -> None:
        if in_backward:
            finished, start = in_backward.pop()
            rows[finished][2] = meter.peak - start
        if unit in rows:
            in_backward.append((unit, meter.live - rows[unit][1] - incoming))
        meter.reset_peak()

    hooks = [block.register_forward_pre_hook(enter, with_kwargs=True) for block in kinds]
    hooks += [block.register_forward_hook(leave) for block in kinds]
    with mode, flops, meter.running():
        meter.track([*model.parameters(), *model.buffers()])
        ids = torch.zeros(BATCH, length, dtype=torch.long)
        mask = torch.ones_like(ids) if setting["padded"] else None
        classifies = "Classification" in type(getattr(model, "get_base_model", lambda: model)()).__name__
        # Cached weight copies would count as held; those that backward needs are saved anyway.
        with torch.autocast("cpu", torch.bfloat16, enabled=setting["autocast"], cache_enabled=False):
            outputs = model(
                input_ids=ids, attention_mask=mask, **({} if classifies else {"labels": ids.clone()})
            )
            loss = outputs.logits.sum() if classifies else outputs.loss
        del outputs
        start, counted = entered[model]
        rows["head"] = [meter.peak - start, meter.live - start, 0, 0, flops.get_total_flops() - counted]
        backward_of("head", 0)
        loss.backward()
        backward_of("nothing", 0)
        model.zero_grad()
    for hook in hooks:
        hook.remove()
    # The last block of a kind is the one whose input needs a gradient, as most do.
    return {kinds.get(unit, "head"): row for unit, row in rows.items()} | {"shared": [sum(shared.values())]}


def activations(request: dict[str, Any], setting: dict[str, Any]) -> dict[str, list[list[int]]]:
    model, mode = _build(request, _WIDTHS[setting["weights"]], setting["attention"]).train(), WeightlessMode()
    _shorten(model)
    kinds = {block: _kind(block) for block in find_blocks(model)}
    model.enable_input_require_grads()
    if setting["adapters"]:
        from peft import get_peft_model

        job = Job(lora_alpha=32, lora_modules_to_save=(), **setting["adapters"])
        model = get_peft_model(
            model, lora_config(job, model), autocast_adapter_dtype=setting["adapter_width"] == 4
        )
    make_fake(model, mode)
    with cuda_paths(padded=setting["padded"]):
        passes = [_one_pass(model, kinds, length, setting, mode) for length in LENGTHS]
    return {kind: [rows[kind] for rows in passes] for kind in passes[0]}


def main(request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    try:
        answer = {
            "structure": structure(_build(request)),
            "sizes": {"lengths": LENGTHS, "batch": BATCH},
            "activations": [activations(request, setting) for setting in request["settings"]],
        }
    except MissingNameError as error:
        answer = {"missing_name": str(error)}
    except Exception as error:  # any model's code can fail in any way on fake tensors
        answer = {"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
