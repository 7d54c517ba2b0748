"""Small Trainer and TRL scripts, each with one habit that real scripts have.

Each is a function that builds a trainer. `train_each` trains them in turn, and saves what they learnt.
Unless its habit says otherwise, each takes steps of 4 passes of 2 samples, with plain SGD so that no
error of scale is hidden.
"""

import copy
import gc
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "save_strategy": "no",
    "disable_tqdm": True,
    "bf16": False,
}
ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
WHOLE_EPOCHS = {"max_steps": -1, "num_train_epochs": 2}
NOT_UNDERSTOOD = "not understood"


class Habit(NamedTuple):
    build: Callable
    stands_as: str | None  # words of the reason for keeping the script's split; None if the plan's is used


HABITS = {"trainer": {}, "sft": {}, "dpo": {}}


def habit(kind="trainer", stands_as=None):
    def register(build):
        HABITS[kind][build.__name__] = Habit(build, stands_as)

    return register


def samples(count=48, longest=24):
    draw = random.Random(count)
    rows = ([draw.randrange(3, 256) for _ in range(draw.randint(4, longest))] for _ in range(count))
    return [{"input_ids": row} for row in rows]


def pad(batch, side="right", ignored=-100):
    rows = [torch.tensor(sample["input_ids"]) for sample in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": ids.masked_fill(ids == 0, ignored),
    }


def llama(**changes):
    return AutoModelForCausalLM.from_pretrained(os.environ["TINY_MODEL"], dtype=torch.float32, **changes)


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(os.environ["TINY_MODEL"])


def arguments(kind=TrainingArguments, **changes):
    return kind("out", **SETTINGS | changes)


def trainer(kind=Trainer, model=None, args=None, data=None, collator=pad, **more):
    return kind(model or llama(), args or arguments(), collator, data or samples(), **more)


# The plan's split gives the same result.


@habit()
def own_padding_collator():
    return trainer()


@habit()
def library_collator():
    return trainer(collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))


@habit()
def short_last_step():
    return trainer(args=arguments(**WHOLE_EPOCHS), data=samples(21))


@habit()
def drops_the_last_batch():
    return trainer(args=arguments(**WHOLE_EPOCHS, dataloader_drop_last=True), data=samples(23))


@habit()
def groups_by_length():
    is_new = hasattr(TrainingArguments, "train_sampling_strategy")
    setting = {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}
    return trainer(args=arguments(**setting))


@habit()
def sets_its_batch_afterwards():
    args = arguments()
    args.per_device_train_batch_size = 4
    return trainer(args=args)


@habit()
def sets_its_accumulation_on_the_trainer():
    built = trainer()
    built.args.gradient_accumulation_steps = 2
    return built


@habit()
def works_out_its_steps():
    args = arguments()
    args.max_steps = 6 // args.per_device_train_batch_size
    return trainer(args=args)


@habit()
def loads_in_a_worker():
    return trainer(args=arguments(dataloader_num_workers=1))


@habit()
def counts_tokens_on_each_rank():
    return trainer(args=arguments(average_tokens_across_devices=False))


@habit()
def evaluates_and_stops_early():
    class Enough(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    args = arguments(max_steps=5, eval_strategy="steps", eval_steps=1)
    return trainer(args=args, eval_dataset=samples(5), callbacks=[Enough()])


@habit()
def logs_in_a_subclass():
    class Quiet(Trainer):
        def log(self, logs, *_):
            self.state.log_history.append(logs)

    return trainer(Quiet)


@habit()
def resumes_within_an_epoch():
    """Under `run`, the checkpoint is the one that plain Python wrote."""
    checkpoint = Path("../plain/out/checkpoint-3")
    settings = {"max_steps": 5, "save_steps": 3}
    if Path.cwd().name == "plain":
        first = trainer(args=arguments(**settings, save_strategy="steps"), data=samples(27))
        first.train()
        first.accelerator.wait_for_everyone()
    built = trainer(args=arguments(**settings), data=samples(27))
    built.args.resume_from_checkpoint = str(checkpoint)
    return built


# It would give another.


def mean_loss(model, inputs, **_):
    labels = inputs.pop("labels")
    return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:])


@habit(stands_as="its own compute_loss")
def own_loss_in_a_subclass():
    return trainer(type("Averaging", (Trainer,), {"compute_loss": lambda _, *a, **k: mean_loss(*a, **k)}))


@habit(stands_as="its own compute_loss")
def own_loss_on_the_object():
    built = trainer()
    built.compute_loss = mean_loss
    return built


@habit(stands_as="its own compute_loss_func")
def own_loss_function():
    return trainer(compute_loss_func=lambda outputs, labels, **_: outputs.logits.square().mean())


