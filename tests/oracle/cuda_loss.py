"""Make torch's chunked loss choose the buffers that it has on CUDA."""

import contextlib
from types import SimpleNamespace

from ckptlaunch.common import patching

_CONTEXT = "torch.nn.modules.linear_cross_entropy:_ChunkContext"


class _CpuThatSaysCuda(str):
    type = "cuda"


@contextlib.contextmanager
def cuda_chunked_loss():
    from torch.nn.modules.linear_cross_entropy import _ChunkContext

    build = _ChunkContext.build

    def build_for_cuda(kind, hidden, *args, **kwargs):
        on_cuda = SimpleNamespace(device=_CpuThatSaysCuda("cpu"), dtype=hidden.dtype, shape=hidden.shape)
        context = build(on_cuda, *args, **kwargs)
        context.input = hidden
        return context

    # Only CUDA multiplies into a buffer of another dtype. The product allocates nothing.
    with (
        patching.replace(f"{_CONTEXT}.build", by=build_for_cuda),
        patching.replace(f"{_CONTEXT}.mm", by=lambda *_, **__: None),
    ):
        yield
