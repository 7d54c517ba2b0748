"""NCCL, carried out by gloo. A group that has only NCCL refuses tensors on the host, as the real one does."""

import inspect
import os
from datetime import timedelta

import torch
from torch.distributed import distributed_c10d as c10d

from .places import HOST, is_card, resolve

_NCCL_TIMEOUT = timedelta(minutes=10)
_nccl_only = set()  # the names of groups
_card_of_group = {}


def check(op, args, places):
    if op.overloadpacket is torch.ops.c10d.barrier:  # C++ gives it a tensor only to choose a backend by
        return
    name = _group_name(args)
    if name in _nccl_only and HOST in places:
        raise RuntimeError(f"No backend type associated with device type cpu, in {op}")
    for card in filter(is_card, places):
        if name is not None and _card_of_group.setdefault(name, card) != card:
            raise RuntimeError(f"This rank has used both {_card_of_group[name]} and {card} in one group.")


def _group_name(args):
    for argument in args:
        if isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup":
            return c10d.ProcessGroup.unbox(argument).group_name
    return args[-1] if isinstance(args[-1], str) else None


def _over_gloo(make_group):
    def make(*args, **kwargs):
        call = inspect.signature(make_group).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        if asked == "fake":  # a rehearsal's
            return make_group(*args, **kwargs)
        if os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1") != "1":  # attention runs its CPU kernel here
            from ckptlaunch.runtime.ring.on_cpu import use_ring_attention_on_cpu

            use_ring_attention_on_cpu()
        call.arguments |= {"backend": c10d.Backend("gloo"), "device_id": None, "backend_options": None}
        group, store = make_group(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (asked, store)
            if "nccl" in asked and "gloo" not in asked:
                _nccl_only.add(group.group_name)
        return group, store

    return make


def _device_for_objects(group=None):
    group = group or c10d._get_default_group()
    return "cuda" if group.group_name in _nccl_only else "cpu"


def _without_device_ids(barrier):
    def wait(group=None, async_op=False, device_ids=None, **options):
        get_accelerator = torch._C._get_accelerator
        torch._C._get_accelerator = lambda: HOST
        try:
            return barrier(group, async_op, **options)
        finally:
            torch._C._get_accelerator = get_accelerator

    return wait


def install():
    distributed = torch.distributed
    distributed.is_nccl_available = c10d.is_nccl_available = lambda: True
    distributed.barrier = c10d.barrier = _without_device_ids(c10d.barrier)
    c10d._new_process_group_helper = _over_gloo(c10d._new_process_group_helper)
    c10d._get_object_coll_device = _device_for_objects
    c10d._get_pg_default_device = lambda group=None: resolve(_device_for_objects(group))
    c10d.default_pg_nccl_timeout = _NCCL_TIMEOUT
    torch.cuda.nccl.version = lambda: (2, 27, 5)
