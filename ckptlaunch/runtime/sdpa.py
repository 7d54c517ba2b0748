"""Keep SDPA on the kernel that the plan counted."""

from typing import Any

import torch

from ckptlaunch.common import patching

_OLDEST_WITH_FLASH = (8, 0)  # the compute capability of Ampere


def group_queries_only_for_flash() -> None:
    """Makes transformers expand keys and values where SDPA's flash kernel cannot run.

    No other fused kernel takes grouped queries, so SDPA would fall back to its math kernel.
    """

    @patching.around("transformers.integrations.sdpa_attention:use_gqa_in_sdpa")
    def only_for_flash(use_gqa: Any, mask: Any, key: torch.Tensor, *rest: Any) -> bool:
        if key.is_cuda:
            is_16_bit = key.dtype != torch.float32 or torch.is_autocast_enabled()
            if not is_16_bit or torch.cuda.get_device_capability(key.device) < _OLDEST_WITH_FLASH:
                return False
        return bool(use_gqa(mask, key, *rest))
