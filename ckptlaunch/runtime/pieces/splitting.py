"""Cut a tensor into a set number of pieces."""

import torch


def split_evenly(tensor: torch.Tensor, pieces: int, dim: int) -> tuple[torch.Tensor, ...]:
    """Gives exactly that many pieces, even if some are empty: sharded ranks must all call a layer equally often.

    `tensor_split` would do the same, but each of its pieces makes a gradient of the whole tensor's size.
    """
    size, larger = divmod(tensor.shape[dim], pieces)
    sizes = [size + 1] * larger + [size] * (pieces - larger)
    return torch.split(tensor, sizes, dim)
