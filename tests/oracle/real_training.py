"""Set a job's real model up as a script would, and train it under accelerate, on any kind of tensor."""

import contextlib
import json
import os

import peft
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs, TorchContextParallelConfig
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ckptlaunch import render_files
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.job.tasks import Objective, task_named
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.checkpointing import checkpoint_blocks
from ckptlaunch.runtime.pieces import chunk_loss, tile_mlps

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def quantised(job, model):
    """Loads a real model again, through bitsandbytes."""
    dtype = DTYPES[job.dtype]
    if job.quant == "int8":
        quantisation = transformers.BitsAndBytesConfig(load_in_8bit=True)
    else:
        quantisation = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=job.quant,
            bnb_4bit_use_double_quant=job.double_quant,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype,
        )
    return type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        dtype=dtype,
        quantization_config=quantisation,
    )


def adapted(job, model):
    """Adds the job's adapters, in the dtype that PEFT gives them."""
    if job.mode == "full":
        return model
    assert (job.mode, job.trainer) != ("qlora", "trl"), (
        "TRL's trainers recast these adapters, and none runs here"
    )
    assert job.lora_targets == ("all-linear",)
    if job.kbit_upcast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    scores = task_named(job.task).objective is Objective.SEQUENCE_SCORE
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if scores else "CAUSAL_LM",
        r=job.lora_rank,
        lora_dropout=job.lora_dropout,
        target_modules="all-linear",
        use_dora=job.lora_dora,
        modules_to_save=list(job.lora_modules_to_save) or None,
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=job.adapter_dtype in (None, "fp32"))


def run_in_pieces(spec, model):
    """Gives a model the loss and the tiles that `run` would."""
    if spec.fused_loss == "torch":
        chunk_loss(model)
    if spec.layout.mlp_tiles > 1:
        assert tile_mlps(model, spec.layout.mlp_tiles)


def checkpoint(job, model):
    setting = job.activation_checkpointing
    if setting == "none":
        return
    if job.reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    else:
        blocks = find_blocks(model)
        checkpoint_blocks(blocks if setting == "full" else blocks[:setting])


def make_optimizer(job, model):
    class Arguments:
        """The fields that the Trainer reads, without the devices that TrainingArguments would set up."""

        optim = transformers.training_args.OptimizerNames(job.optimizer)
        optim_args = None
        learning_rate = 1e-5
        weight_decay = 0.0
        adam_beta1 = 0.9
        adam_beta2 = 0.999
        adam_epsilon = 1e-8

    kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(Arguments)
    return kind([parameter for parameter in model.parameters() if parameter.requires_grad], **options)


def accelerator_for(plan):
    """Sets accelerate up as the rendered files would, in a process whose group exists already."""
    job = plan.job
    strategy = strategy_named(job.strategy)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # left behind by the last job's plugin
    options = {}
    if strategy.uses_fsdp:
        options["fsdp_plugin"] = _fsdp_plugin(job, strategy)
    if strategy.shards_within_node or job.context_parallel > 1:
        exchange = "allgather" if plan.spec.overrides.ring_gathers_keys else "alltoall"
        replicas = job.nodes if strategy.shards_within_node else 1
        options["parallelism_config"] = ParallelismConfig(
            dp_replicate_size=replicas,
            dp_shard_size=job.gpus // replicas // job.context_parallel,
            cp_size=job.context_parallel,
            cp_handler=TorchContextParallelConfig(exchange) if job.context_parallel > 1 else None,
        )
    if strategy.uses_deepspeed:
        config = json.loads(render_files(plan)["deepspeed.json"])
        config["train_micro_batch_size_per_gpu"] = job.micro_batch
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
    return Accelerator(
        mixed_precision=job.mixed_precision,
        gradient_accumulation_steps=job.grad_accum,
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=job.ddp_bucket_view)],
        **options,
    )


def _fsdp_plugin(job, strategy):
    if job.fsdp_version == 2:
        options = {"reshard_after_forward": not strategy.keeps_gathered_weights}
    else:
        options = {
            "sharding_strategy": strategy.fsdp1_name,
            "backward_prefetch": "BACKWARD_PRE",
            "use_orig_params": job.mode == "full",
        }
    return FullyShardedDataParallelPlugin(
        fsdp_version=job.fsdp_version,
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=False,
        **options,
    )


