"""Leave nothing behind: no saved model, tracker run or upload."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

from huggingface_hub import hf_api

from ckptlaunch.common import patching
from ckptlaunch.rehearsal.child.hollow import NeedsValuesError
from ckptlaunch.rehearsal.child.overlay import Overlay

_HUB_CHANGES = r"(create|upload|delete|update|move|super_squash|preupload)_\w+"


def keep_off_the_hub() -> None:
    """Skips every call that would change something on the hub. Call it before transformers is imported."""

    def skipped(repo_id: str = "rehearsal/rehearsal", *_: Any, **__: Any) -> Any:
        return hf_api.RepoUrl(repo_id)

    def skipped_method(api: Any, /, *args: Any, **kwargs: Any) -> Any:
        return skipped(*args, **kwargs)

    patching.replace(f"huggingface_hub:HfApi.{_HUB_CHANGES}", by=skipped_method)
    patching.replace(f"huggingface_hub:{_HUB_CHANGES}", f"huggingface_hub.hf_api:{_HUB_CHANGES}", by=skipped)


def save_nothing(overlay: Overlay, on_save: Callable[[], None]) -> None:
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

    # The rest read or write in native code, which the overlay does not see.
    @patching.around("torch:save")
    def save(original: Any, value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(NeedsValuesError):
            return original(value, overlay.for_writing(f), *args, **kwargs)  # type: ignore[no-any-return]
        return on_save()

    @patching.around("transformers:PreTrainedTokenizerBase.save_pretrained")
    def save_tokenizer(original: Any, tokenizer: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return original(tokenizer, overlay.for_writing(save_directory), *args, **kwargs)

    if importlib.util.find_spec("pyarrow"):
        patching.decorate("pyarrow:memory_map", by=lambda read: overlay.redirected(read, overlay.for_reading))
