"""What each rank measures of its card. Every measurement also holds the result against the right one."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator

from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.units import MIB
from ckptlaunch.common.writing import write_report
from ckptlaunch.selftest.task_files import TASK, report_of_rank

_MATRIX_SIDES = (512, 1024, 2048, 4096, 8192)
_TRANSFER_BYTES = (4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)
_LONG_ENOUGH = 0.05  # seconds for one call; a slow device is spared the larger sizes
_SUSTAINED = 1.0  # seconds, so that a card settles to the clock that its power allows
_CHECKED_ROWS = 16
_PRODUCT_TOLERANCE = 0.02  # bf16 rounds a result by up to 0.4%


def _seconds_for(call: Callable[[], object], times: int) -> float:
    """The time of one call on the slowest rank. All ranks get the same figure, and so go on alike."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call()
    torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / times, device="cuda")
    if dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _timed(sizes: tuple[int, ...], prepare: Callable[[int], Callable[[], object]]) -> tuple[int, float]:
    """The largest size that was worth trying, and the steady time of one call at that size."""
    for size in sizes:
        call = prepare(size)
        call()
        seconds = _seconds_for(call, times=2)
        if seconds > _LONG_ENOUGH:
            break
    return size, _seconds_for(call, times=int(_SUSTAINED / seconds) + 1)


def _matrix_products(dtype: torch.dtype) -> dict[str, Any]:
    def prepare(side: int) -> Callable[[], torch.Tensor]:
        inputs, weight = torch.randn(2, side, side, dtype=dtype, device="cuda")
        return lambda: torch.nn.functional.linear(inputs, weight)

    side, seconds = _timed(_MATRIX_SIDES, prepare)
    inputs, weight = torch.randn(2, side, side, dtype=dtype, device="cuda")
    on_card = torch.nn.functional.linear(inputs, weight)[:_CHECKED_ROWS].cpu().float()
    on_host = inputs[:_CHECKED_ROWS].cpu().float() @ weight.cpu().float().T
    is_right = bool((on_card - on_host).norm() <= _PRODUCT_TOLERANCE * on_host.norm())
    return {"rate": 2 * side**3 / seconds / 1e12, "is_right": is_right}


def _host_copies() -> dict[str, Any]:
    def round_trip(pinned: torch.Tensor) -> Callable[[], object]:
        on_card = torch.empty_like(pinned, device="cuda")
        return lambda: pinned.copy_(on_card.copy_(pinned, non_blocking=True), non_blocking=True)

    size, seconds = _timed(_TRANSFER_BYTES, lambda size: round_trip(_pattern(size).pin_memory()))
    sent = _pattern(size)
    is_right = torch.equal(sent.pin_memory().to("cuda").cpu(), sent)
    return {"rate": 2 * size / seconds / 1e9, "is_right": is_right}


def _pattern(size: int) -> torch.Tensor:
    return torch.arange(size // torch.int32.itemsize, dtype=torch.int32)


def _collectives() -> dict[str, Any]:
    """Times an all-reduce, in which a ring moves each byte twice over all but one of its links."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def prepare(size: int) -> Callable[[], object]:
        tensor = torch.zeros(size, dtype=torch.uint8, device="cuda").view(torch.float32)
        return lambda: dist.all_reduce(tensor)

    size, seconds = _timed(_TRANSFER_BYTES, prepare)
    pattern = _pattern(_TRANSFER_BYTES[0]).to("cuda")
    summed = pattern + rank
    dist.all_reduce(summed)
    gathered = [torch.empty_like(pattern) for _ in range(ranks)]
    dist.all_gather(gathered, pattern + rank)
    sum_is_right = torch.equal(summed, ranks * pattern + sum(range(ranks)))
    parts_are_right = all(torch.equal(part, pattern + sender) for sender, part in enumerate(gathered))
    return {
        "rate": 2 * size * (ranks - 1) / ranks / seconds / 1e9,
        "is_right": sum_is_right and parts_are_right,
    }


def _load_training_kernels(dtype: torch.dtype) -> None:
    """CUDA loads each kernel into the context when it is first used."""
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True, device="cuda")
    with torch.autocast("cuda", dtype):
        loss = layer(torch.randn(2, 32, 128, device="cuda")).float().logsumexp(-1).mean()
    loss.backward()


def _free_but_for_torch() -> int:
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def main() -> None:
    if not torch.cuda.is_available():
        Accelerator()  # `run` stops the rank here, and says why
    dtype = torch.bfloat16 if read_json(TASK)["precision"] == "bf16" else torch.float16
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    _load_training_kernels(dtype)
    report: dict[str, Any] = {"matrix-products": _matrix_products(dtype), "free_alone": _free_but_for_torch()}
    accelerator = Accelerator()
    if accelerator.num_processes > 1:
        report["collectives"] = _collectives()
    report["host-copies"] = _host_copies()  # on all cards at once, as in training
    report["free_with_peers"] = _free_but_for_torch()
    accelerator.wait_for_everyone()
    write_report(report_of_rank(accelerator.process_index), report)


if __name__ == "__main__":
    main()
