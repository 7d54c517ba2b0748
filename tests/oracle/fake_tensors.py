"""Put a model on torch's fake tensors, which have shapes and no data."""

from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ckptlaunch.common import patching


class WeightlessMode(FakeTensorMode):
    """Answers `.item()` with a harmless constant, and makes the foreach optimizers accept fake tensors."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        foreach_types = patching.look_up("torch.optim.optimizer:_foreach_supported_types")
        if FakeTensor not in foreach_types:
            foreach_types.append(FakeTensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and getattr(args[0], "constant", None) is None:
            dtype = args[0].dtype
            if dtype == torch.bool:
                return False
            return 1.0 if dtype.is_floating_point else 1
        return super().__torch_dispatch__(func, types, args, kwargs or {})


def make_fake(model: nn.Module, mode: FakeTensorMode) -> nn.Module:
    """Swaps each parameter and buffer for a fake CPU one, in place. Tied ones stay tied."""
    fakes: dict[torch.Tensor, Any] = {}  # tensors hash by identity
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is None:
                    continue
                if tensor not in fakes:
                    fakes[tensor] = _fake_like(tensor, mode)
                tensors[name] = fakes[tensor]
    return model


def _fake_like(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    with mode:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
