"""Read the job off a script that has reached its first training pass."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ckptlaunch.libraries.arguments import DEFAULT_BATCH, evaluates
from ckptlaunch.libraries.script import TRL_TASKS
from ckptlaunch.rehearsal.child.batches import Survey
from ckptlaunch.rehearsal.child.hollow_models import Loaded
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.checkpointing import is_checkpointed


@dataclass
class Reading:
    stated: dict[str, Any] = field(default_factory=dict)  # what the script sets, as job keys
    ran: dict[str, Any] = field(default_factory=dict)  # what was in force in the trace
    config: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def both(self, **keys: Any) -> None:
        self.stated |= keys
        self.ran |= keys

    def model(self, trained: nn.Module, loaded: list[Loaded]) -> None:
        """Call it before the model is wrapped. It may be the script's own module around a pretrained one."""
        inner: Any = next((m for m in trained.modules() if hasattr(m, "get_input_embeddings")), None)
        if inner is None or not hasattr(inner, "config"):
            return
        members = {id(module) for module in trained.modules()}
        own = next((one for one in loaded if id(one.model()) in members), None)
        keys = observe.model_keys(inner)
        self.ran |= keys
        adapters = next(iter(getattr(inner, "peft_config", {}).values()), None)
        keys |= {"lora_alpha": adapters.lora_alpha} if "lora_rank" in keys and adapters else {}
        # A dtype that is left to the checkpoint is the planner's to choose.
        if own and "dtype" not in own.keys and keys.get("dtype") == observe.DTYPE_NAMES.get(own.dtype):
            keys.pop("dtype", None)
        if keys.get("attention") == "eager" and not getattr(inner, "_supports_sdpa", True):
            del keys["attention"]  # the estimator knows that it falls back
        self.stated |= (own.keys if own else {}) | keys
        if own and "quant" in own.keys:
            self.stated["quant"] = own.keys["quant"]  # not the kind that stood in for it
        self.config = inner.config.to_dict() | {"quantization_config": own and own.stored_quantisation}
        others = [one for one in loaded if one.model() is not None and id(one.model()) not in members]
        self.both(teacher=others[0].keys["model"] if others else None)

    def checkpointing(self, model: nn.Module) -> None:
        modules = list(model.modules())
        stock = [m for m in modules if vars(m).get("gradient_checkpointing") is True]
        options = [getattr(vars(m).get("_gradient_checkpointing_func"), "keywords", {}) for m in stock]
        setting = "full" if stock else sum(map(is_checkpointed, modules)) or "none"
        self.both(activation_checkpointing=setting)
        self.ran["reentrant"] = any(option.get("use_reentrant") for option in options)

    def trainer(self, trainer: Any) -> None:
        args, defaults = trainer.args, type(trainer.args).__dataclass_fields__
        kinds = type(trainer).__mro__
        from_trl = any(kind.__module__.startswith("trl.") for kind in kinds)
        task = next((TRL_TASKS[k.__name__] for k in kinds if k.__name__ in TRL_TASKS), None)
        self.both(
            trainer="trl" if from_trl else "transformers", task=task or ("other" if from_trl else "sft")
        )
        split = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if split != (DEFAULT_BATCH, 1):
            self.stated["micro_batch"], self.stated["grad_accum"] = split
        precision = "fp16" if args.fp16 else "bf16" if args.bf16 else "no"
        if precision != "bf16" or not from_trl:  # TRL's default gives way on a GPU that lacks it
            self.stated["mixed_precision"] = precision
        self.ran["mixed_precision"] = precision
        if trainer.optimizer is not None:
            self.stated["optimizer"] = observe.optimizer_name(trainer.optimizer)
        elif args.optim.value != defaults["optim"].default:
            self.stated["optimizer"] = args.optim.value
        self.ran["optimizer"] = self.stated.get("optimizer") or args.optim.value
        if evaluates({"eval_strategy": args.eval_strategy.value, "do_eval": args.do_eval}) and (
            args.per_device_eval_batch_size != DEFAULT_BATCH
        ):
            self.stated["eval_batch"] = args.per_device_eval_batch_size
        if args.use_liger_kernel:
            self.stated["loss"] = "fused"
        if getattr(args, "max_length", None):
            self.stated["seq_len"] = args.max_length

    def lengths(self, first: int, survey: Survey | None, truncation: int, masked: bool) -> None:
        """`first` is the length that the model got, and `masked` whether it came with an attention mask."""
        # A loop may shift its batch by a token. One that cuts or joins batches hides their lengths.
        if survey is None or not survey.lengths or not min(survey.lengths) - 1 <= first:
            survey = Survey({first}, 1)
        fixed = len(survey.lengths) == 1 and survey.batches > 1
        longest = max(*survey.lengths, first, 0 if fixed else truncation)
        if "seq_len" not in self.stated and not (survey.complete or fixed or truncation):
            self.note(
                f"seq_len: {longest:,} is the longest in the {survey.batches:,} batch(es) that were read. "
                "If later ones are longer, give --seq-len."
            )
        self.stated["seq_len"] = self.stated.get("seq_len", longest)
        if masked and survey.always_pads:
            self.stated["padded"] = True
        elif not masked or (fixed and not survey.padding and longest >= self.stated["seq_len"]):
            self.stated["padded"] = False
