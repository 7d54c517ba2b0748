"""Moves the inputs of checkpointed blocks to the host and back, under the compute of their neighbours.

`scheduler` decides when, `stash` decides what, `region` says which bytes, `pool` holds the host buffers
and `link` is the only module that touches streams and events.
"""
