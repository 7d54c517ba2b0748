"""How a vision tower turns images into patches and tokens."""

from typing import NamedTuple

TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vision_encoder")  # of the module that is the tower


def is_in_tower(path: str) -> bool:
    """Whether a module or weight of this path belongs to a vision tower."""
    return any(name in TOWER_NAMES for name in path.split("."))


class TowerInput(NamedTuple):
    """What the tower gets for one image."""

    sequences: int  # the image's tiles, or 1
    patches: int  # in each


class Vision(NamedTuple):
    patch_pixels: int
    patches_per_token: int
    pixel_bytes: int = 12  # three fp32 colours, which Qwen's processor repeats for two frames
    tile_patches: int = 0  # of a tower that takes one size only; 0 for one that takes any
    cuts_tiles: bool = False  # a larger image is cut into tiles beside a shrunk copy, and not just shrunk
    needs_mask: bool = False  # an image's tokens see each other both ways, for which attention needs a mask
    processor_pixels: int | None = None  # the largest image that the processor passes on, if that is known

    def tower_input(self, pixels: int) -> TowerInput:
        patches = -(-pixels // self.patch_pixels)
        if not self.tile_patches:
            whole_tokens = -(-patches // self.patches_per_token)
            return TowerInput(1, whole_tokens * self.patches_per_token)
        tiles = -(-patches // self.tile_patches)
        if self.cuts_tiles and tiles > 1:
            return TowerInput(tiles + 1, self.tile_patches)
        return TowerInput(1, self.tile_patches)

    def tokens(self, pixels: int) -> int:
        """The tokens that an image of this size takes in its sample."""
        sequences, patches = self.tower_input(pixels)
        return sequences * patches // self.patches_per_token

    def input_bytes(self, pixels: int) -> int:
        """What an image of this size takes in a batch."""
        sequences, patches = self.tower_input(pixels)
        return sequences * patches * self.patch_pixels * self.pixel_bytes

    def largest_pixels(self, images: int, seq_len: int) -> int:
        """The size to plan for where none is given: the processor's largest, as far as a sample has room for it."""
        patches = max(seq_len // max(images, 1), 1) * self.patches_per_token
        if self.cuts_tiles:
            tiles = max(patches // self.tile_patches - 1, 1)  # one is the shrunk copy
            patches = tiles * self.tile_patches
        elif self.tile_patches:
            patches = self.tile_patches
        room = patches * self.patch_pixels
        return min(room, self.processor_pixels or room)
