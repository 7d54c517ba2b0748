"""Keep SDPA on the kernel that the plan counted."""

from typing import Any

import torch

from ckptlaunch.common import patching


def group_queries_only_for_flash() -> None:
    """Of SDPA's fused kernels only flash takes grouped queries. Where it cannot run, the math kernel would."""

    @patching.around("transformers.integrations.sdpa_attention:use_gqa_in_sdpa")
    def only_for_flash(use_gqa: Any, mask: Any, key: torch.Tensor, *rest: Any) -> bool:
        if key.is_cuda:
            half = key.dtype != torch.float32 or torch.is_autocast_enabled()
            if not half or torch.cuda.get_device_capability(key.device) < (8, 0):
                return False
        return bool(use_gqa(mask, key, *rest))
