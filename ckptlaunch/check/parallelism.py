"""How a launch splits sequences, layers or experts between its ranks, from its files and its script."""

from pathlib import Path
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.objections import JOINING_DOCUMENTS, tokenizer_pads_left


def in_script(launch: Launch, name: str, value: Any = True) -> Setting:
    """The place of something that the launch's script has."""
    assert launch.script is not None
    return Setting((name,), value, str(launch.script.file), None)


def stated(launch: Launch, name: str) -> Setting:
    """An argument of the Trainer or of `from_pretrained`, wherever it is given."""
    for setting in (launch.argument(name), launch.nested("model_init_kwargs").at(name)):
        if setting.given:
            return setting
    constants = {**launch.script.model_keywords, **launch.script.literals} if launch.script else {}
    return in_script(launch, name, constants[name]) if name in constants else launch.argument(name)


def uses_name(launch: Launch, *names: str) -> Setting | None:
    """The first of these names that the script uses."""
    used = [name for name in names if launch.script and name in launch.script.names]
    return in_script(launch, used[0]) if used else None


def mesh_size(launch: Launch, dimension: str) -> Setting:
    """Holds the size of one dimension of accelerate's mesh. The Trainer's own `parallelism_config` wins."""
    own = Config.inside(stated(launch, "parallelism_config")).at(f"{dimension}_size")
    size = own if own.given else launch.option(f"parallelism_config_{dimension}_size")
    return size.holding(size.positive or 1)


def model_split(launch: Launch, dimension: str) -> Setting:
    """Holds one size of the `distributed_config` with which transformers itself splits the model."""
    size = Config.inside(stated(launch, "distributed_config")).at(f"{dimension}_size")
    return size.holding(size.positive or 1)


def splits_the_model(launch: Launch) -> Setting | None:
    sizes = (model_split(launch, dimension) for dimension in ("tp", "ep", "fsdp"))
    return next((size for size in sizes if size.value > 1), None)


def left_padding(launch: Launch) -> tuple[Setting, bool] | None:
    """Where padding on the left is asked for, and whether the batches are certain to have it."""
    side = launch.argument("padding_side")
    if side.given:
        return (side, True) if side.choice(("left",)) else None
    sides = launch.script.padding_sides if launch.script else frozenset()
    if "left" in sides:
        return in_script(launch, "padding_side"), len(sides) == 1
    model = launch.job_value("model")
    if model and not sides and launch.trainer != "trl" and (file := tokenizer_pads_left(Path(model))):
        return Setting(("padding_side",), "left", str(file), None), False
    return None


def joined_documents(launch: Launch) -> list[Setting]:
    """The settings that put several documents into one row."""
    found = [setting for name in JOINING_DOCUMENTS if (setting := stated(launch, name)).switch]
    return [*found, *filter(None, [uses_name(launch, "DataCollatorWithFlattening")])]


def changed_loss(launch: Launch) -> Setting | None:
    """What replaces the model's own loss by one that reads the logits."""
    smoothing = stated(launch, "label_smoothing_factor")
    if smoothing.number:
        return smoothing
    if launch.script and "compute_loss_func" in launch.script.trainer_keywords:
        return in_script(launch, "compute_loss_func")
    return None
