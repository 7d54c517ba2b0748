"""A loop for a GPU whose model has a second head, with a loss of its own. The model is in ./model."""

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.language = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32, use_cache=False)
        self.tags = torch.nn.Linear(self.language.config.hidden_size, 100_000, bias=False)

    def forward(self, ids):
        outputs = self.language(ids, labels=ids, output_hidden_states=True)
        return outputs.loss + self.tags(outputs.hidden_states[-1]).logsumexp(-1).mean()


accelerator = Accelerator(mixed_precision="no")
assert torch.cuda.is_available()
model = TwoHeads().cuda()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
for _ in range(100):
    loss = model(torch.randint(256, (4, 1024), device="cuda"))
    assert torch.isfinite(loss)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss:.3f}", loss.tolist(), torch.cuda.max_memory_allocated())
