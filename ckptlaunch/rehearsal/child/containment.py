"""Leave nothing behind: no saved model, tracker run or upload.

Tested on transformers 5.27, accelerate 1.16, peft 0.22 and huggingface_hub 1.
"""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import hf_api

from ckptlaunch.rehearsal.child.hollow import NeedsValuesError
from ckptlaunch.rehearsal.child.overlay import Overlay
from ckptlaunch.runtime.patching import around

_HUB_CHANGES = ("create_", "upload_", "delete_", "update_", "move_", "super_squash_", "preupload_")


def keep_off_the_hub() -> None:
    """Call it before the libraries are imported, since they bind these names as they load."""

    def skipped(repo_id: str = "rehearsal/rehearsal", *_: Any, **__: Any) -> Any:
        return hf_api.RepoUrl(repo_id)

    for name in [name for name in vars(hf_api.HfApi) if name.startswith(_HUB_CHANGES)]:
        setattr(hf_api.HfApi, name, staticmethod(skipped))
        for module in (hf_api, huggingface_hub):
            setattr(module, name, skipped)


def save_nothing(overlay: Overlay, on_save: Callable[[], None]) -> None:
    """`on_save` is called in place of each save: after a step, it shows that training is over."""
    import safetensors.torch
    import transformers
    from accelerate import Accelerator

    saves = {
        transformers.PreTrainedModel: ("save_pretrained", "push_to_hub"),
        transformers.Trainer: ("save_model", "push_to_hub"),
        Accelerator: ("save", "save_model", "save_state", "end_training"),
        safetensors.torch: ("save_file", "save_model"),
    }
    for owner, names in saves.items():
        for name in names:
            setattr(owner, name, lambda *_, **__: on_save())
    Accelerator.init_trackers = lambda *_, **__: None

    @around(Accelerator, "__init__")
    def without_trackers(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        init(accelerator, *args, **kwargs | {"log_with": None} if "log_with" in kwargs else kwargs)

    @around(transformers.TrainingArguments, "__post_init__")
    def without_reports(post_init: Any, args: Any) -> None:
        args.report_to, args.push_to_hub = "none", False
        post_init(args)

    @around(transformers.trainer_callback.CallbackHandler, "add_callback")
    def without_integrations(add: Any, handler: Any, callback: Any) -> None:
        if not callback.__module__.startswith("transformers.integrations"):
            add(handler, callback)

    # The rest read or write in native code, which the overlay does not see.
    @around(torch, "save")
    def save(original: Any, value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(NeedsValuesError):
            return original(value, overlay.for_writing(f), *args, **kwargs)  # type: ignore[no-any-return]
        return on_save()

    @around(transformers.PreTrainedTokenizerBase, "save_pretrained")
    def save_tokenizer(original: Any, tokenizer: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return original(tokenizer, overlay.for_writing(save_directory), *args, **kwargs)

    if importlib.util.find_spec("pyarrow"):
        arrow: Any = importlib.import_module("pyarrow")
        arrow.memory_map = overlay.redirected(arrow.memory_map, overlay.for_reading)
