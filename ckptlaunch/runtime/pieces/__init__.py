"""Run a model's loss and its MLPs a few tokens at a time. The results are the same, and less is held at once."""

from ckptlaunch.runtime.pieces.chunked_head import ChunkedLoss, chunk_loss
from ckptlaunch.runtime.pieces.tiled_mlp import find_mlps, tile_mlps

__all__ = ["ChunkedLoss", "chunk_loss", "find_mlps", "tile_mlps"]
