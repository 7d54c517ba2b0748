"""The chunked loss and tiled MLPs give a model's own loss and gradients, and hold less."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from ckptlaunch.runtime import checkpoint_blocks
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.pieces import chunk_loss, chunked_head, find_mlps, tile_mlps

VOCAB, INNER, ROWS, LENGTH = 211, 56, 2, 23
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.3,  # large logits, so that a missing cap shows
}
MODELS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "soft-capped": ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0}),
    "multiplied": ("cohere", {"logit_scale": 0.25}),
    "divided": ("granite", {"logits_scaling": 4.0}),
    "biased": ("phi", {}),
    "balanced": (
        "mixtral",
        {"output_router_logits": True, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"},
    ),
    "given its residual": ("bloom", {}),
    "viewing its input": ("gpt2", {"n_inner": INNER, "resid_pdrop": 0.0}),
}


def make(name, **changes):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | settings | changes))
    return model.train()


def with_lora(model, **settings):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))


def batch(length=LENGTH):
    tokens = torch.randint(1, VOCAB, (ROWS, length), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    labels[0, :9] = -100
    return {"input_ids": tokens, "labels": labels}


class Shapes(TorchDispatchMode):
    """Notes the most rows that any tensor of a given width has had."""

    def __init__(self):
        super().__init__()
        self.rows = {VOCAB: 0, INNER: 0}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.ndim > 1 and tensor.shape[-1] in self.rows:
                width = tensor.shape[-1]
                rows = tensor.numel() // width
                if rows % 32:  # otherwise it is a weight or its gradient
                    self.rows[width] = max(self.rows[width], rows)
        return result


def one_pass(model, inputs=None, autocast=None, **kwargs):
    model.zero_grad()
    torch.manual_seed(2)
    with Shapes() as shapes:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(**(inputs or batch()), **kwargs).loss
        (loss * 3).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.detach(), copy.deepcopy(gradients), shapes.rows


def assert_same_pass(ours, theirs):
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": torch.tensor(97)}], ids=["mean", "of a step"])
def test_the_chunked_loss_is_the_models_own(name, count):
    model = make(name)
    plain = one_pass(model, **count)
    loss = chunk_loss(model)
    chunked = one_pass(model, **count)
    assert_same_pass(chunked, plain)
    assert (plain[2][VOCAB], loss.made_whole_logits) == (ROWS * LENGTH, False)
    assert chunked[2][VOCAB] <= 12


@pytest.mark.parametrize(
    "adapters",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": "all-linear"},
    ],
)
def test_the_chunked_loss_goes_through_adapters(adapters):
    model = with_lora(make("plain"), **adapters)
    plain = one_pass(model)
    loss = chunk_loss(model)
    assert_same_pass(one_pass(model), plain)
    assert (loss.chunked_passes, loss.made_whole_logits) == (1, False)


def test_a_torch_without_its_own_chunked_loss_gives_the_same(monkeypatch):
    model = make("biased")
    plain = one_pass(model)
    monkeypatch.setattr(chunked_head, "installed_has", lambda feature: False)
    monkeypatch.delattr(torch.nn.functional, "linear_cross_entropy", raising=False)
    chunk_loss(model)
    chunked = one_pass(model)
    assert_same_pass(chunked, plain)
    assert chunked[2][VOCAB] <= 12


@pytest.mark.parametrize("name", ["plain", "soft-capped"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_is_trained", [False, True])
def test_in_16_bits_the_chunked_loss_is_as_near_to_fp32_as_the_plain_one(name, dtype, head_is_trained):
    model = make(name)
    model.lm_head.requires_grad_(head_is_trained)
    exact, plain = one_pass(model), one_pass(model, autocast=dtype)
    chunk_loss(model)
    chunked = one_pass(model, autocast=dtype)

    def error(result):
        return torch.cat([(result[1][key] - exact[1][key]).flatten() for key in exact[1]]).norm()

    assert chunked[0].dtype == torch.float32
    assert chunked[0].item() == pytest.approx(plain[0].item(), rel=2e-3)
    assert error(chunked) < 1.2 * error(plain)


@pytest.mark.parametrize("name", ["plain", "soft-capped"])
@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": 5}], ids=["mean", "of a step"])
def test_a_pass_with_no_label_adds_no_gradient(name, count):
    model = make(name)
    inputs = batch() | {"labels": torch.full((ROWS, LENGTH), -100)}
    plain = one_pass(model, inputs, **count)
    chunk_loss(model)
    assert_same_pass(one_pass(model, inputs, **count), plain)


def loss_with_a_penalty(logits, labels, **_):
    return nn.functional.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)) + logits.logsumexp(-1).mean()


def smoothed_loss(logits, labels, **_):
    return nn.CrossEntropyLoss(label_smoothing=0.2)(logits.view(-1, VOCAB), labels.view(-1))


def loss_without_a_token(logits, labels, **_):
    logits[:, :, 0] = -1e4
    return nn.functional.cross_entropy((logits / 2).view(-1, VOCAB), labels.view(-1))


@pytest.mark.parametrize("own_loss", [loss_with_a_penalty, smoothed_loss, loss_without_a_token])
def test_a_model_that_does_more_with_its_logits_gets_them(own_loss):
    model = make("divided")
    model.loss_function = own_loss
    plain = one_pass(model)
    loss = chunk_loss(model)
    assert_same_pass(one_pass(model), plain)
    assert loss.made_whole_logits


def test_a_model_that_shifts_and_masks_its_logits_is_chunked_too():
    def own_loss(logits, labels, **_):
        kept = labels[..., 1:] % 2 == 0
        shifted = logits[..., :-1, :][kept].contiguous()
        return nn.CrossEntropyLoss()(shifted.view(-1, shifted.size(-1)), labels[..., 1:][kept])

    model = make("plain")
    model.loss_function = own_loss
    plain = one_pass(model)
    loss = chunk_loss(model)
    assert_same_pass(one_pass(model), plain)
    assert not loss.made_whole_logits


def test_only_a_training_pass_with_labels_goes_without_logits():
    model = make("plain")
    names = list(model.state_dict())
    loss = chunk_loss(model)
    assert model(**batch()).logits is None
    assert not loss.last_pass_had_logits
    assert model(batch()["input_ids"]).logits.shape == (ROWS, LENGTH, VOCAB)
    assert loss.last_pass_had_logits
    evaluated = model.eval()(**batch())
    assert evaluated.logits.shape == (ROWS, LENGTH, VOCAB)
    loss.in_evaluation = True
    with torch.no_grad():
        assert model(**batch()).loss.item() == pytest.approx(evaluated.loss.item())
    assert (loss.chunked_passes, list(model.state_dict())) == (2, names)


def test_a_classifier_has_no_loss_to_chunk():
    config = AutoConfig.for_model("llama", **SMALL)
    assert chunk_loss(AutoModelForSequenceClassification.from_config(config)) is None


def test_a_copy_trains_its_own_weights():
    model = make("plain")
    plain = one_pass(model)
    chunk_loss(model)
    tile_mlps(model, 3)
    model.zero_grad()
    assert_same_pass(one_pass(copy.deepcopy(model)), plain)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("name", ["plain", "soft-capped", "viewing its input"])
@pytest.mark.parametrize("blocks", [None, {}, {"offload": True}], ids=["kept", "checkpointed", "offloaded"])
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
def test_tiles_give_the_same_gradients(name, blocks, adapted):
    model = with_lora(make(name), target_modules="all-linear") if adapted else make(name)
    plain = one_pass(model)
    assert tile_mlps(model, 4) == 2
    if blocks is not None:
        checkpoint_blocks(find_blocks(model), **blocks)
    tiled = one_pass(model)
    assert_same_pass(tiled, plain)
    assert (plain[2][INNER], tiled[2][INNER]) == (ROWS * LENGTH, ROWS * 6)


def test_a_residual_is_cut_with_its_tile():
    model = make("given its residual")
    plain = one_pass(model)
    assert tile_mlps(model, 4) == 2
    assert_same_pass(one_pass(model), plain)


def test_there_may_be_more_tiles_and_chunks_than_tokens():
    model = make("soft-capped")
    inputs = {name: tensor[:, -3:] for name, tensor in batch().items()}
    plain = one_pass(model, inputs)
    tile_mlps(model, 8)
    chunk_loss(model).chunks = 8
    assert_same_pass(one_pass(model, inputs), plain)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_sees_the_dropout_that_forward_drew(checkpointed, monkeypatch):
    model = with_lora(make("plain"), target_modules=["up_proj", "down_proj", "lm_head"], lora_dropout=0.5)
    tile_mlps(model, 4)
    chunk_loss(model)
    with monkeypatch.context() as patch:
        for module in ("tiled_mlp", "chunked_head"):
            patch.setattr(
                f"ckptlaunch.runtime.pieces.{module}.checkpoint", lambda run, *args, **_: run(*args)
            )
        never_recomputed = one_pass(model)
    if checkpointed:
        checkpoint_blocks(find_blocks(model))
    assert_same_pass(one_pass(model), never_recomputed)


class ShiftingMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x + x.roll(1, dims=1))


class CentredMLP(ShiftingMLP):
    def forward(self, x):
        return self.layer(x - x.mean(dim=1, keepdim=True))


@pytest.mark.parametrize("mlp", [ShiftingMLP, CentredMLP])
def test_an_mlp_that_mixes_tokens_is_not_tiled(mlp):
    model = make("plain")
    model.model.layers[0].mlp = mlp()
    assert find_mlps(model) == [model.model.layers[1].mlp]


def test_a_mixture_of_experts_is_not_tiled():
    assert find_mlps(make("balanced")) == []
