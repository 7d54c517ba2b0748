"""Under FSDP2, resume from either format of checkpoint, and save whole weights that no host could hold."""

import mmap
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ckptlaunch.common import patching
from ckptlaunch.runtime.host_copies import Weights, room_for, views_of
from ckptlaunch.runtime.rank import Rank

_SHARDS = "pytorch_model_fsdp_0"  # the folder in a checkpoint


def install(rank: Rank, run_folder: Path) -> None:
    @patching.around("transformers:Trainer._load_(from_checkpoint|optimizer_and_scheduler)")
    def load(original: Any, trainer: Any, checkpoint: str | None, *args: Any, **kwargs: Any) -> Any:
        return _load_in_its_format(
            checkpoint, trainer, lambda: original(trainer, checkpoint, *args, **kwargs)
        )

    @patching.around("transformers:Trainer._load_best_model")
    def load_best(original: Any, trainer: Any) -> Any:
        return _load_in_its_format(trainer.state.best_model_checkpoint, trainer, lambda: original(trainer))

    if rank.spec.layout.checkpoint_format != "sharded":
        return
    adapters_only = False

    @patching.around("transformers:Trainer.save_model")
    def save_model(original: Any, trainer: Any, output_dir: Any = None, _internal_call: bool = False) -> Any:
        """With a sharded format the Trainer writes no weights, and says nothing."""
        nonlocal adapters_only
        has_shards_to_follow = _internal_call and not trainer.args.save_only_model
        adapters_only = hasattr(trainer.model, "peft_config") and hasattr(trainer.model, "get_base_model")
        try:
            with _format(trainer.accelerator, sharded=has_shards_to_follow):
                return original(trainer, output_dir, _internal_call)
        finally:
            adapters_only = False

    @patching.around("accelerate:Accelerator.get_state_dict")
    def gather(original: Any, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not accelerator.is_fsdp2:
            return original(accelerator, model, *args, **kwargs)
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        shards = get_model_state_dict(model)
        if adapters_only:
            left_out = _frozen_inner_weights(model)
            shards = {name: shard for name, shard in shards.items() if name not in left_out}
        folder = Path(rank.trainer.args.output_dir) if rank.trainer else run_folder
        return _gather_on_disk(shards, accelerator.device, folder)


def _load_in_its_format(checkpoint: str | None, trainer: Any, load: Callable[[], Any]) -> Any:
    """A new plan for the same run may have the other format."""
    if checkpoint is None or not trainer.accelerator.is_fsdp2:
        return load()
    with _format(trainer.accelerator, sharded=Path(checkpoint, _SHARDS).is_dir()):
        return load()


@contextmanager
def _format(accelerator: Any, *, sharded: bool) -> Iterator[None]:
    plugin = accelerator.state.fsdp_plugin
    before = (plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config)
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type("SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT")
    try:
        yield
    finally:
        plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config = before


def _frozen_inner_weights(model: Any) -> set[str]:
    """Those that PEFT never saves. It may save biases, embeddings, the head, and any adapter's weights."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    kept = {id(weight) for module in ends if module is not None for weight in module.parameters()}
    return {
        name
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or weight.ndim < 2 or id(weight) in kept)
        if set(name.split(".")).isdisjoint(model.peft_config)
    }


def _gather_on_disk(shards: Mapping[str, Any], device: torch.device, folder: Path) -> Weights:
    """Gathers one weight at a time into a file, which rank 0 maps. The others get nothing. Every rank must call it.

    The file has no name, so it goes when the last of its tensors does.
    """
    tensors = {name: value for name, value in shards.items() if isinstance(value, torch.Tensor)}
    wholes = (_whole(tensor, device) for tensor in tensors.values())
    if dist.get_rank() != 0:
        for _ in wholes:
            pass
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        for whole in wholes:  # written rather than mapped, so that a full disk is an error and not a signal
            file.write(whole.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.write(bytes(room_for(whole) - whole.nbytes))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    shapes = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()
    }
    return dict(shards) | views_of(memory, shapes)


def _whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.detach()
    return cast(DTensor, tensor.to(device)).full_tensor() if isinstance(tensor, DTensor) else tensor
