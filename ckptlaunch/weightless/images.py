"""Make up the images that a vision tower takes. Each family's processor lays them out in one of a few ways."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ckptlaunch.spec.widths import SINGLE
from ckptlaunch.weightless.hollow import hollow

_COLOURS = 3
_GEMMA_4_TOKENS = 280  # its processor's default for an image
_SIDE_IN_TOKENS = 8  # a whole number of Qwen2.5-VL's windows

# Towers of one size whose processor shrinks an image. Any other is taken to cut it into tiles, which needs more.
_SHRINK_IMAGES = frozenset(("gemma3", "llava", "paligemma", "vipllava"))


class Images(NamedTuple):
    """`inputs(n)` gives the arguments of `get_image_features` for n times the shortest trace."""

    inputs: Callable[[int], dict[str, torch.Tensor]]
    batch: int
    length: int  # patches in each sequence of the shortest trace
    pools_batch: bool
    vision: dict[str, Any]  # the fields of `Vision` that the config gives


def images_for(model: Any) -> Images | None:
    """None where the model takes no images, or takes them in a way that is not known."""
    config = getattr(model.config, "vision_config", None)
    patch = getattr(config, "patch_size", None)
    if not hasattr(model, "get_image_features") or not isinstance(patch, int):
        return None
    arguments = inspect.signature(model.get_image_features).parameters
    if "image_grid_thw" in arguments:
        return _flat_grid(config, patch)
    if "image_position_ids" in arguments and hasattr(config, "pooling_kernel_size"):
        return _placed_patches(model.config, patch)
    if getattr(config, "model_type", None) == "pixtral":
        return _joined_pictures(model.config, patch)
    required = [name for name, each in arguments.items() if each.default is each.empty and name != "kwargs"]
    if required == ["pixel_values"] and isinstance(getattr(config, "image_size", None), int):
        return _tiles(model.config, patch)
    return None


def _pixels(*shape: int) -> torch.Tensor:
    return hollow(shape, torch.float32)


def _flat_grid(config: Any, patch: int) -> Images:
    """Qwen's: the patches of all the images in one list, with the grid of each."""
    side = _SIDE_IN_TOKENS * getattr(config, "spatial_merge_size", 2)
    values = _COLOURS * getattr(config, "temporal_patch_size", 1) * patch**2

    def inputs(n: int) -> dict[str, torch.Tensor]:
        return {
            "pixel_values": _pixels(2 * side * side * n, values),
            "image_grid_thw": torch.tensor([[1, side, side * n]] * 2),
        }

    vision = {"patch_pixels": patch**2, "pixel_bytes": values // patch**2 * SINGLE}
    return Images(inputs, batch=2, length=side * side, pools_batch=False, vision=vision)


def _placed_patches(whole: Any, patch: int) -> Images:
    """Gemma 4's: a row of patches for each image, with the place of each. The processor fills every row."""
    pooled = whole.vision_config.pooling_kernel_size
    side = 2 * pooled

    def inputs(n: int) -> dict[str, torch.Tensor]:
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side * n))
        return {
            "pixel_values": _pixels(2, len(places), _COLOURS * patch**2),
            "image_position_ids": places.expand(2, -1, -1),
        }

    tokens = getattr(whole, "vision_soft_tokens_per_image", _GEMMA_4_TOKENS)
    vision = {
        "patch_pixels": patch**2,
        "processor_pixels": tokens * (pooled * patch) ** 2,
        "needs_mask": bool(getattr(whole.get_text_config(), "use_bidirectional_attention", None)),
    }
    return Images(inputs, batch=2, length=side * side, pools_batch=False, vision=vision)


def _joined_pictures(whole: Any, patch: int) -> Images:
    """Pixtral's: whole pictures of any size, whose patches it joins into one sequence under one mask."""
    side = _SIDE_IN_TOKENS * getattr(whole, "spatial_merge_size", 1)

    def inputs(n: int) -> dict[str, torch.Tensor]:
        size = side * patch, side * patch * n
        return {"pixel_values": _pixels(1, _COLOURS, *size), "image_sizes": torch.tensor([size])}

    vision = {"patch_pixels": patch**2, "processor_pixels": whole.vision_config.image_size**2}
    return Images(inputs, batch=1, length=side * side, pools_batch=True, vision=vision)


def _tiles(whole: Any, patch: int) -> Images:
    """Pictures of one size, so it is their number that the trace varies."""
    size = whole.vision_config.image_size
    patches = (size // patch) ** 2
    vision = {
        "patch_pixels": patch**2,
        "tile_patches": patches,
        "cuts_tiles": whole.model_type not in _SHRINK_IMAGES,
        "needs_mask": whole.model_type in ("gemma3", "paligemma"),
    }
    return Images(
        lambda n: {"pixel_values": _pixels(2 * n, _COLOURS, size, size)},
        batch=1,
        length=2 * patches,
        pools_batch=True,
        vision=vision,
    )
