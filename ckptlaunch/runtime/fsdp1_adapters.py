"""Let FSDP1 load saved adapters, for a resume or for the best model at the end.

PEFT renames the saved tensors after the model's own, and FSDP1 misleads it in two ways: each name has the wrapper's in
it, and only rank 0 has a state dict. No name then matches, nothing raises, and training goes on from fresh adapters.
"""

from collections.abc import Iterator
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.ranks_together import from_first_rank

_WRAPPER = "_fsdp_wrapped_module."


def install(rank: Rank) -> None:
    @patching.around("peft:set_peft_model_state_dict")
    def load(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, patching.look_up("torch.distributed.fsdp:FullyShardedDataParallel")):
            return original(model, *args, **kwargs)
        names = from_first_rank(list(model.state_dict()), model.compute_device)
        with (
            patching.around("torch.distributed.fsdp:FullyShardedDataParallel.named_parameters")(_unwrapped),
            patching.replace(
                "torch.distributed.fsdp:FullyShardedDataParallel.state_dict",
                by=lambda _: dict.fromkeys(names),
            ),
        ):
            result = original(model, *args, **kwargs)
        if result.unexpected_keys:
            rank.stop(
                f"FSDP1 did not load the saved adapters: {result.unexpected_keys[0]} matches no weight. "
                "Start a new run from the saved adapter, with --fsdp-version 2.",
                BAD_INPUT,
            )
        return result


def _unwrapped(original: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in original(*args, **kwargs):
        yield name.replace(_WRAPPER, ""), parameter
