"""CUDA's autocast, carried out by the CPU's.

The two settings change places. So asking for "cuda" casts, and asking for "cpu" does nothing, as on a card.
"""

import torch

_OTHER = {"cuda": "cpu", "cpu": "cuda"}


def _exchanged(function, arguments_after_device):
    def call(*args):
        names_device = len(args) > arguments_after_device
        device, *rest = args if names_device else ("cuda", *args)
        return function(_OTHER.get(device, device), *rest)

    return call


def install():
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.is_autocast_enabled = _exchanged(torch.is_autocast_enabled, 0)
    torch.get_autocast_dtype = _exchanged(torch.get_autocast_dtype, 0)
    torch.set_autocast_enabled = _exchanged(torch.set_autocast_enabled, 1)
    torch.set_autocast_dtype = _exchanged(torch.set_autocast_dtype, 1)
    torch.get_autocast_gpu_dtype = torch.get_autocast_dtype
