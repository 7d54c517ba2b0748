"""A job's images: whether they can be in its samples, and what the plan takes them to be."""

from collections.abc import Iterator

from ckptlaunch.common.errors import InputError
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.vision import Vision
from ckptlaunch.spec import Training


def _pixels(training: Training, vision: Vision) -> int:
    return training.image_pixels or vision.largest_pixels(training.images, training.seq_len)


def image_tokens(training: Training, shape: ModelShape) -> int:
    """What a sample's images add to its text, at the size that the plan takes them to have."""
    if shape.vision is None or not training.images:
        return 0
    return training.images * shape.vision.tokens(_pixels(training, shape.vision))


def fewest_tokens(training: Training, shape: ModelShape) -> int:
    """The shortest sample that holds the job's images. Where their size is open, they shrink to fit."""
    if shape.vision is None:
        return 0
    return training.images * shape.vision.tokens(training.image_pixels or 1)


def refuse_impossible_images(training: Training, shape: ModelShape) -> None:
    if training.images and not shape.has_vision_tower:
        raise InputError(
            f"images is {training.images}, but {shape.name} has no vision tower. Leave out --images."
        )
    needed = fewest_tokens(training, shape)
    if needed > training.seq_len:
        smaller = "fewer or smaller images" if training.image_pixels else "fewer images"
        raise InputError(
            f"The images of a sample take {needed:,} tokens, which count within seq_len ({training.seq_len:,}). "
            f"Raise --seq-len, or give {smaller}."
        )


def image_notes(training: Training, shape: ModelShape) -> Iterator[str]:
    vision = shape.vision
    if not training.images or vision is None:
        return
    pixels = _pixels(training, vision)
    if training.image_pixels:
        size = f"{pixels:,} pixels"
    elif pixels == vision.processor_pixels or (not vision.cuts_tiles and vision.tile_patches):
        size = f"{pixels:,} pixels, the most that the processor passes on"
    else:
        size = f"{pixels:,} pixels, the most that seq_len holds"
    tower = "trained" if training.train_vision else "frozen"
    yield f"Each image is taken to have {size}: {vision.tokens(pixels):,} tokens. The vision tower is {tower}."
