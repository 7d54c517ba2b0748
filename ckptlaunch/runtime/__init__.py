"""What runs inside each rank. Unlike the planning packages, this one imports torch."""

from ckptlaunch.runtime.checkpointing import checkpoint_blocks

__all__ = ["checkpoint_blocks"]
