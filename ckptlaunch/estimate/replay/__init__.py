"""The forward and backward pass of one unit, replayed on sizes alone.

Which tensors are alive at a peak depends on the order of operations and on Python's scoping, so the
formula is written the way the model code is: each line makes one named tensor. A replay takes about a
millisecond and imports nothing. `weightless` runs the real code, and the tests hold the two together.
"""
