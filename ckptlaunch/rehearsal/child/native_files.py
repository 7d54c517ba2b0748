"""Lead the libraries that open files in native code through the redirection, where no namespace does that."""

import importlib.util
from pathlib import Path
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.rehearsal.containment.file_view import FileView


def redirect_native_files(view: FileView) -> None:
    @patching.around("torch:save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(obj, view.for_writing(f), *args, **kwargs)

    @patching.around("transformers:PreTrainedTokenizerBase.save_pretrained")
    def save_tokenizer(original: Any, tokenizer: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        return original(tokenizer, view.for_writing(save_directory), *args, **kwargs)

    if importlib.util.find_spec("pyarrow"):

        @patching.around("pyarrow:memory_map")
        def memory_map(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            return original(view.for_reading(path), *args, **kwargs)