def unwrapped(accelerator, model):
    """Gives a model accelerate's mixed precision, and no distributed wrapper."""
    return accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)


def prepared(job, accelerator, model):
    """Hands a model to accelerate. Returns it wrapped, and its optimizer."""
    strategy = strategy_named(job.strategy)
    if strategy.uses_deepspeed:
        return accelerator.prepare(model, make_optimizer(job, model))
    if strategy.one_process:  # this process may have peers, which run the same job beside it
        model = unwrapped(accelerator, model)
    elif strategy.uses_fsdp and job.fsdp_version == 2:
        with unset_fake_temporarily():  # FSDP2 reads its mesh, a small tensor of rank numbers
            model, _ = accelerator.prepare(model, make_optimizer(job, model))
    else:
        if strategy.uses_fsdp and job.mode != "full":
            transformers.integrations.fsdp.update_fsdp_plugin_peft(model, accelerator)
        model = accelerator.prepare_model(model, device_placement=False)
    # Made anew: accelerate finds an optimizer's sharded parameters by addresses, which fake tensors lack.
    return model, make_optimizer(job, model)


def batch_for(job):
    task = task_named(job.task)
    ids = torch.zeros(job.micro_batch * task.sequences_per_sample, job.seq_len, dtype=torch.long)
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids, dtype=torch.bool) if job.padded else None,
    }
    if task.objective is Objective.TOKEN_LIKELIHOOD:
        batch["labels"] = ids.clone()
    return batch


def forward(job, model, teacher, batch):
    """Gives the loss, and the logits if the model's output holds them."""
    objective = task_named(job.task).objective
    if objective is Objective.SEQUENCE_SCORE:
        return model(**batch).logits.sum(), None
    if objective is Objective.TOKEN_LIKELIHOOD:
        if job.loss == "half":
            logits = model(**batch | {"labels": None}).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()), logits
        is_trls = (job.loss, job.trainer) == ("fused", "trl")
        outputs = model(**batch, **({"fused_lm_head": True} if is_trls else {}))
        return outputs.loss, outputs.get("logits")
    from trl.experimental.gkd import GKDTrainer

    logits = model(**batch).logits
    with torch.no_grad():
        teacher_logits = teacher(**batch).logits
    return GKDTrainer.generalized_jsd_loss(logits[:, :-1], teacher_logits[:, :-1], reduction="sum"), None


class Loop:
    """A training loop that takes its steps in the Trainer's order."""

    def __init__(self, job, accelerator, model, teacher):
        self.job = job
        self.accelerator = accelerator
        self.model, self.optimizer = prepared(job, accelerator, model)
        self.teacher = teacher and unwrapped(accelerator, teacher)
        self.batch = batch_for(job)
        self.logits = None  # with `keep_logits`, those of the last pass

    def step(self):
        for index in range(self.job.grad_accum):
            self._one_pass(is_last=index == self.job.grad_accum - 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @contextlib.contextmanager
    def _share_of_batch(self):
        """Cuts each sequence up between the ranks that share it, and turns ring attention on, as the Trainer does."""
        if self.job.context_parallel == 1:
            yield self.batch
            return
        batch = {name: tensor.clone() for name, tensor in self.batch.items() if tensor is not None}
        buffers = list(batch.values())
        with self.accelerator.maybe_context_parallel(buffers, [1] * len(buffers), set(buffers)):
            yield batch

    def _one_pass(self, is_last):
        job = self.job
        uses_deepspeed = strategy_named(job.strategy).uses_deepspeed
        syncs = is_last or job.sync_each_batch or uses_deepspeed
        with (
            contextlib.nullcontext() if syncs else self.accelerator.no_sync(self.model),
            self._share_of_batch() as batch,
        ):
            loss, self.logits = forward(job, self.model, self.teacher, batch)
            if not job.keep_logits:
                self.logits = None
            if uses_deepspeed:
                self.accelerator.gradient_state._set_sync_gradients(is_last)
                self.accelerator.backward(loss)  # which also steps
            else:
                loss.backward()
