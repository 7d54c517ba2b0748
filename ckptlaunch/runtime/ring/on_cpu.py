"""Let torch's ring attention use the CPU's attention kernel. The ring and its load balancing stay torch's."""

import importlib.util
from functools import partial
from typing import Any

import torch

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has

_RING = "torch.distributed.tensor.experimental._context_parallel._attention"
_OLDER_RING = "torch.distributed.tensor.experimental._attention"
_SEQUENCE = 2  # of (batch, heads, tokens, features)


def use_ring_attention_on_cpu() -> None:
    if installed_has("context_parallel_package"):
        handlers = patching.look_up(f"{_RING}:custom_ops")
        forward = patching.look_up(f"{_RING}:_templated_ring_attention")
        backward = patching.look_up(f"{_RING}:_templated_ring_attention_backward")
    else:
        handlers = patching.look_up(f"{_OLDER_RING}:customized_ops")
        forward = patching.look_up(f"{_OLDER_RING}:_templated_ring_attention")
        backward = patching.look_up(f"{_OLDER_RING}:_templated_ring_attention_backward")
    if not installed_has("cpu_attention_groups_queries") and importlib.util.find_spec("transformers"):
        patching.replace("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", by=lambda *_: False)
    aten = torch.ops.aten
    handlers[aten._scaled_dot_product_flash_attention_for_cpu.default] = partial(_handle, forward)
    handlers[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = partial(
        _handle, partial(backward, grad_out_name="grad_out")
    )


def _handle(ring: Any, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    from torch.distributed.tensor import DTensor

    names = (argument.name for argument in kernel._schema.arguments)
    given: dict[str, Any] = {"is_causal": False} | dict(zip(names, args, strict=False)) | kwargs
    mesh, placements = given["query"].device_mesh, given["query"].placements
    local = {name: value.to_local() if isinstance(value, DTensor) else value for name, value in given.items()}
    ranks = mesh.get_group() if installed_has("ring_takes_a_group") else mesh
    results = ring(ranks, _SEQUENCE, kernel, **local)
    return tuple(DTensor.from_local(result, mesh, placements, run_check=False) for result in results)
