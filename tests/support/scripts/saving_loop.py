"""An Accelerator loop over a global batch of 8 that saves in many ways, after its second step and at its end."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, set_seed

accelerator = Accelerator()
set_seed(0)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
samples = torch.randint(3, 256, (32, 16), generator=torch.Generator().manual_seed(0))
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5, momentum=0.5)
loader = torch.utils.data.DataLoader(samples, 8 // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
unwrapped = accelerator.unwrap_model(model)


def save_on_every_rank(folder):
    folder.mkdir(parents=True, exist_ok=True)
    unwrapped.save_pretrained(folder / "unwrapped")
    unwrapped.save_pretrained(
        folder / "told", is_main_process=accelerator.is_main_process, save_function=accelerator.save
    )
    unwrapped.save_pretrained(folder / "given", state_dict=accelerator.get_state_dict(model))
    model.save_pretrained(folder / "wrapped")
    torch.save(model.state_dict(), folder / "torch.pt")
    torch.load(folder / "torch.pt")
    accelerator.save(unwrapped.state_dict(), folder / "accelerator.pt")
    accelerator.save_model(model, folder / "save_model")
    weights = unwrapped.state_dict()
    if accelerator.is_last_process:
        torch.save(weights, folder / "last_rank.pt")


@accelerator.on_main_process
def save_on_the_main_rank(folder):
    folder.mkdir(parents=True, exist_ok=True)
    unwrapped.save_pretrained(folder / "unwrapped")
    torch.save(unwrapped.get_output_embeddings().state_dict(), folder / "head.pt")
    save_file(accelerator.get_state_dict(model), folder / "weights.safetensors")


for step, batch in enumerate(loader, start=1):
    accelerator.backward(model(input_ids=batch, labels=batch).loss)
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:
        save_on_every_rank(Path("out/midway"))
        accelerator.save_state("state-all")
    if step == 3:
        save_on_the_main_rank(Path("out/midway-main"))
        if accelerator.is_main_process:
            accelerator.save_state("state-main")

if accelerator.state.deepspeed_plugin:
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(list(model.parameters()), modifier_rank=0):
        if accelerator.is_main_process:
            unwrapped.save_pretrained("gathered-by-hand")
save_on_every_rank(Path("out/end"))
accelerator.load_state("state-main")
accelerator.end_training()
save_on_the_main_rank(Path("out/restored"))
