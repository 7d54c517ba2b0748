"""Real transformer blocks, which bring rotary tables, masks and a key-value cache with them."""

import pytest
import torch

from ckptlaunch.runtime import checkpoint_blocks
from tests.runtime.offload.gradient_cases import gradients, plain, same

transformers = pytest.importorskip("transformers")
LAYERS, WIDTH, ROWS, TOKENS = 4, 32, 2, 8


def language_model(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, intermediate_size=48, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return model, next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def train_step(model):
    tokens = torch.randint(50, (ROWS, TOKENS))
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    model(input_ids=tokens, attention_mask=mask, labels=tokens, use_cache=True).loss.backward()
    return gradients(model)


def without_cache(module, args, kwargs):
    def drop(value):
        return None if isinstance(value, transformers.Cache) else value

    return tuple(map(drop, args)), {key: drop(value) for key, value in kwargs.items()}


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 passes its cache by position.
@pytest.mark.parametrize(("chosen", "moved"), [(slice(None), 3), (slice(2), 2), (slice(2, None), 1)])
def test_only_hidden_states_move_and_the_cache_is_not_written_twice(family, chosen, moved):
    model, layers = language_model(family)
    handle = checkpoint_blocks(layers[chosen], offload=True, keep_last=chosen.stop is None)
    actual = train_step(model)

    # A cache makes keys contiguous, which changes rounding, so the reference goes without it too.
    reference, layers = language_model(family)
    for layer in layers[chosen]:
        layer.register_forward_pre_hook(without_cache, with_kwargs=True)
    assert same(actual, train_step(reference))
    assert handle.offloaded_bytes == handle.pool_bytes == moved * ROWS * TOKENS * WIDTH * 4


def test_lora_adapters_get_their_gradients_over_frozen_embeddings():
    peft = pytest.importorskip("peft")

    def run(prepare):
        model, layers = language_model("llama")
        config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        prepare(layers)
        with torch.autocast("cpu", torch.bfloat16):
            return train_step(model)

    actual = run(lambda layers: checkpoint_blocks(layers, offload=True))
    assert all(gradient.any() for gradient in actual)
    assert same(actual, run(plain))


def test_a_tuned_prefix_in_the_cache_is_still_read():
    peft = pytest.importorskip("peft")

    def run(prepare):
        model, layers = language_model("llama")
        model = peft.get_peft_model(
            model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
        prepare(layers)
        return train_step(model)

    with pytest.warns(UserWarning, match="not checkpointed.*already holds tokens"):
        assert same(run(checkpoint_blocks), run(plain))
