"""From a Spec and the shapes of its models to memory by phase, and to the time of a step.

Start at `memory.py` or `speed.py`. Some words have a fixed meaning throughout:

- A *width* is the size of one element in bytes. Any other figure of memory is in bytes, unless it says elements.
- A *pass* is the forward and backward of one micro-batch. An optimizer *step* has one or more.
- A *unit* is the embeddings, one block, or the head with the loss. A list of units is in that order.
- A *profile* is what one unit's own tensors take, and a *footprint* is what a strategy holds around them.

Everything is pure, except that a traced architecture's shape may run its trace. The search asks thousands of
times, so inputs are small hashable records, and what is computed from them is cached.
"""
