"""The plan of each current family, shrunk to a few layers, against a rehearsal of the same job."""

import pytest
import torch

from ckptlaunch.rehearsal.child.batch_images import heaviest, images_in
from tests.support.paths import SCRIPTS
from tests.support.rehearsing import peak, rehearsed
from tests.support.tiny_families import shrunk, write_config

# With the whole logits, they would be most of a few layers' memory. So most of these fuse the loss.
ONE_GPU = "--gpus 1 --strategy single --activation-checkpointing none --loss fused --kernels none"
CHECKPOINTED = "--gpus 1 --strategy single --activation-checkpointing full --loss fused --kernels hub"
SHARDED = "--gpus 8 --strategy fsdp --activation-checkpointing full --loss fused --kernels hub"
PLAIN = "--gpus 1 --strategy single --activation-checkpointing none --loss plain --kernels hub"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "script", "pins"),
    [
        ("Qwen3.5-4B", "lora 2048 2 32", ONE_GPU),
        slow("Qwen3.5-35B-A3B", "full 4096", SHARDED),
        slow("Qwen3-Next-80B-A3B", "lora 4096", SHARDED),
        slow("Qwen3.8-Flash-Next", "lora 4096", CHECKPOINTED),
        slow("Qwen2.5-VL-3B", "lora 4096 2 64", CHECKPOINTED),
        slow("Qwen3-VL-2B", "full 4096 2 64", SHARDED),
        slow("Qwen3-VL-30B-A3B", "qlora 4096 1 64", ONE_GPU),
        slow("gemma-3-4b", "full 2048 2 64", ONE_GPU),
        slow("gemma-4-E2B", "lora 2048 2 48", SHARDED),
        slow("gemma-4-26B-A4B", "full 2048", PLAIN),
        slow("GLM-4.5-Air", "lora 4096", ONE_GPU),
        slow("GLM-4.7-Flash", "full 4096", SHARDED),
        slow("Llama-4-Scout-17B-16E", "lora 2048 4 24", CHECKPOINTED),
        slow("Mistral-Small-3.1-24B-2503", "lora 4096 2 64", ONE_GPU),
        slow("NVIDIA-Nemotron-3-Nano-30B-A3B", "lora 4096", ONE_GPU),
        slow("granite-4.0-h-tiny", "full 4096", SHARDED),
        slow("LFM2.5-1.2B", "qlora 4096", CHECKPOINTED),
        slow("SmolLM3-3B", "full 2048", PLAIN),
        slow("Phi-4-mini", "lora 4096", ONE_GPU),
        slow("Olmo-3-1025-7B", "full 4096", SHARDED),
        slow("gpt-oss-120b", "lora 2048", CHECKPOINTED),
        slow("Kimi-K2", "lora 2048", SHARDED),
        slow("Qwen3-8B", "lora 8192", f"{SHARDED} --context-parallel 2 --mlp-tiles 2"),
    ],
)
def test_the_plan_is_within_3_percent_of_a_rehearsal(here, model, script, pins):
    write_config(here / "model", shrunk(model))
    roomy = "--gpu-type h100 --gpu-memory 2000GiB --offload none --micro-batch 2 --grad-accum 2"
    report = rehearsed(*roomy.split(), *pins.split(), SCRIPTS / "any_family.py", *script.split())
    error = report["rehearsal"]["formula_bytes"] / peak(report) - 1
    print(f"{model}: {error:+.2%}")
    assert abs(error) <= 0.03
    assert report["job"]["extra_memory"] == 0
    _, _, *pictures = script.split()
    assert report["job"]["images"] == (int(pictures[0]) if pictures else 0)


@pytest.mark.parametrize(
    ("batch", "pixels"),
    [
        ({"pixel_values": torch.empty(4, 3, 32, 48)}, 32 * 48),
        ({"pixel_values": torch.empty(2, 2, 3, 32, 32)}, 32 * 32),
        ({"pixel_values": torch.empty(4, 9, 3 * 16)}, 9 * 16),
        ({"pixel_values": torch.empty(96, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 4)}, 24 * 16),
    ],
)
def test_two_images_a_sample_are_read_in_each_layout(batch, pixels):
    assert images_in(batch, samples=2).as_job_keys(patch_side=4) == {"images": 2, "image_pixels": pixels}


def test_uneven_images_are_planned_as_no_fewer_pixels_and_no_smaller():
    def sample(*patches):
        grid = torch.tensor([[1, 1, each] for each in patches])
        return images_in({"pixel_values": torch.empty(sum(patches), 3), "image_grid_thw": grid}, samples=1)

    load = heaviest([sample(40), None, sample(30, 30, 30)])
    assert load.as_job_keys(patch_side=1) == {"images": 2, "image_pixels": 45}
