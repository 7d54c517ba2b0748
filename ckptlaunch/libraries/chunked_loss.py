"""How the chunked loss cuts a pass's tokens. The ranks and the estimate both follow it."""

import math

# Each chunk reads and writes the head's whole gradient, so smaller chunks are slow.
_CHUNK_TOKENS = 1024
_FEWEST_CHUNKS = 4
# That gradient is summed in the weight's own dtype, and is rounded once for each chunk.
_MOST_CHUNKS = 128


def loss_chunks(tokens: int) -> int:
    """The number of chunks for the tokens that one rank has in one pass."""
    return min(max(math.ceil(tokens / _CHUNK_TOKENS), _FEWEST_CHUNKS), _MOST_CHUNKS)


def chunk_tokens(tokens: int) -> int:
    """The tokens of the largest chunk."""
    return math.ceil(tokens / loss_chunks(tokens))
