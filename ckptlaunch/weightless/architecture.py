"""Trace an architecture that has no formula, for `models.traced_shape`, which starts this as a child process.

It reads a request from one file and writes the answer to another; `models.trace_protocol` has their form.
Blocks of one kind are alike, so each list of blocks is cut down to its first few of each kind before it is traced.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.models.trace_protocol import (
    BATCH,
    LENGTHS,
    Structure,
    TraceAnswer,
    TracedAdapters,
    TracedLinear,
    TracedPass,
    TracedWeights,
    TraceRequest,
    TraceSetting,
    UnitFigures,
)
from ckptlaunch.runtime.adapters import lora_config
from ckptlaunch.runtime.blocks import find_blocks, find_stacks
from ckptlaunch.spec.widths import HALF, SINGLE
from ckptlaunch.weightless.cuda_paths import cuda_paths
from ckptlaunch.weightless.fake import WeightlessMode, config_from, make_fake, meta_model
from ckptlaunch.weightless.meter import Meter

_DTYPES = {HALF: torch.bfloat16, SINGLE: torch.float32}
_ANY_DROPOUT = 0.1  # its rate changes no size


def _build(request: TraceRequest, dtype: torch.dtype = torch.bfloat16, attention: str = "sdpa") -> Any:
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


def _linears(module: nn.Module, skipped: set[nn.Module]) -> Iterator[TracedLinear]:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and layer not in skipped:
            outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
            yield TracedLinear(name=name, inputs=inputs, outputs=outputs, bias=layer.bias is not None)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _kind(block: nn.Module) -> str:
    return f"{type(block).__name__}-{_size(block)}"


def structure(model: Any) -> Structure:
    """Lists the weights: each kind of block, the embeddings and head, and everything else."""
    blocks = find_blocks(model)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not blocks or not isinstance(embedding, nn.Embedding):
        raise ValueError("it has no list of blocks over a token embedding")
    vocab, hidden = embedding.weight.shape
    has_own_head = (
        head is not None
        and head.weight is not embedding.weight
        and head.weight.shape == embedding.weight.shape
    )
    vocabulary_weights = 2 * vocab * hidden if has_own_head else vocab * hidden
    inside_blocks = {module for block in blocks for module in block.modules()}
    return Structure(
        model_type=model.config.model_type,
        vocab=vocab,
        hidden=hidden,
        tied=not has_own_head,
        order=[_kind(block) for block in blocks],
        kinds={
            _kind(block): TracedWeights(linears=list(_linears(block, set())), parameters=_size(block))
            for block in blocks
        },
        rest=TracedWeights(
            linears=list(_linears(model, inside_blocks | {head})),
            parameters=_size(model) - sum(map(_size, blocks)) - vocabulary_weights,
        ),
    )


def _shorten(model: nn.Module) -> None:
    """Cuts each list of blocks off one block after the first of its last kind."""
    blocks = set(find_blocks(model))
    for stack in find_stacks(model):
        kinds = [_kind(block) for block in stack]
        if stack[0] in blocks:
            del stack[max(kinds.index(kind) for kind in kinds) + 2 :]


class _Start(NamedTuple):
    """The counters as a unit's forward begins. `live` leaves out the unit's input, which counts as its own."""

    live: int
    flops: int


class _PassObserver:
    """Hooks that split one pass into the figures of each block, and of the head that follows the last."""

    def __init__(self, meter: Meter, flops: FlopCounterMode) -> None:
        self.meter = meter
        self.flops = flops
        self.blocks: dict[nn.Module, UnitFigures] = {}
        self.head = _no_figures()
        self.shared: dict[int, int] = {}  # the bytes of each other tensor that blocks take, by its storage
        self._starts: dict[nn.Module, _Start] = {}
        self._head_start = _Start(live=0, flops=0)
        self._in_backward: UnitFigures | None = None
        self._live_beside_backward = 0

    def enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        x = args[0] if args else kwargs["hidden_states"]
        self._starts[block] = self._start_with(x)
        self.blocks[block] = _no_figures()
        self.blocks[block]["input"] = x.nbytes
        for other in tree_leaves((args, kwargs)):
            if isinstance(other, torch.Tensor) and other is not x and other.ndim > 1:
                storage = other.untyped_storage()
                for_each_sequence = other.nbytes * BATCH if len(other) == 1 else 0
                self.shared[storage._cdata] = max(storage.nbytes(), for_each_sequence)
        self.meter.reset_peak()

    def leave(self, block: nn.Module, args: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) else output
        figures = self.blocks[block]
        self._end_forward(figures, self._starts[block], output_bytes=x.nbytes)
        self._head_start = self._start_with(x)  # unless another block follows
        self.meter.reset_peak()
        if x.requires_grad:
            x.register_hook(lambda grad: self._start_backward(self.blocks[block], grad.nbytes))

    def run_backward(self, loss: torch.Tensor) -> None:
        self._end_forward(self.head, self._head_start, output_bytes=0)
        self._start_backward(self.head, gradient_bytes=0)
        loss.backward()
        self._end_backward()

    def _start_with(self, x: torch.Tensor) -> _Start:
        return _Start(live=self.meter.live - x.nbytes, flops=self.flops.get_total_flops())

    def _end_forward(self, figures: UnitFigures, start: _Start, *, output_bytes: int) -> None:
        figures["forward_peak"] = self.meter.peak - start.live
        figures["kept"] = max(self.meter.live - start.live - output_bytes, 0)
        figures["flops"] = self.flops.get_total_flops() - start.flops

    def _start_backward(self, figures: UnitFigures, gradient_bytes: int) -> None:
        self._end_backward()
        self._in_backward = figures
        self._live_beside_backward = self.meter.live - figures["kept"] - gradient_bytes
        self.meter.reset_peak()

    def _end_backward(self) -> None:
        if self._in_backward is not None:
            self._in_backward["backward_peak"] = self.meter.peak - self._live_beside_backward


def _no_figures() -> UnitFigures:
    return UnitFigures(forward_peak=0, kept=0, backward_peak=0, input=0, flops=0)


def _one_pass(
    model: Any, kinds: dict[nn.Module, str], length: int, setting: TraceSetting, mode: WeightlessMode
) -> TracedPass:
    meter = Meter()
    flops = FlopCounterMode(display=False)
    observer = _PassObserver(meter, flops)
    hooks = [block.register_forward_pre_hook(observer.enter, with_kwargs=True) for block in kinds]
    hooks += [block.register_forward_hook(observer.leave) for block in kinds]
    with mode, flops, meter.running():
        meter.track([*model.parameters(), *model.buffers()])
        ids = torch.zeros(BATCH, length, dtype=torch.long)
        mask = torch.ones_like(ids) if setting["padded"] else None
        observer.run_backward(_loss(model, ids, mask, autocast=setting["autocast"]))
        model.zero_grad()
    for hook in hooks:
        hook.remove()
    # Of the blocks of one kind the last is kept: its input needs a gradient, as most do.
    blocks = {kinds[block]: figures for block, figures in observer.blocks.items()}
    return TracedPass(blocks=blocks, head=observer.head, shared=sum(observer.shared.values()))


def _loss(model: Any, ids: torch.Tensor, mask: torch.Tensor | None, *, autocast: bool) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Cached weight copies would count as held; those that backward needs are saved anyway.
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast, cache_enabled=False):
        if "Classification" in type(base).__name__:
            return model(input_ids=ids, attention_mask=mask).logits.sum()
        return model(input_ids=ids, attention_mask=mask, labels=ids.clone()).loss


def _with_adapters(model: Any, adapters: TracedAdapters) -> Any:
    from peft import get_peft_model

    config = lora_config(
        model,
        rank=adapters["rank"],
        alpha=32,
        dropout=_ANY_DROPOUT if adapters["dropout"] else 0,
        targets=tuple(adapters["targets"]),
        modules_to_save=(),
    )
    return get_peft_model(model, config, autocast_adapter_dtype=adapters["width"] == SINGLE)


def passes(request: TraceRequest, setting: TraceSetting) -> list[TracedPass]:
    """Traces one pass at each length."""
    model = _build(request, _DTYPES[setting["weight_width"]], setting["attention"]).train()
    _shorten(model)
    kinds = {block: _kind(block) for block in find_blocks(model)}
    model.enable_input_require_grads()
    if setting["adapters"]:
        model = _with_adapters(model, setting["adapters"])
    mode = WeightlessMode()
    make_fake(model, mode)
    with cuda_paths(padded=setting["padded"]):
        return [_one_pass(model, kinds, length, setting, mode) for length in LENGTHS]


def main(request_file: str, answer_file: str) -> None:
    request: TraceRequest = json.loads(Path(request_file).read_text())
    try:
        answer = TraceAnswer(
            structure=structure(_build(request)),
            passes=[passes(request, setting) for setting in request["settings"]],
        )
    except MissingNameError as error:
        answer = TraceAnswer(missing_name=str(error))
    except Exception as error:  # any model's code can fail in any way on fake tensors
        first_line = str(error).strip().partition("\n")[0]
        answer = TraceAnswer(error=f"{type(error).__name__}: {first_line[:200]}")
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
