"""The two models of the offload benchmark: full size on a GPU, scaled down on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

LOSS_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Workload:
    description: str
    model: nn.Module
    blocks: nn.ModuleList
    loss: Callable[[], torch.Tensor]
    checkpoint_bytes: int


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width)
        )

    def forward(self, nodes: torch.Tensor) -> torch.Tensor:
        return nodes + self.body(nodes)


def network(device: torch.device) -> Workload:
    """The node update of a mesh graph network, 15 times."""
    rows, width = (65536, 1024) if device.type == "cuda" else (2048, 256)
    with device:
        blocks = nn.ModuleList(Residual(width) for _ in range(15))
        model = nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, 1))
        features = torch.randn(rows, 8)
    description = f"15-block network, {rows:,} nodes of width {width}, fp32"
    return Workload(description, model, blocks, lambda: model(features).square().mean(), rows * width * 4)


def language_model(device: torch.device) -> Workload:
    """Llama 3.2 1B's shape with random weights. The loss is chunked, or the logits would set the peak."""
    from transformers import AutoModel, LlamaConfig

    on_gpu = device.type == "cuda"
    tokens, width, vocabulary = (16384, 2048, 128256) if on_gpu else (1024, 128, 512)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=16,
        num_attention_heads=32 if on_gpu else 4,
        num_key_value_heads=8 if on_gpu else 1,
        max_position_embeddings=tokens,
        use_cache=False,
    )
    with device:
        model = AutoModel.from_config(config, dtype=dtype).train()
        text = torch.randint(vocabulary, (1, tokens + 1))

    def chunk_loss(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = nn.functional.linear(hidden, model.embed_tokens.weight)
        return nn.functional.cross_entropy(logits.float(), labels, reduction="sum") / tokens

    def loss() -> torch.Tensor:
        hidden = model(input_ids=text[:, :-1]).last_hidden_state[0]
        chunks = zip(hidden.split(LOSS_CHUNK_TOKENS), text[0, 1:].split(LOSS_CHUNK_TOKENS), strict=True)
        return torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    description = (
        f"16-layer Llama, {millions:,.1f}M parameters, {tokens:,} tokens, {'bf16' if on_gpu else 'fp32'}"
    )
    return Workload(description, model, model.layers, loss, tokens * width * dtype.itemsize)


WORKLOADS = {"network": network, "language-model": language_model}
