"""Read the images in a batch, in any of the layouts that processors give them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

_COLOURS = 3


class ImageLoad(NamedTuple):
    """The images of one sample. Sizes are in patches where the batch has a grid of them, and otherwise in pixels."""

    total: int = 0
    largest: int = 0
    in_patches: bool = False

    def as_job_keys(self, patch_side: int) -> dict[str, int]:
        """Images of one size that are as much in all, and no smaller than the largest."""
        images = max(self.total // self.largest, 1)
        pixels = math.ceil(self.total / images) * (patch_side**2 if self.in_patches else 1)
        return {"images": images, "image_pixels": pixels}


def images_in(batch: Any, samples: int) -> ImageLoad | None:
    """An even share of a batch's images, or None if it has none."""
    values = batch.get("pixel_values") if isinstance(batch, Mapping) else None
    if not isinstance(values, torch.Tensor) or not values.numel():
        return None
    grid = batch.get("image_grid_thw")
    if grid is not None:
        sizes = grid.prod(dim=-1).tolist()
        return ImageLoad(math.ceil(sum(sizes) / samples), max(sizes), in_patches=True)
    is_pictures = values.ndim > 3  # and not one row of flattened patches for each image
    pixels = math.prod(values.shape[-2:]) // (1 if is_pictures else _COLOURS)
    return ImageLoad(math.ceil(values.numel() / _COLOURS / samples), pixels)


def heaviest(loads: Iterable[ImageLoad | None]) -> ImageLoad | None:
    found = [load for load in loads if load]
    if not found:
        return None
    return found[0]._replace(
        total=max(load.total for load in found), largest=max(load.largest for load in found)
    )
