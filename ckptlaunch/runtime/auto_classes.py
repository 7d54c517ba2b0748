"""Let a model's `from_pretrained` see the dtype that the script gave to an Auto class."""

from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has


def pass_dtype_on() -> None:
    """Older releases move it into the config, where it looks like the checkpoint's, which a plan may replace."""
    if installed_has("auto_classes_pass_dtype_on"):
        return

    @patching.around("transformers:AutoConfig.from_pretrained")
    def keep_dtype(read: Any, *args: Any, **kwargs: Any) -> Any:
        result = read(*args, **kwargs)
        if kwargs.get("return_unused_kwargs"):
            _, passed_on = result
            passed_on |= {name: kwargs[name] for name in ("dtype", "torch_dtype") if kwargs.get(name)}
        return result
