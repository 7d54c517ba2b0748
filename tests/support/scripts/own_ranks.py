"""A loop for torchrun, which wraps its model in the way that its second argument names. Rank 0 writes its losses."""

import json
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import AutoModelForCausalLM

distributed.init_process_group("gloo")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
Path(f"loaded-{distributed.get_rank()}").write_text(f"{model.dtype} {model.lm_head.weight.sum().item()}")
if sys.argv[2] == "fsdp2":
    for block in model.model.layers:
        fully_shard(block)
    fully_shard(model)
elif sys.argv[2] == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)

optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
batches = torch.randint(3, 256, (6, 3, 16), generator=torch.Generator().manual_seed(distributed.get_rank()))
losses = []
for number, batch in enumerate(batches, start=1):
    loss = model(batch, labels=batch).loss
    loss.backward()
    losses.append(loss.item())
    if number % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
if distributed.get_rank() == 0:
    Path("losses.json").write_text(json.dumps(losses))
distributed.destroy_process_group()
