"""The trials of `gpu_trials`. Each has a process of its own, since a CUDA error or a bad kernel can end it."""

import sys
from typing import Any

import torch
from torch import nn

from ckptlaunch.common.units import MIB
from ckptlaunch.runtime.observe import kernels_in_use, replaceable_norms

_MORE_THAN_A_PAGE = 32 * MIB  # an expandable segment grows by 20 MiB


def allocate() -> None:
    """Makes a segment, grows it and gives it back, each of which is another call to the driver."""
    blocks = [torch.zeros(_MORE_THAN_A_PAGE, dtype=torch.uint8, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    blocks.clear()
    torch.cuda.empty_cache()


def kernels(*model_types: str) -> None:
    """Has transformers fetch into its cache what it would for these kinds of model, the trained one first."""
    models = [_model_without_weights(model_type) for model_type in model_types]
    for model in models:
        model.eval().set_use_kernels(True)
        model.train()
        _run_a_norm(model)
    if kernels_in_use(models[0]) == "none":
        raise LookupError("the hub has no build of them for this model, card and torch")


def _model_without_weights(model_type: str) -> Any:
    from transformers import AutoConfig, AutoModel, LlamaConfig

    with torch.device("meta"):
        try:
            model = AutoModel.from_config(AutoConfig.for_model(model_type))
        except Exception:  # its code is the checkpoint's own, or its config has no usable defaults
            model = AutoModel.from_config(LlamaConfig(num_hidden_layers=1))
    # transformers chooses kernels for the device of the first weight.
    model.register_parameter("first", nn.Parameter(torch.zeros(1, device="cuda")))
    return model


def _run_a_norm(model: nn.Module) -> None:
    """RMSNorm's kernel is Triton's, which needs a C compiler and a card that it supports only when it first runs."""
    for norm in replaceable_norms(model)[:1]:
        norm.weight = nn.Parameter(torch.ones(norm.weight.shape, device="cuda"))
        norm(torch.ones(1, 2, *norm.weight.shape, device="cuda", requires_grad=True)).sum().backward()
        torch.cuda.synchronize()


def main(name: str, *arguments: str) -> int:
    """A trial that fails prints why as its last line."""
    trial: Any = {"allocate": allocate, "kernels": kernels}[name]
    try:
        trial(*arguments)
    except Exception as error:
        first_line, _, _ = str(error).strip().partition("\n")
        print(first_line or type(error).__name__)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
