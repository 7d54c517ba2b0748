"""How the ranks divide the work between them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The ranks as a grid of `replicate` × `shard` × `context`, like accelerate's `ParallelismConfig`."""

    replicate: int  # whole copies of the training state
    shard: int  # ranks that divide one copy between them, each with samples of its own
    context: int = 1  # ranks that share each sequence, and divide the copy further

    @classmethod
    def over(cls, ranks: int, *, replicate: int = 1, context: int = 1) -> "Mesh":
        """The mesh that shards over all the ranks that are left."""
        return cls(replicate=replicate, shard=ranks // (replicate * context), context=context)

    @property
    def ranks(self) -> int:
        return self.data_parallel * self.context

    @property
    def data_parallel(self) -> int:
        """How many different micro-batches run at once. It is this, and not `ranks`, that makes the batch."""
        return self.replicate * self.shard

    @property
    def ranks_per_copy(self) -> int:
        """Into how many parts whatever is sharded is cut."""
        return self.shard * self.context
