"""What ring attention would get wrong without an error is found first."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from ckptlaunch.runtime.logits_readers import logits_reader
from ckptlaunch.runtime.ring.ring_batches import batch_obstacle, fingerprint, ready_for_the_ring
from ckptlaunch.runtime.ring.ring_obstacles import certain_obstacle

SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
ROWS = Dataset.from_list([{"input_ids": [1, 2], "labels": [1, 2]}])


def batch(**changes):
    row = {"input_ids": [5, 6, 7, 8, 0], "labels": [5, 6, 7, 8, -100], "attention_mask": [1, 1, 1, 1, 0]}
    return {name: torch.tensor([value]) for name, value in (row | changes).items() if value is not None}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention_mask": None},
        {"position_ids": [0, 1, 2, 3, 0]},
        {"labels": [5, 6, 7, 8, 0]},  # a real token predicts the first of the padding
    ],
)
def test_one_sample_padded_on_the_right_is_taken(changes):
    assert batch_obstacle(batch(**changes)) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_mask": [0, 1, 1, 1, 1]}, "padded on the left"),
        ({"attention_mask": [1, 1, 0, 1, 1]}, "padded on the left"),
        ({"attention_mask": [1, 1, 1, 0, 0], "labels": [5, 6, 7, 0, 0]}, "its padding has labels"),
        ({"attention_mask": None, "position_ids": [0, 1, 0, 1, 2]}, "several samples"),
        ({"attention_mask": [1, 1, 2, 2, 0]}, "several samples"),
        ({"attention_mask": [[[1] * 5] * 5]}, "attention_mask is not one value for each token"),
        ({"pixel_values": [0.5]}, "pixel_values"),
        ({"cu_seq_lens_q": [0, 2, 5]}, "cu_seq_lens_q"),
        ({"labels": None}, "lack input_ids or labels"),
    ],
)
def test_a_batch_that_needs_a_mask_is_not(changes, cause):
    assert cause in batch_obstacle(batch(**changes))


def test_padding_adds_no_label_and_shares_no_memory():
    given = batch()
    given["labels"] = given["input_ids"]  # torch would cut this tensor twice
    ready = ready_for_the_ring(given, ranks=4)
    assert ready["shift_labels"].tolist() == [[6, 7, 8, 0, -100, -100, -100, -100]]
    assert {tensor.shape for tensor in ready.values()} == {(1, 8)}
    assert len({tensor.data_ptr() for tensor in (*ready.values(), given["input_ids"])}) == 6


def test_a_fingerprint_tells_the_order_of_tokens():
    assert not fingerprint(batch()).equal(fingerprint(batch(input_ids=[6, 5, 7, 8, 0])))


def trainer(folder, kind="llama", config=None, arguments=None, of=Trainer, **keywords):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | (config or {})))
    settings = TrainingArguments(
        folder, use_cpu=True, **{"average_tokens_across_devices": True} | (arguments or {})
    )
    return of(model, settings, **{"train_dataset": ROWS} | keywords)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.mean()


class Timed(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"kind": "mistral", "config": {"sliding_window": 4}}, "windowed"),
        ({"config": {"attn_implementation": "eager"}}, "needs sdpa"),
        ({"config": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}, "dynamic rotary"),
        ({"kind": "mixtral", "config": {"output_router_logits": True}}, "balancing loss"),
        ({"of": OwnLoss}, "its own compute_loss"),
        ({"arguments": {"label_smoothing_factor": 0.1}}, "label smoothing"),
        ({"arguments": {"average_tokens_across_devices": False}}, "average_tokens_across_devices"),
        ({"arguments": {"max_steps": 1}, "train_dataset": ROWS.to_iterable_dataset()}, "stream"),
    ],
)
def test_a_trainer_that_would_learn_something_else_is_found(tmp_path, setup, cause):
    assert cause in certain_obstacle(trainer(tmp_path, **setup))


@pytest.mark.parametrize("setup", [{}, {"kind": "mixtral"}, {"of": Timed}, {"compute_metrics": dict}])
def test_other_trainers_may_have_the_ring_and_the_chunked_loss(tmp_path, setup):
    made = trainer(tmp_path, **setup)
    assert (certain_obstacle(made), logits_reader(made)) == (None, None)


def test_a_hook_or_a_function_of_the_scripts_may_read_the_logits(tmp_path):
    assert "compute_loss_func" in logits_reader(trainer(tmp_path, compute_loss_func=dict))
    hooked = trainer(tmp_path)
    hooked.model.lm_head.register_forward_hook(lambda *_: None)
    assert "a hook on Linear" in logits_reader(hooked)
