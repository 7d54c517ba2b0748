"""Follow a script into its training loop, count its steps, and end the process after the last one."""

import contextlib
import gc
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckptlaunch.common import patching
from ckptlaunch.job.tasks import SUPERVISED, task_named
from ckptlaunch.rehearsal.child import hollow_generation
from ckptlaunch.rehearsal.child.batch_images import images_in
from ckptlaunch.rehearsal.child.batches import Batches, attention_mask, is_flattened, token_ids
from ckptlaunch.rehearsal.child.hollow_models import Models
from ckptlaunch.rehearsal.child.ledger import Ledger
from ckptlaunch.rehearsal.child.reading import Reading
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.accelerator import trained_model
from ckptlaunch.runtime.generating import batch_of_call, follow_phases, generates
from ckptlaunch.spec import Spec
from ckptlaunch.weightless.cuda_paths import cuda_paths, trl_kernels
from ckptlaunch.weightless.hollow import HollowMode
from ckptlaunch.weightless.meter import in_backward
from ckptlaunch.weightless.recurrent_kernels import use_kernels_of

_MOST_PASSES = 2  # every later pass of a step holds what the second does


class Session:
    """One rehearsal of a script.

    Args:
        planned: Whether the plan is applied. If not, the script runs as it stands, unsharded.
        steps: How many optimizer steps to trace. With none, the script's job is only read.
        kernel_packages: Those whose kernels for linear-attention and state-space layers get stand-ins.
        say: Reports progress.
        end: Takes the result as keywords, and ends the process.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        planned: bool,
        steps: int,
        kernel_packages: Sequence[str],
        say: Callable[[str], None],
        end: Callable[..., NoReturn],
    ) -> None:
        self.spec = spec
        self.planned = planned
        self.steps = steps
        self.kernel_packages = kernel_packages
        self.say = say
        self._end = end

        self.mode = HollowMode()
        self.reading = Reading()
        self.ledger = Ledger(self.mode)
        self.models = Models(say, self.reading.note)
        self.batches = Batches(self.mode, spec.training.seq_len if planned else None)
        self.patches = contextlib.ExitStack()

        # What the script has shown so far.
        self.model: nn.Module | None = None
        self.trainer: Any = None
        self.accelerator: Any = None
        self.steps_done = 0
        self._passes_of_earlier_steps = 0
        self._context_ranks = spec.mesh.context if planned else 1  # each gets a piece of a sequence
        self._has_optimizer = False
        self._padded = False
        self._padding = 0  # what TRL adds to each row on this card, which the formula adds by itself
        self._most_tokens = 0  # in one pass of this step
        self._logits: Callable[[], Any] = lambda: None  # a weak reference to the latest ones
        self._trace: dict[str, Any] | None = None

    def install(self) -> None:
        self._use_cuda_paths(self.planned and self.spec.padded)
        self.models.install()
        self.models.generated_length = self.batches.length or 0
        self.batches.install()
        patching.around("transformers:TrainingArguments.__post_init__")(self._drop_own_distribution)
        patching.around("transformers:Trainer.train")(self._train)
        patching.around("accelerate:Accelerator.prepare")(self._prepare)
        patching.around("torch.optim:Optimizer.__init__")(self._note_optimizer)
        patching.around("torch.autograd:backward")(self._backward)
        patching.around("torch.nn:Module._call_impl")(self._call)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        if not self.planned:
            patching.around("accelerate:Accelerator.prepare_model")(_prepare_unwrapped)

    def _use_cuda_paths(self, padded: bool) -> None:
        self._padded = padded
        gpu = self.spec.machine.gpu
        self.patches.enter_context(
            cuda_paths(padded=padded, has_flash=gpu.has_flash_attention, real_batches=True)
        )

    def _drop_own_distribution(self, post_init: Any, args: Any) -> None:
        args.fsdp = args.deepspeed = args.ddp_backend = None  # the plan's strategy replaces them
        self.reading.arguments = dict(vars(args))
        if getattr(args, "use_vllm", False):  # it needs a GPU, so transformers generates in its place
            args.use_vllm = False
        post_init(args)

    def _train(self, train: Any, trainer: Any, *_: Any, **__: Any) -> NoReturn:
        """Runs a Trainer for a few short steps. The script's arguments are dropped: there is nothing to resume."""
        self.trainer = trainer
        self.reading.trainer(trainer)
        args = trainer.args
        rows = hollow_generation.generated_per_rank(args)
        args.gradient_accumulation_steps = min(args.gradient_accumulation_steps, _MOST_PASSES)
        if generates(trainer) and task_named(self.reading.ran["task"]).can_generate:
            self._prepare_generation(trainer, rows)
        args.max_steps = self.steps + 1
        args.eval_on_start = False
        args.auto_find_batch_size = False
        args.eval_strategy = type(args.eval_strategy)("no")
        args.save_strategy = type(args.save_strategy)("no")
        if args.use_liger_kernel:  # Triton needs a GPU
            args.use_liger_kernel = False
            self.reading.ran["loss"] = "plain"
        train(trainer)
        self.finish()

    def _prepare_generation(self, trainer: Any, rows: int) -> None:
        """Gives every generation its longest prompt, its whole completion and all of its `rows`."""
        prompts = hollow_generation.read_prompts(trainer)
        completion = trainer.max_completion_length
        self.reading.generation(trainer, prompts, rows)
        prompt = prompts.longest
        if self.planned and self.spec.training.generates:
            padded_prompt, completion = self.spec.generated_lengths
            self._padding = self.spec.longest_row - self.spec.training.seq_len
            prompt = max(prompt, padded_prompt)
            self.models.generated_rows = rows
        self.models.generated_length = prompt + completion
        self.models.generation_is_counted = True
        hollow_generation.lengthen_prompts(trainer, prompt)
        hollow_generation.generate_for_each_step(trainer)
        follow_phases(self.ledger.during)

    def _prepare(self, prepare: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        if self.model is None and (model := trained_model(objects)) is not None:
            self.accelerator = accelerator
            self._found_model(model)
        return prepare(accelerator, *objects, **kwargs)

    def _found_model(self, model: nn.Module) -> None:
        self.model = model
        self.mode.reading_data = False
        self.reading.model(model, self.models.loaded)
        for each in (model, *self._loaded_models()):
            self.patches.enter_context(use_kernels_of(self.kernel_packages, each))
        if "trl.kernels.chunked_logprob" in sys.modules:
            self.patches.enter_context(trl_kernels())

    def _note_optimizer(self, init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self._has_optimizer = True

    def _call(self, call: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Follows each call of a module, for the ledger, and notices those that begin a training pass."""
        inputs = kwargs if self.ledger.running_modules else batch_of_call(args, kwargs)
        ids = self._ids_trained_on(module, args, inputs)
        if ids is not None:
            self._training_pass(module, ids, inputs)
        self.ledger.enter(module)
        try:
            output = call(module, *args, **kwargs)
        finally:
            self.ledger.leave()
        logits = getattr(output, "logits", output)
        if ids is not None and isinstance(logits, torch.Tensor) and logits.ndim > 2:
            self._logits = weakref.ref(logits.untyped_storage())
        return self.ledger.watched(module, output)

    def _ids_trained_on(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Returns the token ids of a call that begins a training pass, and None for any other call."""
        is_outermost = not self.ledger.running_modules and not in_backward()
        if not (is_outermost and self._has_optimizer and torch.is_grad_enabled()):
            return None
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return None
        return token_ids([kwargs.get("input_ids"), *args])

    def _training_pass(self, module: nn.Module, ids: torch.Tensor, inputs: dict[str, Any]) -> None:
        """Notes the size and the padding of the batch that a pass is about to take."""
        if self.model is None:
            self._found_model(module)  # a loop that uses no Accelerator
        reading = self.reading
        mask = attention_mask(inputs)
        if mask is not None and not self._padded and not mask.all():
            self._use_cuda_paths(padded=True)
        task = task_named(reading.ran.get("task", SUPERVISED.name))
        rows = max(len(ids) // task.sequences_per_sample, 1)
        length = ids.shape[1] * self._context_ranks - self._padding
        images = images_in(inputs, samples=len(ids))
        if is_flattened(inputs) and self.trainer is not None:
            rows = self.trainer.args.per_device_train_batch_size
            length = math.ceil(length / rows)
        if rows * length > self._most_tokens:
            self._most_tokens = rows * length
            reading.ran |= {
                "micro_batch": rows,
                "seq_len": length,
                "padded": self._padded and mask is not None,
            }
            reading.images_of_pass(images)
        if self.batches.passes == 0:
            reading.images(self.batches.latest, images)
            self._first_pass(rows, length, masked=mask is not None)
        self.ledger.phase = "forward"

    def _first_pass(self, rows: int, length: int, masked: bool) -> None:
        """Reads what the first batch shows of the job. That is all of a Trainer's, so reading can end here."""
        assert self.model is not None
        reading = self.reading
        reading.checkpointing(self.model)
        reading.lengths(length, self.batches.latest, self.batches.truncation, masked)
        if self.trainer is None:
            precision = self._precision_of_loop()
            reading.both(trainer="custom", task=SUPERVISED.name, micro_batch=rows)
            reading.ran["mixed_precision"] = precision
            if precision != "no" or self.accelerator is None:  # a bare Accelerator leaves it to the launcher
                reading.stated["mixed_precision"] = precision
        if not self.spec.training.uses_accelerate:
            reading.own_layout(self.model)
        reading.objects(self.model, self.trainer)
        if self.trainer is not None and self.steps == 0:
            self.finish()
        for model in self._loaded_models():  # the trained one is among them, and is renamed next
            self.ledger.name_modules(model, f"{self.reading.role_of(model)}.")
        self.ledger.name_modules(self.model)
        self.say("tracing step 1" if self.steps else "reading the first step")

    def _precision_of_loop(self) -> str:
        """The mixed precision of a hand-written loop: its own autocast, or else its Accelerator's."""
        if torch.is_autocast_enabled("cpu"):
            return observe.DTYPE_NAMES[torch.get_autocast_dtype("cpu")]
        return "no" if self.accelerator is None else self.accelerator.mixed_precision

    def _loaded_models(self) -> list[nn.Module]:
        """The models that the script has loaded and still holds."""
        return [model for loaded in self.models.loaded if (model := loaded.model()) is not None]

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if in_backward():  # reentrant checkpointing
            return backward(*args, **kwargs)
        self.ledger.phase = "loss"
        backward(*args, **kwargs)
        self.batches.passes += 1
        self.ledger.phase = "backward"
        return None

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self.ledger.phase = "optimizer"

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """Notes what a whole step shows, and ends the rehearsal after the last one."""
        passes = self.batches.passes - self._passes_of_earlier_steps
        if self.model is None or passes == 0:  # a second optimizer of the same step
            return
        self.steps_done += 1
        self._passes_of_earlier_steps = self.batches.passes
        reading = self.reading
        ledger = self.ledger
        keeps_logits = self._logits() is not None
        reading.ran |= {"grad_accum": passes, "keep_logits": keeps_logits}
        if self.trainer is None:
            declared = self.accelerator.gradient_accumulation_steps if self.accelerator else 1
            reading.stated["grad_accum"] = max(passes, declared)  # a short epoch cuts a step short
            reading.both(optimizer=reading.optimizer(optimizer), keep_logits=keeps_logits)
        for model in self._loaded_models():  # the trained one is among them, and is assigned again next
            ledger.assign_weights(model, reading.part_of(model))
        ledger.assign_weights(self.model, "weights", optimizer)
        if self.steps_done > 1:  # the first step begins without the optimizer's state
            self._trace = ledger.summary()
        if self.steps_done >= self.steps:
            self.finish()
        self.say(f"tracing step {self.steps_done + 1}")
        self._most_tokens = 0
        gc.collect()
        ledger.start_step()

    def saving(self) -> None:
        """Hears that the script wants to save. After a step, that shows that its training is over."""
        if self.steps_done:
            self.finish()

    def finish(self, **failure: Any) -> NoReturn:
        """Ends the process with what has been found."""
        reading = self.reading
        stated = {key: value for key, value in reading.stated.items() if value is not None}
        has_trained = "seq_len" in reading.ran
        self._end(
            stated=stated if has_trained else None,
            ran=reading.ran,
            config=reading.config,
            notes=reading.notes,
            unknown=reading.unknown,
            longest_sample=reading.longest_sample,
            read_all_lengths=reading.read_all_lengths,
            trace=self._trace,
            kernel_packages=self.kernel_packages,
            **failure,
        )


def _prepare_unwrapped(prepare: Any, accelerator: Any, model: nn.Module, *_: Any, **__: Any) -> Any:
    """Prepares a model as for evaluation, which gives it autocast and no distributed wrapper."""
    return prepare(accelerator, model, evaluation_mode=True)