@habit(stands_as="its own get_train_dataloader")
def own_loader():
    class Loading(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(
                torch.utils.data.DataLoader(self.train_dataset, 3, collate_fn=pad)
            )

    return trainer(Loading)


@habit(stands_as="another number of sequences")
def collates_the_first_sample():
    return trainer(args=arguments(**ONE_AT_A_TIME), collator=lambda batch: pad(batch[:1]))


@habit(stands_as="fails on a batch of 8")
def cannot_pad_one_short_sample():
    rows = [[3 + number] * (9 if number == 100 else 12) for number in range(200)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    return trainer(args=arguments(**ONE_AT_A_TIME), data=data, collator=None)


@habit(stands_as="other tokens or labels")
def trains_on_its_padding():
    return trainer(collator=lambda batch: pad(batch, ignored=0))


@habit(stands_as="other tokens or labels")
def pads_on_the_left():
    return trainer(collator=lambda batch: pad(batch, side="left"))


@habit(stands_as="other tokens or labels")
def crops_with_its_own_generator():
    draw = random.Random(0)
    return trainer(
        collator=lambda batch: pad([{"input_ids": s["input_ids"][draw.randrange(3) :]} for s in batch])
    )


@habit(stands_as="random numbers")
def masks_at_random():
    def mask(batch):
        padded = pad(batch)
        padded["labels"][torch.rand(padded["labels"].shape) < 0.2] = -100
        return padded

    return trainer(collator=mask)


@habit(stands_as="a stream")
def streams_its_data():
    class Stream(torch.utils.data.IterableDataset):
        source = iter(samples())

        def __iter__(self):
            return self.source

    return trainer(args=arguments(accelerator_config={"dispatch_batches": False}), data=Stream())


@habit(stands_as="cuts its batches up")
def splits_batches_between_ranks():
    return trainer(args=arguments(accelerator_config={"split_batches": True}))


@habit(stands_as="LlamaForSequenceClassification")
def classifies():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(os.environ["TINY_MODEL"])
    return trainer(
        model=model, collator=lambda batch: pad(batch) | {"labels": pad(batch)["input_ids"][:, 0] % 2}
    )


@habit(stands_as="balancing loss")
def balances_experts():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        "mixtral",
        vocab_size=256,
        num_hidden_layers=1,
        num_local_experts=2,
        output_router_logits=True,
        experts_implementation="eager",  # torch 2.8 has no grouped product for the CPU
        **sizes,
    )
    return trainer(model=AutoModelForCausalLM.from_config(config))


@habit(stands_as="the code of Scaled")
def own_model_class():
    class Scaled(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, **_):
            return super().forward(input_ids, attention_mask, labels=labels)

    return trainer(model=Scaled(copy.deepcopy(llama().config)))


@habit(stands_as="Ramp uses gradient_accumulation_steps")
def changes_its_batch_in_a_callback():
    class Ramp(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            args.gradient_accumulation_steps = 2

    return trainer(callbacks=[Ramp()])


# This comes last: it is not understood, so no later micro-batch of the same launch would be raised.
@habit(stands_as=NOT_UNDERSTOOD)
def smooths_labels():
    return trainer(args=arguments(label_smoothing_factor=0.1))


# TRL


def sft(**changes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    args = arguments(SFTConfig, max_length=32, **changes)
    return SFTTrainer(
        llama(), args, train_dataset=Dataset.from_list(samples(43)), processing_class=tokenizer()
    )


def dpo(count=32, **changes):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    texts = [tokenizer().decode(sample["input_ids"]) for sample in samples(5, longest=9)]
    pairs = [
        {"prompt": f"{texts[n % 5]} ", "chosen": texts[n % 4], "rejected": texts[n % 3 + 2]}
        for n in range(count)
    ]
    args = arguments(DPOConfig, max_length=32, **ONE_AT_A_TIME | changes)
    return DPOTrainer(
        llama(), llama(), args, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer()
    )


@habit("sft")
def turns_bf16_off():
    return sft()


@habit("sft")
def packs():
    return sft(packing=True, **WHOLE_EPOCHS)


@habit("dpo")
def prefers():
    return dpo()


@habit("dpo", stands_as="the loss aot")
def sorts_its_batch():
    return dpo(loss_type=["aot"])


@habit("dpo", stands_as="a short pass")
def ends_an_epoch_in_a_short_pass():
    return dpo(count=11, **WHOLE_EPOCHS | {"num_train_epochs": 1})


def weights(model):
    return torch.cat([getattr(p, "full_tensor", p.detach)().flatten() for p in model.parameters()])


def train_each(trainer_class, names):
    """Trains the habits of a kind, or only those that are named. Each leaves NAME.pt."""
    kind = trainer_class.__name__.removesuffix("Trainer").lower() or "trainer"
    rows = []

    def count_rows(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.training:
            rows.append(len(inputs[0]))

    torch.nn.modules.module.register_module_forward_pre_hook(count_rows)
    for name in names or HABITS[kind]:
        transformers.set_seed(0)
        built = HABITS[kind][name].build()
        before = weights(built.model)
        own = (built.args.per_device_train_batch_size, built.args.gradient_accumulation_steps)
        rows.clear()
        gc.freeze()  # `train` collects garbage, which takes long over all that the libraries hold
        print(f"habit {name}:", flush=True, file=sys.stderr)
        built.train(built.args.resume_from_checkpoint)
        after = (built.args.per_device_train_batch_size, built.args.gradient_accumulation_steps)
        result = {"steps": built.state.global_step, "passes": len(rows), "arguments": (own, after)}
        result["update"] = weights(built.model) - before
        if built.is_world_process_zero():
            torch.save(result, f"{name}.pt")
