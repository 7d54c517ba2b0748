"""Leave nothing behind: no saved model, tracker run or upload."""

from collections.abc import Callable
from typing import Any

from huggingface_hub import hf_api

from ckptlaunch.common import patching
from ckptlaunch.weightless.hollow import NeedsValuesError

_HUB_CHANGES = r"(create|upload|delete|update|move|super_squash|preupload)_\w+"


def keep_off_the_hub() -> None:
    """Skips every call that would change something on the hub. Call it before transformers is imported."""

    def skipped(repo_id: str = "rehearsal/rehearsal", *_: Any, **__: Any) -> Any:
        return hf_api.RepoUrl(repo_id)

    def skipped_method(api: Any, /, *args: Any, **kwargs: Any) -> Any:
        return skipped(*args, **kwargs)

    patching.replace(f"huggingface_hub:HfApi.{_HUB_CHANGES}", by=skipped_method)
    patching.replace(f"huggingface_hub:{_HUB_CHANGES}", f"huggingface_hub.hf_api:{_HUB_CHANGES}", by=skipped)


def save_nothing(on_save: Callable[[], None]) -> None:
    """Switches trackers off, and calls `on_save` in place of each save of a model."""
    patching.replace(
        "transformers:PreTrainedModel.save_pretrained",
        "transformers:PreTrainedModel.push_to_hub",
        "transformers:Trainer.save_model",
        "transformers:Trainer.push_to_hub",
        "accelerate:Accelerator.save",
        "accelerate:Accelerator.save_model",
        "accelerate:Accelerator.save_state",
        "accelerate:Accelerator.end_training",
        "safetensors.torch:save_file",
        "safetensors.torch:save_model",
        by=lambda *_, **__: on_save(),
    )
    patching.replace("accelerate:Accelerator.init_trackers", by=lambda *_, **__: None)

    @patching.around("accelerate:Accelerator.__init__")
    def without_trackers(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("log_with", None)
        init(accelerator, *args, **kwargs)

    @patching.around("transformers:TrainingArguments.__post_init__")
    def without_reports(post_init: Any, args: Any) -> None:
        args.report_to = "none"
        args.push_to_hub = False
        post_init(args)

    @patching.around("transformers.trainer_callback:CallbackHandler.add_callback")
    def without_integrations(add: Any, handler: Any, callback: Any) -> None:
        if not callback.__module__.startswith("transformers.integrations"):
            add(handler, callback)

    @patching.around("torch:save")
    def save(original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except NeedsValuesError:
            on_save()
