"""vLLM's keys before they are chosen: the leanest values, which show whether the job can fit at all."""

from ckptlaunch.estimate import vllm
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec

_MOST_CARDS = 64


def with_leanest_vllm(spec: Spec, shape: ModelShape | None) -> Spec:
    layout = spec.layout
    if not spec.training.generates or spec.training.vllm == "none" or shape is None:
        return spec
    if spec.training.colocates_vllm:
        spec = spec.with_layout(
            vllm_tensor_parallel=layout.vllm_tensor_parallel or 1, vllm_sleep=layout.vllm_sleep is not False
        )
        least = min(vllm.engine_of(spec, shape).share_for(1), vllm.LARGEST_SHARE)
        return spec.with_layout(vllm_memory=layout.vllm_memory or least)
    cards = layout.vllm_tensor_parallel or layout.vllm_gpus or _fewest_cards(spec, shape)
    return spec.with_layout(vllm_tensor_parallel=cards, vllm_gpus=layout.vllm_gpus or 0)


def _fewest_cards(spec: Spec, shape: ModelShape) -> int:
    """That hold a server's weights and one sequence, or else the most that the model can be split over."""
    sizes: list[int] = [
        2**power for power in range(_MOST_CARDS.bit_length()) if vllm.splits_heads(shape, 2**power)
    ]
    enough = (size for size in sizes if vllm.starts(spec.with_layout(vllm_tensor_parallel=size), shape))
    return next(enough, sizes[-1])
