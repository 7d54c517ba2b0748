"""Read the job off a script that has reached its first training pass."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ckptlaunch.estimate.frozen_models import Role
from ckptlaunch.job.tasks import (
    CLASSIFICATION,
    SUPERVISED,
    TASK_OF_TRL_TRAINER,
    UNMODELLED_TASK,
    Task,
    is_classifier_class,
    task_named,
)
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.live_arguments import read_live_arguments, trainer_kind
from ckptlaunch.libraries.task_arguments import task_keys
from ckptlaunch.libraries.understanding import unknown_in_live_objects
from ckptlaunch.models.vision import is_in_tower
from ckptlaunch.rehearsal.child.batch_images import ImageLoad, heaviest
from ckptlaunch.rehearsal.child.batches import Survey
from ckptlaunch.rehearsal.child.hollow_generation import Prompts
from ckptlaunch.rehearsal.child.hollow_models import Loaded
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.checkpointing import is_checkpointed
from ckptlaunch.runtime.generating import generates


@dataclass
class Reading:
    stated: dict[str, Any] = field(default_factory=dict)  # what the script sets, as job keys
    ran: dict[str, Any] = field(default_factory=dict)  # what was in force in the trace
    config: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    longest_sample: int = 0
    read_all_lengths: bool = True
    arguments: dict[str, Any] = field(default_factory=dict)  # the Trainer's, before any stand-in

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def both(self, **keys: Any) -> None:
        self.stated |= keys
        self.ran |= keys

    def model(self, trained: nn.Module, loaded: list[Loaded]) -> None:
        """Reads the model, before it is wrapped. It may be the script's own module around a pretrained one."""
        inner: Any = next((m for m in trained.modules() if hasattr(m, "get_input_embeddings")), None)
        if inner is None or not hasattr(inner, "config"):
            return
        members = {id(module) for module in trained.modules()}
        own = next((one for one in loaded if id(one.model()) in members), None)
        keys = observe.model_keys(inner)
        if tower := [weight for path, weight in inner.named_parameters() if is_in_tower(path)]:
            keys["train_vision"] = any(weight.requires_grad for weight in tower)
        self.ran |= keys
        adapters = next(iter(getattr(inner, "peft_config", {}).values()), None)
        if adapters and "lora_rank" in keys:
            keys["lora_alpha"] = adapters.lora_alpha
        # A dtype that is left to the checkpoint is the planner's to choose.
        if own and "dtype" not in own.keys and keys.get("dtype") == observe.DTYPE_NAMES.get(own.dtype):
            keys.pop("dtype", None)
        if keys.get("attention") == "eager" and not getattr(inner, "_supports_sdpa", True):
            del keys["attention"]  # the estimator knows that it falls back
        if self.stated.get("kernels") == "liger":  # the Trainer's, which take the place of the loaded ones
            keys["kernels"] = "liger"
        self.stated |= (own.keys if own else {}) | keys
        if own and "quant" in own.keys:
            self.stated["quant"] = own.keys["quant"]  # not the kind that stood in for it
        self.config = inner.config.to_dict() | {"quantization_config": own and own.stored_quantisation}
        others = [one for one in loaded if one.model() is not None and id(one.model()) not in members]
        scorers = [one for one in others if self.role_of(one.model()) is Role.REWARD]
        others = [one for one in others if one not in scorers]
        self.both(teacher=others[0].keys["model"] if others else None)
        if "completion_len" in self.ran:
            self.both(reward_models=tuple(one.keys["model"] for one in scorers))

    def role_of(self, frozen: Any) -> Role:
        """What a model that is not trained is for."""
        if "completion_len" in self.ran and observe.is_classifier(type(frozen)):
            return Role.REWARD
        return Role.TEACHER if self.ran.get("reference", "none") == "none" else Role.REFERENCE

    def part_of(self, frozen: Any) -> str:
        role = self.role_of(frozen)
        return task_named(self.ran["task"]).reference_part if role is Role.REFERENCE else role.value

    def checkpointing(self, model: nn.Module) -> None:
        modules = [module for path, module in model.named_modules() if not is_in_tower(path)]
        stock = [m for m in modules if vars(m).get("gradient_checkpointing") is True]
        options = [getattr(vars(m).get("_gradient_checkpointing_func"), "keywords", {}) for m in stock]
        setting = "full" if stock else sum(map(is_checkpointed, modules)) or "none"
        self.both(activation_checkpointing=setting)
        self.ran["reentrant"] = any(option.get("use_reentrant") for option in options)

    def own_layout(self, model: nn.Module) -> None:
        """Reads the strategy and the dtype of a script that no launcher can give others."""
        self.stated |= {"uses_accelerate": False, "dtype": self.ran.get("dtype")}
        self.stated["strategy"] = observe.own_strategy(model).name
        if hasattr(model, "sharding_strategy"):
            self.stated["fsdp_version"] = 1

    def trainer(self, trainer: Any) -> None:
        kind = trainer_kind(trainer)
        self.both(trainer=kind, task=_task_of(trainer).name)
        live = read_live_arguments(trainer.args)
        if live.is_explicit("micro_batch") or live.is_explicit("grad_accum"):
            self.stated |= {key: live.values[key] for key in ("micro_batch", "grad_accum")}
        self.ran["mixed_precision"] = live.values["mixed_precision"]
        # TRL's default gives way on a GPU that lacks it.
        if live.is_explicit("mixed_precision") or kind != "trl":
            self.stated["mixed_precision"] = live.values["mixed_precision"]
        if trainer.optimizer is not None:
            self.stated["optimizer"] = self.optimizer(trainer.optimizer)
        elif live.is_explicit("optimizer"):
            self.stated["optimizer"] = live.values["optimizer"]
        self.ran["optimizer"] = self.stated.get("optimizer") or live.values["optimizer"]
        if live.evaluates and live.is_explicit("eval_batch"):
            self.stated["eval_batch"] = live.values["eval_batch"]
        self.stated |= {key: live.values[key] for key in ("loss", "kernels", "seq_len") if key in live.values}
        if live.values.get("compile"):
            self.stated["compile"] = True
        self._task_keys(trainer)

    def _task_keys(self, trainer: Any) -> None:
        """Reads the reference, generation and vLLM. What is left at TRL's default stays open."""
        task = task_named(self.ran["task"])
        if not (task.reference_pass or (task.can_generate and generates(trainer))):
            return
        in_use = versions.in_use({})
        declared = type(trainer.args).__dataclass_fields__
        given = {name: value for name, value in self.arguments.items() if name in declared}
        explicit = {name: value for name, value in given.items() if value != declared[name].default}
        keys = task_keys(given, task, in_use)
        self.ran |= {key: keys[key] for key in ("reference", "completion_len") if key in keys}
        self.stated |= task_keys(explicit, task, in_use)
        if "completion_len" in keys:
            self.stated["completion_len"] = keys["completion_len"]

    def generation(self, trainer: Any, prompts: Prompts, rows: int) -> None:
        """Reads the longest row that a trainer can generate, and the `rows` of each rank."""
        self.stated["seq_len"] = prompts.longest + trainer.max_completion_length
        self.ran |= {
            "generation_batch": rows * trainer.accelerator.num_processes,
            "iterations": 1,
            "vllm": "none",
        }
        if not prompts.are_all_read:
            self.read_all_lengths = False
            self.note(
                f"seq_len: the longest prompt that was read has {prompts.longest:,} tokens. If others are longer, "
                "give --seq-len: the longest prompt plus the completion."
            )

    def optimizer(self, optimizer: Any) -> str | None:
        """The name that it is estimated under. One that has none is not understood."""
        name = observe.optimizer_name(optimizer)
        if name is None:
            self._add_unknown([type(optimizer).__name__])
        return name

    def _add_unknown(self, names: list[str]) -> None:
        self.unknown += [name for name in names if name not in self.unknown]

    def objects(self, model: nn.Module, trainer: Any) -> None:
        """Reads what the model and its trainer, if it has one, show together."""
        self._add_unknown(unknown_in_live_objects(trainer and trainer.args, model, trainer))
        is_classifier = any(is_classifier_class(type(module).__name__) for module in model.modules())
        if is_classifier and task_named(self.ran["task"]) is SUPERVISED:
            self.both(task=CLASSIFICATION.name)

    def lengths(self, first: int, survey: Survey | None, truncation: int, masked: bool) -> None:
        """Reads the longest sample, and whether batches are padded.

        `first` is the length that the model got, and `masked` whether it came with an attention mask.
        """
        # A loop may shift its batch by a token. One that cuts or joins batches hides their lengths.
        if survey is None or not survey.lengths or not min(survey.lengths) - 1 <= first:
            survey = Survey({first}, 1)
        fixed = len(survey.lengths) == 1 and survey.batches > 1
        longest = max(*survey.lengths, first, 0 if fixed else truncation)
        self.longest_sample = max(survey.lengths)
        if "seq_len" not in self.stated and not (survey.complete or fixed or truncation):
            self.read_all_lengths = False
            self.note(
                f"seq_len: {longest:,} is the longest in the {survey.batches:,} batch(es) that were read. "
                "If later ones are longer, give --seq-len."
            )
        self.stated["seq_len"] = self.stated.get("seq_len", longest)
        if "completion_len" in self.ran:  # its batches are always padded, and are made from what it generates
            self.longest_sample = self.stated["seq_len"]
        elif masked and survey.always_pads:
            self.stated["padded"] = True
        elif not masked or (fixed and not survey.padding and longest >= self.stated["seq_len"]):
            self.stated["padded"] = False

    def images_of_pass(self, load: ImageLoad | None) -> None:
        """Notes the images of the pass that is traced."""
        patch_side = self._patch_side()
        self.ran |= load.as_job_keys(patch_side) if load and patch_side else {"images": 0}

    def images(self, survey: Survey | None, first: ImageLoad | None) -> None:
        """Reads the most images that a sample has. `first` is the first batch's."""
        load = heaviest([first, survey.images if survey else None])
        if load is None or not (patch_side := self._patch_side()):
            return
        keys = load.as_job_keys(patch_side)
        if not (survey and survey.saw_all_images):
            self.note(
                f"images: the samples that were read have up to {keys['images']}, of {keys['image_pixels']:,} "
                "pixels. Later ones may be larger, so the plan is for the largest that the processor allows. "
                "Give --images and --image-pixels if you know them."
            )
            del keys["image_pixels"]
        self.stated |= keys

    def _patch_side(self) -> int:
        side = ((self.config or {}).get("vision_config") or {}).get("patch_size")
        return side if isinstance(side, int) else 0


def _task_of(trainer: object) -> Task:
    """The task of the nearest of TRL's trainers that this one derives from."""
    names = (each.__name__ for each in type(trainer).__mro__)
    known = (TASK_OF_TRL_TRAINER[name] for name in names if name in TASK_OF_TRL_TRAINER)
    return next(known, UNMODELLED_TASK if trainer_kind(trainer) == "trl" else SUPERVISED)
