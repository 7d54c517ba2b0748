"""Measure code on real CPU tensors, where a dispatch mode cannot see inside it."""

from itertools import accumulate

import torch
from torch.utils._pytree import tree_leaves


def peak_of(run):
    """The most that the CPU's allocator holds during a call, above what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def saved_by(module, run):
    """The bytes that a module saves for backward during a call of its model, but for its weights and tables."""
    shared = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def start(module, args, kwargs):
        tables = [each for each in tree_leaves(kwargs) if isinstance(each, torch.Tensor)]
        shared.update(table.untyped_storage().data_ptr() for table in tables)
        hooks.__enter__()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with (
        module.register_forward_pre_hook(start, with_kwargs=True),
        module.register_forward_hook(lambda *_: hooks.__exit__()),
    ):
        run()
    return sum(size for address, size in saved.items() if address not in shared)
