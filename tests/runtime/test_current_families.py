"""Tiny models of current families train on two FSDP2 ranks as in one process, and save adapters that load."""

from functools import cache

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from ckptlaunch.runtime.towers import freeze_towers, skip_backward_in_frozen_towers, tower_blocks, wrap_towers
from tests.support.launching import Launch
from tests.support.paths import SCRIPTS
from tests.support.tiny_families import TINY, save_tiny_model
from tests.support.trained import Trained, run_in_one_process

slow = pytest.mark.slow


@cache
def saved(tiny, family):
    return save_tiny_model(tiny / f"family-{family}", family)


def load(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder)


def script(model, per_device):
    return [
        *(SCRIPTS / "family_rows.py", "--model_name_or_path", model, "--output_dir", "out", "--max_steps", 3),
        *("--learning_rate", "1e-2", "--adam_epsilon", "1e-2", "--logging_steps", 1),
        *("--per_device_train_batch_size", per_device),
    ]


def launch(model, folder, variables, *options, per_device=2, extra=()):
    job = ("--model", model, "--mode", variables["MODE"], "--seq-len", 24, "--gpus", 2, "--strategy", "fsdp")
    return Launch(folder, *job, *options, *script(model, per_device), *extra, variables=variables)


@slow
@pytest.mark.parametrize("family", TINY)
def test_lora_on_two_ranks_matches_one_process(tiny, tmp_path, family):
    model = saved(tiny, family)
    variables = {"MODE": "lora", "IMAGES": "all" if family == "qwen3_vl" else "none"}
    run_in_one_process(tmp_path / "plain", *script(model, 4), "--use_cpu", variables=variables)
    options = ("--activation-checkpointing", "full", "--loss", "fused")
    run = launch(model, tmp_path / "ours", variables, *options).ends_with(0)
    ours, reference = Trained(tmp_path / "ours", model), Trained(tmp_path / "plain", model)
    assert ours.losses == pytest.approx(reference.losses, abs=1e-4)
    assert ours.distance_from(reference) < 1e-4

    base = load(model)
    blocks = base.config.get_text_config().num_hidden_layers + len(tower_blocks(base))
    for rank in run.record["ranks"]:
        assert (rank["strategy"], rank["checkpointed_blocks"], rank["chunked_loss"]) == ("fsdp", blocks, True)
    if family == "qwen3_vl":
        assert any(update.any() for name, update in ours.update.items() if "visual" in name)
    adapters = load_file(tmp_path / "ours" / "out" / "adapter_model.safetensors")
    loaded = PeftModel.from_pretrained(base, tmp_path / "ours" / "out")
    torch.testing.assert_close(get_peft_model_state_dict(loaded), adapters)


@slow
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_a_tower_that_is_not_to_be_trained_stays_as_it_was(tiny, tmp_path, mode):
    model = saved(tiny, "qwen3_vl")
    launch(model, tmp_path, {"MODE": mode, "IMAGES": "all"}, "--train-vision", "false").ends_with(0)
    changed = [name for name, update in Trained(tmp_path, model).update.items() if update.any()]
    assert changed
    assert [name for name in changed if "visual" in name] == []


@slow
def test_ranks_with_and_without_images_stop_rather_than_hang(tiny, tmp_path):
    variables = {"MODE": "lora", "IMAGES": "some"}
    run = launch(
        saved(tiny, "qwen3_vl"),
        tmp_path,
        variables,
        "--micro-batch",
        1,
        per_device=1,
        extra=("--max_steps", 6),
    )
    assert "Give every batch an image" in run.ends_with(2).said


def test_a_tower_that_the_model_does_not_list_is_wrapped(tiny):
    model = load(saved(tiny, "qwen3_vl"))
    assert tower_blocks(model) == list(model.model.visual.blocks)
    model._no_split_modules = {"Qwen3VLTextDecoderLayer"}
    wrap_towers(model)
    assert model._no_split_modules == {"Qwen3VLTextDecoderLayer", "Qwen3VLVisionBlock"}


def test_a_frozen_tower_builds_no_graph(tiny):
    model = load(saved(tiny, "qwen3_vl"))
    freeze_towers(model)
    model.model.visual._input_embed_layer = "patch_embed"  # as in Qwen2.5-VL
    model.enable_input_require_grads()
    tower = model.config.vision_config
    patches = torch.zeros(4, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
    assert model.model.visual.patch_embed(patches).requires_grad
    skip_backward_in_frozen_towers(model)
    assert not model.model.visual.patch_embed(patches).requires_grad
    assert model.get_input_embeddings()._forward_hooks
