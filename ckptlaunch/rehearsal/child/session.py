"""Follow a script into its training loop, count its steps, and end the process after the last one."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckptlaunch.common import patching
from ckptlaunch.estimate.legacy import sequences_per_sample
from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed
from ckptlaunch.rehearsal.child.batches import Batches, attention_mask, is_flattened, token_ids
from ckptlaunch.rehearsal.child.hollow import HollowMode
from ckptlaunch.rehearsal.child.hollow_models import Models
from ckptlaunch.rehearsal.child.ledger import Ledger
from ckptlaunch.rehearsal.child.reading import Reading
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.accelerator import trained_model
from ckptlaunch.weightless.cuda_paths import cuda_paths, trl_kernels

_PASSES = 2  # every later pass of a step holds what the second does


class Session:
    def __init__(
        self, job: Job, planned: bool, steps: int, say: Callable[[str], None], end: Callable[..., NoReturn]
    ) -> None:
        """Unless `planned`, the script runs as it stands, unsharded. With no `steps` it is only read."""
        self.job, self.planned, self.steps, self.say, self._end = job, planned, steps, say, end
        self.mode, self.reading = HollowMode(), Reading()
        self.ledger = Ledger(self.mode)
        self.models = Models(say, self.reading.note)
        self.batches = Batches(self.mode, job.seq_len if planned else None)
        self.patches = contextlib.ExitStack()
        self.model: nn.Module | None = None
        self.trainer: Any = None
        self.accelerator: Any = None
        self.steps_done = self._passes_before = 0
        self._has_optimizer = self._padded = False
        self._largest_batch = (0, 0)
        self._logits: Callable[[], Any] = lambda: None
        self._trace: dict[str, Any] | None = None

    def install(self) -> None:
        self._use_cuda_paths(self.planned and self.job.padded)
        self.models.install()
        self.models.generated_length = self.batches.length or 0
        self.batches.install()
        patching.around("transformers:TrainingArguments.__post_init__")(self._arguments)
        patching.around("transformers:Trainer.train")(self._train)
        patching.around("accelerate:Accelerator.prepare")(self._prepare)
        patching.around("torch.optim:Optimizer.__init__")(self._optimizer)
        patching.around("torch.autograd:backward")(self._backward)
        patching.around("torch.nn:Module._call_impl")(self._call)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        if not self.planned:
            patching.around("accelerate:Accelerator.prepare_model")(
                lambda prepare, accelerator, model, *_, **__: prepare(
                    accelerator, model, evaluation_mode=True
                )
            )

    def _use_cuda_paths(self, padded: bool) -> None:
        self._padded, gpu = padded, find_gpu(self.job.gpu_type, self.job.gpu_memory)
        self.patches.enter_context(
            cuda_paths(padded=padded, has_flash=gpu.has_flash_attention, real_batches=True)
        )

    def _arguments(self, post_init: Any, args: Any) -> None:
        args.fsdp = args.deepspeed = args.ddp_backend = None  # the plan's strategy replaces them
        post_init(args)

    def _train(self, train: Any, trainer: Any, *_: Any, **__: Any) -> NoReturn:
        """Without its arguments: there are no weights to resume into."""
        self.trainer, args = trainer, trainer.args
        self.reading.trainer(trainer)
        args.gradient_accumulation_steps = min(args.gradient_accumulation_steps, _PASSES)
        args.max_steps, args.eval_on_start, args.auto_find_batch_size = self.steps + 1, False, False
        args.eval_strategy, args.save_strategy = (
            type(args.eval_strategy)("no"),
            type(args.save_strategy)("no"),
        )
        if args.use_liger_kernel:  # Triton needs a GPU
            args.use_liger_kernel, self.reading.ran["loss"] = False, "plain"
        train(trainer)
        self.finish()

    def _prepare(self, prepare: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        if self.model is None and (model := trained_model(objects)) is not None:
            self.accelerator = accelerator
            self._found(model)
        return prepare(accelerator, *objects, **kwargs)

    def _found(self, model: nn.Module) -> None:
        self.model, self.mode.reading_data = model, False
        self.reading.model(model, self.models.loaded)
        if "trl.kernels.chunked_logprob" in sys.modules:
            self.patches.enter_context(trl_kernels())

    def _optimizer(self, init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._has_optimizer = True

    def _call(self, call: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outermost = not self.ledger.running_modules and torch._C._current_graph_task_id() < 0
        ids = token_ids([kwargs.get("input_ids"), *args]) if outermost and self._has_optimizer else None
        trains = (
            ids is not None and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        )
        if trains and ids is not None:
            self._training_pass(module, ids, kwargs)
        self.ledger.enter(module)
        try:
            output = call(module, *args, **kwargs)
        finally:
            self.ledger.leave()
        logits = getattr(output, "logits", output)
        if trains and isinstance(logits, torch.Tensor) and logits.ndim > 2:
            self._logits = weakref.ref(logits.untyped_storage())
        return output

    def _training_pass(self, module: nn.Module, ids: torch.Tensor, inputs: dict[str, Any]) -> None:
        if self.model is None:
            self._found(module)  # a loop that uses no Accelerator
        reading, mask = self.reading, attention_mask(inputs)
        if mask is not None and not self._padded and not mask.all():
            self._use_cuda_paths(True)
        rows = len(ids) // sequences_per_sample(changed(self.job, task=reading.ran.get("task", "sft"))) or 1
        length = ids.shape[1]
        if is_flattened(inputs) and self.trainer is not None:
            rows = self.trainer.args.per_device_train_batch_size
            length = -(-length // rows)
        if rows * length > self._largest_batch[0] * self._largest_batch[1]:
            self._largest_batch = rows, length
            reading.ran |= {
                "micro_batch": rows,
                "seq_len": length,
                "padded": self._padded and mask is not None,
            }
        if self.batches.passes == 0:
            self._first_pass(rows, length, mask is not None)
        self.ledger.phase = "forward"

    def _first_pass(self, rows: int, length: int, masked: bool) -> None:
        assert self.model is not None
        reading = self.reading
        reading.checkpointing(self.model)
        reading.lengths(length, self.batches.latest, self.batches.truncation, masked)
        if self.trainer is None:
            own = (
                observe.DTYPE_NAMES[torch.get_autocast_dtype("cpu")]
                if torch.is_autocast_enabled("cpu")
                else "no"
            )
            precision = own if own != "no" or self.accelerator is None else self.accelerator.mixed_precision
            reading.both(trainer="custom", task="sft", micro_batch=rows)
            reading.ran["mixed_precision"] = precision
            if precision != "no" or self.accelerator is None:  # a bare Accelerator leaves it to the launcher
                reading.stated["mixed_precision"] = precision
        elif self.steps == 0:
            self.finish()
        for loaded in self.models.loaded:
            if (model := loaded.model()) is not None:
                self.ledger.name_modules(model, "teacher.")
        self.ledger.name_modules(self.model)
        self.say("tracing step 1" if self.steps else "reading the first step")

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() >= 0:  # reentrant checkpointing
            return backward(*args, **kwargs)
        self.ledger.phase = "loss"
        backward(*args, **kwargs)
        self.batches.passes += 1
        self.ledger.phase = "backward"
        return None

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self.ledger.phase = "optimizer"

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        passes = self.batches.passes - self._passes_before
        if self.model is None or passes == 0:  # a second optimizer of the same step
            return
        self.steps_done, self._passes_before = self.steps_done + 1, self.batches.passes
        reading, ledger = self.reading, self.ledger
        reading.ran |= {"grad_accum": passes, "keep_logits": self._logits() is not None}
        if self.trainer is None:
            declared = self.accelerator.gradient_accumulation_steps if self.accelerator else 1
            reading.stated["grad_accum"] = max(passes, declared)  # a short epoch cuts a step short
            reading.both(optimizer=observe.optimizer_name(optimizer), keep_logits=self._logits() is not None)
        for loaded in self.models.loaded:
            if (model := loaded.model()) is not None:
                ledger.assign_weights(model, "teacher")
        ledger.assign_weights(self.model, "weights", optimizer)
        if self.steps_done > 1:
            self._trace = ledger.summary()
        if self.steps_done >= self.steps:
            self.finish()
        self.say(f"tracing step {self.steps_done + 1}")
        self._largest_batch = (0, 0)
        gc.collect()
        ledger.start_step()

    def saving(self) -> None:
        if self.steps_done:
            self.finish()

    def finish(self, **failure: Any) -> NoReturn:
        reading = self.reading
        stated = {key: value for key, value in reading.stated.items() if value is not None}
        reached = "seq_len" in reading.ran
        self._end(
            stated=stated if reached else None,
            ran=reading.ran,
            config=reading.config,
            notes=reading.notes,
            trace=self._trace,
            **failure,
        )
