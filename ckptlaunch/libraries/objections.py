"""What in a script speaks against a fused loss or context parallelism, as far as reading it shows."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckptlaunch.job.values import word
from ckptlaunch.libraries.trainer_table import evaluates, is_on

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script

JOINING_DOCUMENTS = ("padding_free", "packing")  # TRL's switches for putting several into one row

_METRIC_KEYWORDS = ("compute_metrics", "preprocess_logits_for_metrics")
_OTHER_HEADS = ("MaskedLM", "Seq2SeqLM", "SpeechSeq2Seq", "Seq2SeqTrainer")
_PADS_LEFT = re.compile(rb'"padding_side"\s*:\s*"left"')
_STREAMS = ("streaming", "dataset_streaming")


class Objection(NamedTuple):
    key: Literal["loss", "context_parallel"]
    what: str  # with no full stop
    is_certain: bool  # so that a pin is refused. Any other only keeps the planner from choosing it


def objections_in(script: "Script") -> Iterator[Objection]:
    yield from _to_context_parallelism(script)
    # Whatever reads the logits finds none under a fused loss, and a part of them under context parallelism.
    for what, is_certain in _readers_of_logits(script):
        yield Objection("loss", what, is_certain)
        yield Objection("context_parallel", what, is_certain)


def _readers_of_logits(script: "Script") -> Iterator[tuple[str, bool]]:
    if "compute_loss_func" in script.trainer_keywords:
        yield "the script's compute_loss_func reads the logits", True
    if smooths_labels(script.settings):
        yield "label smoothing reads the logits", True
    for method in sorted(script.trainer_methods):
        yield f"the script has its own {method}", False
    if evaluates(script.settings) or not script.names.isdisjoint(("evaluate", "predict")):
        for keyword in sorted(script.trainer_keywords.intersection(_METRIC_KEYWORDS)):
            yield f"the script's {keyword} reads the logits", False
    if "logits" in script.names:
        yield "the script reads the logits", False
    if any(name.endswith(_OTHER_HEADS) for name in script.names):
        yield "the script may train another kind of model than a causal one", False
    if script.trainer is None:
        yield "the script's trainer cannot be read", False


def _to_context_parallelism(script: "Script") -> Iterator[Objection]:
    def against(what: str, *, is_certain: bool) -> Objection:
        return Objection("context_parallel", what, is_certain)

    flagged = script.settings.get("padding_side")
    if flagged == "left" or script.padding_sides == {"left"}:
        yield against("the script pads on the left, and ring attention drops the mask", is_certain=True)
    elif flagged != "right" and script.padding_sides - {"right"}:
        yield against("the script may pad on the left, and ring attention drops the mask", is_certain=False)
    for name in JOINING_DOCUMENTS:
        if is_on(script.settings, name, if_unreadable=True):
            yield against(f"with {name}, ring attention lets documents attend to each other", is_certain=True)
        elif name in script.computed:
            yield against(f"the script may turn {name} on", is_certain=False)
    if "DataCollatorWithFlattening" in script.names:
        yield against("the script's collator may join documents into one row", is_certain=False)
    if any(is_on(script.settings, name) for name in _STREAMS) or "IterableDataset" in script.names:
        yield against("the script may stream its data", is_certain=False)
    if word(script.settings.get("average_tokens_across_devices")) == "false":
        yield against("the script does not average its tokens across devices", is_certain=True)
    if script.trainer == "custom" and script.names.isdisjoint(("maybe_context_parallel", "context_parallel")):
        yield against("the script's loop does not call maybe_context_parallel", is_certain=True)


def smooths_labels(arguments: Mapping[str, Any]) -> bool:
    return not is_zero(arguments.get("label_smoothing_factor") or 0)


def is_zero(value: Any) -> bool:
    """Whether an argument is the number 0, in a file or as a flag."""
    try:
        return float(str(value)) == 0
    except ValueError:
        return False


def tokenizer_pads_left(model: Path) -> Path | None:
    """The file in a model's folder by which its tokenizer pads on the left, if it has one."""
    file = model / "tokenizer_config.json"
    try:
        return file if _PADS_LEFT.search(file.read_bytes()) else None
    except (OSError, ValueError):
        return None
